"""Annotations for the values of tensor-core device code, as `core/hints.py` has for the rest."""

from typing import Protocol

import numpy as np

from ..core.hints import DeviceArray, Vector

Integer = int | np.int32 | np.uint32
SharedAddress = Integer
Pipeline = tuple[Integer, ...]  # the first barrier's address, the stages, and any cluster's blocks


class Tile(Protocol):
    """A swizzled matrix in shared memory."""

    rows: int
    columns: int
    nbytes: int
    T: "Tile"

    def __getitem__(self, stage: int, /) -> "Tile": ...
    def part(self, index: int, count: int, axis: int = 0) -> "Tile": ...
    def load(self, row: int, column: int, lanes: int) -> Vector: ...
    def store(self, row: int, column: int, v: Vector) -> None: ...
    def address(self, row: int, column: int) -> SharedAddress: ...


class Sums(Protocol):
    """A warp's accumulator, whose items are fragments."""

    rows: int
    columns: int

    def __getitem__(self, fragment: tuple[int, int], /) -> Vector: ...
    def __setitem__(
        self, place: tuple[int, int] | slice, v: "Vector | Sums | float", /
    ) -> None: ...


class DeviceTensorMap(Protocol):
    """A `TensorMap` inside a kernel."""

    array: DeviceArray
    descriptor: object
