"""The arithmetic that the kernels for DIA and CSR share."""

from collections.abc import Callable
from dataclasses import dataclass

from typing_ext.codegen.define import DeviceFunction
from typing_ext.core.formats import Format
from typing_ext.core.hints import Vector
from typing_ext.vectors.classes import vector

THREADS = 128


@dataclass(frozen=True)
class Arithmetic:
    """The type of the sums, and the functions that take each operand's loaded lanes to it."""

    compute: Format
    of_matrix: DeviceFunction
    of_vector: DeviceFunction

    def lanes(self, count: int) -> Callable[..., Vector]:
        """Return the vector type with `count` lanes of the compute type."""
        return vector(self.compute.dtype, count)

    def entry_lanes(self, count: int) -> Callable[..., Vector]:
        """Return a vector type that is wide enough to bring elements to a prolog unrounded."""
        return vector(self.compute.widened.dtype, count)
