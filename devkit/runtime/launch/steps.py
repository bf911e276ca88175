"""The steps of a plan, and what a launcher must do to run them."""

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from typing_ext.compat import CUDADispatcher
from typing_ext.compat.assembly import Assembly

from ..arrays.array import Array, Buffer
from ..device.geometry import Geometry
from .parameters import Parameters, Values
from .signatures import Signature

Arrays = Mapping[Buffer, Array]


class ForeignKernel(abc.ABC):
    """A kernel that Numba did not compile, and that lays out its own parameters."""

    name: str

    @abc.abstractmethod
    def _values_of(self, args: Sequence[object]) -> tuple[object, ...]:
        """Return the arguments with each struct as bytes, so that none is taken for an array."""

    @abc.abstractmethod
    def _parameters_for(self, args: Sequence[object]) -> Parameters: ...

    @abc.abstractmethod
    def _load(self) -> object:
        """Return the kernel for the current GPU, in the form that Numba has its own in."""


class OtherCompiler(NamedTuple):
    """What `launch` and `summary` need for the kernels of a compiler other than numba-cuda.

    `specialise(kernel, args, target)` and `assemble(kernel, args, architecture)` compile one.
    """

    specialise: Callable[..., ForeignKernel]
    assemble: Callable[..., Assembly]
    needs_its_own_launcher: Callable[..., bool]


OTHER_COMPILERS: dict[type, OtherCompiler] = {}  # The key is the class of a compiler's kernels.


@dataclass(frozen=True)
class Launch:
    """Our own kernels write just the arrays that they get as writable. A user's may write fewer."""

    kernel: CUDADispatcher | ForeignKernel
    signature: Signature
    geometry: Geometry
    parameters: Parameters
    is_users: bool

    @property
    def name(self) -> str:
        return self.kernel.name if isinstance(self.kernel, ForeignKernel) else self.kernel.__name__


@dataclass(frozen=True)
class Zeroing:
    """Sets `size` bytes to zero."""

    buffer: Buffer
    offset: int
    size: int


class Launcher(Protocol):
    """Does the device's part of one run, on a GPU or on the emulator."""

    def load(self, launch: Launch) -> object:
        """Compile the kernel, or find it compiled."""

    def staged(self, arrays: Arrays) -> contextlib.AbstractContextManager[Arrays]:
        """Give the arrays at addresses that kernels can reach. The steps run in this context."""

    def keep(self, result: Array) -> None:
        """Keep a new array alive for as long as queued work may use it."""

    def workspace(self, size: int, like: Array) -> int:
        """Return the address of memory that lasts as long as this run's work."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def zero(self, address: int, size: int) -> None: ...

    def start(self, launch: Launch, loaded: object, values: Values) -> None: ...

    def wait(self) -> None: ...
