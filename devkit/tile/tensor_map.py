"""`TensorMap`: an array as Hopper's copy engine sees it."""

import functools
from typing import NoReturn

import numpy as np

from typing_ext.codegen.define import DeviceFunction, specialised
from typing_ext.compat import types
from typing_ext.core.formats import format_of_dtype
from typing_ext.memory.bundle import Bundle
from typing_ext.tensor_cores.kernel_notes import Descriptor

from ..runtime import arrays
from ..runtime.arrays import ArrayLike
from ..runtime.arrays.trees import Composite
from ..runtime.launch.descriptors import obstacle
from ..runtime.launch.signatures import type_of


class TensorMapType(Bundle):
    """The type of a `TensorMap` inside a kernel."""

    def __init__(self, descriptor: Descriptor, array: types.Array) -> None:
        super().__init__(f"TensorMap{descriptor.rows}", {"descriptor": descriptor, "array": array})


@functools.lru_cache(maxsize=256)
def _type(array: types.Array, rows: int, rounds: bool, is_clipped: bool) -> TensorMapType:
    return TensorMapType(Descriptor(rows, rounds, is_clipped), array)


class TensorMap(Composite):
    """An argument for `devkit.launch`, through which TMA loads and stores an array's tiles.

    In the kernel, `.array` is the array itself.

    Args:
        array: An array of 2 to 5 axes, with the last one contiguous and rows on 16-byte boundaries.
        rows: The rows of each tile, a multiple of 8 up to 256.

    Raises:
        ValueError: If `rows` is out of range, or TMA cannot address the array.
        TypeError: If `array` is no array, or kernels cannot take its dtype.

    Example:
        >>> dk.launch(kernel, grid, block, tile.TensorMap(a, 64), out, shared=16384)
    """

    _rounds = _is_clipped = False

    def __init__(self, array: ArrayLike, rows: int) -> None:
        if rows not in range(8, 257, 8):
            raise ValueError(f"rows must be a multiple of 8 up to 256, not {rows!r}")
        described = arrays.require("array", array)
        format_of_dtype(described.dtype, "the dtype of array")
        if reason := obstacle(described):
            raise ValueError(f"a TensorMap needs an array that {reason}")
        self._array, self._rows = array, int(rows)

    @property
    def _numba_type_(self) -> TensorMapType:
        return _type(type_of(self._array), self._rows, self._rounds, self._is_clipped)

    @property
    def _parts(self) -> tuple[int, ArrayLike]:
        return self._rows, self._array

    @classmethod
    def _of_parts(cls, rows: int, array: ArrayLike) -> "TensorMap":
        return cls(array, rows)

    def _members(self) -> tuple[ArrayLike, ArrayLike]:
        return self._array, self._array

    def _plain_parts(self) -> NoReturn:
        raise TypeError("Numba's own launch cannot pass a TensorMap; use devkit.launch")


@functools.cache
def map_class(rounds: bool, is_clipped: bool) -> type[TensorMap]:
    """Return the kind of map whose `Descriptor` has those options."""
    name = "Rounding" * rounds + "Clipped" * is_clipped + "Map"
    return type(name, (TensorMap,), {"_rounds": rounds, "_is_clipped": is_clipped})


@specialised
def box_rows(map: TensorMapType) -> DeviceFunction:
    """Return the rows of a tile that a load through this map fills."""
    rows = map[0].rows
    if map[0].is_clipped:
        return lambda map: np.int32(min(rows, map.array.shape[-2]))
    return lambda map: np.int32(rows)
