"""What the kernels of both storages share."""

from dataclasses import dataclass
from typing import Any

from typing_ext.core.formats import Format
from typing_ext.vectors.classes import vector

THREADS = 128


@dataclass(frozen=True)
class Arithmetic:
    """`of_matrix` and `of_vector` take loaded lanes to the `compute` type."""

    compute: Format
    of_matrix: Any
    of_vector: Any

    def lanes(self, count: int) -> Any:
        return vector(self.compute.dtype, count)

    def entry_lanes(self, count: int) -> Any:
        """As `lanes`, but wide enough to bring single elements to a prolog unrounded."""
        return vector(self.compute.widened.dtype, count)
