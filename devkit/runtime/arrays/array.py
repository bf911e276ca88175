"""One description for the arrays of every library, and for the numbers beside them in a call."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from typing_ext.compat import types

Kind = Literal["numpy", "numba", "cupy", "torch"]
Layout = Literal["A", "ragged", "regular", "record"]
Shape = tuple[int, ...]
HostArray = NDArray[Any]
ALIGNMENT = 16  # A plan knows each address modulo this, which is the widest access.
_MOST_OVERLAP_WORK: Any = 100_000


class Buffer(NamedTuple):
    """A plan's name for something that only a run knows: "argument 2" or "result 0", say."""

    role: Literal["argument", "result", "workspace"]
    number: int = 0


@dataclass(frozen=True, slots=True)
class Scalar:
    """A plan's stand-in for an argument that is no array. Numba may have no type for it."""

    owner: Buffer
    kind: type
    numba_type: types.Type | None


@dataclass(frozen=True, slots=True)
class Array:
    """Where an array lies. `device` is None on the host, and strides count bytes.

    In a plan, `owner` is a `Buffer`, and `address` counts from the multiple of `ALIGNMENT` at or
    before that buffer's start. Such an array is called a spec.
    """

    owner: Any = field(compare=False)
    kind: Kind
    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    device: int | None = None
    stream: int = 0  # The owner orders its own work on this stream.
    writable: bool = True
    layout: Layout | None = None  # This replaces the layout that the strides give.
    tracks_gradient: bool = False
    must_finish: bool = False  # The owner cannot wait for our work, so a call waits for it.
    original: Any = field(default=None, compare=False)  # A lazy tensor that `owner` is a copy of.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The stride and extent of each axis that has more than one element."""
        return [(stride, n) for stride, n in zip(self.strides, self.shape, strict=True) if n > 1]

    def span(self) -> tuple[int, int]:
        """Return the address of the first byte, and of the one after the last."""
        if not self.size:
            return self.address, self.address
        reaches = [(n - 1) * stride for stride, n in self.steps]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.address + low, self.address + high + self.dtype.itemsize

    def is_contiguous(self, order: str) -> bool:
        expected = self.dtype.itemsize
        for stride, extent in self.steps[:: -1 if order == "C" else 1]:
            if stride != expected:
                return not self.size
            expected *= extent
        return True

    def overlaps(self, other: "Array") -> bool:
        """Return whether they share a byte, erring towards True if the exact answer is costly."""
        (start, end), (other_start, other_end) = self.span(), other.span()
        if start >= other_end or other_start >= end:
            return False
        return bool(np.may_share_memory(self.as_numpy(), other.as_numpy(), _MOST_OVERLAP_WORK))

    def is_same_view(self, other: "Array") -> bool:
        """Return whether each index leads to the same bytes in both."""
        first, second = ((a.address, a.dtype.itemsize, a.shape, a.steps) for a in (self, other))
        return first == second

    def moveaxis(self, source: int, destination: int) -> "Array":
        shape, strides = (moved(n, source, destination) for n in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def with_axes_added(self, axes: Iterable[int]) -> "Array":
        """Return a view with axes of extent 1 at those places, which count from the end."""
        shape, strides = list(self.shape), list(self.strides)
        for axis in sorted(axes, reverse=True):
            strides.insert(len(shape) + 1 + axis, self.dtype.itemsize if axis == -1 else 0)
            shape.insert(len(shape) + 1 + axis, 1)
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def as_numpy(self) -> HostArray:
        """Return a view of the same addresses. For a device array, use only its geometry."""
        interface = {
            "data": (self.address or 1, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "version": 3,
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(self.dtype)


def moved(items: Shape, source: int, destination: int) -> Shape:
    """Move one item as np.moveaxis moves an axis."""
    rest = list(items)
    item = rest.pop(source)
    rest.insert(destination % len(items), item)
    return tuple(rest)


def row_major_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def common_device(arrays: Iterable[Array]) -> int | None:
    """Return the GPU that holds the arrays, or None if all are on the host or empty."""
    devices = sorted({a.device for a in arrays if a.device is not None and a.size})
    if len(devices) > 1:
        raise ValueError(
            f"the arrays are on different devices: GPU {devices[0]} and GPU {devices[1]}"
        )
    return devices[0] if devices else None
