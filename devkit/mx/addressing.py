"""How the whole-array kernels find a block's scale, in either layout."""

from typing import Any

from typing_ext.define import inlined

from .layout import tiled_offset


@inlined
def _in_rows(shape: Any, index: Any, matrix: int, row: int, column: int) -> Any:
    return index[:-1] + (index[-1] >> 5,)  # noqa: RUF005  (Numba cannot unpack into a tuple)


@inlined
def _in_tiles(shape: Any, index: Any, matrix: int, row: int, column: int) -> Any:
    rows, columns = ((1,) + shape)[-2:]  # noqa: RUF005
    rows, columns = (rows + 127) & -128, (columns + 127) & -128
    offset = matrix * (rows * columns >> 5) + tiled_offset(row, column, columns)
    return offset if row < rows and column < columns else -1


# Each gives an index into the scales, which is outside them for a thread that has no block.
SCALE_INDEX = {"rows": _in_rows, "tiled": _in_tiles}
