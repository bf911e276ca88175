"""Annotations for the values that the matmul kernels handle. Numba ignores them."""

from typing import Protocol

from typing_ext.core.hints import DeviceArray, DeviceEpilog, DeviceMXArray, Vector

Matrix = DeviceArray | DeviceMXArray  # An operand or a result, which may have batch axes.
Stages = tuple[DeviceEpilog, ...]  # These are the chains that `finish.finished` takes.
Pipeline = tuple[int, ...]  # `tile.pipeline` returns one.
Ends = DeviceArray | tuple[()]  # A product with no groups has an empty tuple.


class Accumulator(Protocol):
    """A warp's sums in registers, indexed by the row and column of a 16 x 8 fragment."""

    def __getitem__(self, fragment: tuple[int, int], /) -> Vector: ...
    def __setitem__(self, fragment: tuple[int, int], sums: Vector | float, /) -> None: ...


class Tile(Protocol):
    """A matrix in shared memory. Indexing gives the tiles of the same shape that follow it."""

    def __getitem__(self, stage: int, /) -> "Tile": ...
    def part(self, number: int, count: int, axis: int = 0, /) -> "Tile": ...
    def load(self, row: int, column: int, lanes: int, /) -> Vector: ...
    def store(self, row: int, column: int, v: Vector, /) -> None: ...


class DeviceTensorMap(Protocol):
    """A `TensorMap` inside a kernel."""

    array: DeviceArray
