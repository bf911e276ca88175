"""How the whole-array kernels find a block's scale, in either layout."""

from typing import Any

from typing_ext.define import inlined
from typing_ext.regular import index_into

from .layout import tiled_offset


@inlined
def _in_rows(x: Any, plan: Any, index: Any, place: Any) -> Any:
    return index[:-1] + (index[-1] >> 5,)  # noqa: RUF005  (Numba cannot unpack into a tuple)


@inlined
def _in_tiles(x: Any, plan: Any, index: Any, place: Any) -> Any:
    matrix, row, column = place
    rows_above = matrix * ((plan[3] + 127) & -128)  # each matrix is padded alone
    return index_into(
        x, tiled_offset(index_into(x, rows_above + row), column, index_into(x, plan[4]))
    )


@inlined
def is_in_a_tile(plan: Any, place: Any) -> bool:
    """For a thread of `cover`, whose rows end with the padding."""
    return place[0] < plan[2] and place[2] < (plan[4] + 127) & -128


SCALE_INDEX = {"rows": _in_rows, "tiled": _in_tiles}
