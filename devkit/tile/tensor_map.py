"""`TensorMap`: an array as Hopper's copy engine sees it."""

import functools
from typing import Any, NoReturn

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
    def __init__(self, rows: int, array: types.Array) -> None:
        super().__init__(f"TensorMap{rows}", {"descriptor": Descriptor(rows), "array": array})


_type = functools.lru_cache(maxsize=256)(TensorMapType)


class TensorMap(Composite):
    """An argument for `devkit.launch`, through which tiles of `rows` rows are loaded and stored.

    The array has 2 to 5 axes, the last contiguous, and rows on 16-byte boundaries. In the
    kernel it is `.array`.
    """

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
        return _type(self._rows, type_of(self._array))

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self._rows, self._array

    @classmethod
    def _of_parts(cls, rows: int, array: ArrayLike) -> "TensorMap":
        return cls(array, rows)

    def _members(self) -> tuple[ArrayLike, ArrayLike]:
        return self._array, self._array

    def _plain_parts(self) -> NoReturn:
        raise TypeError("Numba's own launch cannot pass a TensorMap; use devkit.launch")
