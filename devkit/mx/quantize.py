"""`quantize`: a whole array into MXFP8, behind an epilog."""

import functools
import operator
from typing import Any

from numba import cuda

from typing_ext.access import load, store
from typing_ext.errors import DTypeError
from typing_ext.formats import UINT8
from typing_ext.position import grid_index
from typing_ext.regular import edges_of

from ..epilogs.chain import identity, require_epilog
from ..epilogs.fusion import check_fusion
from ..runtime import arrays, checks
from ..runtime.replay import Outcome, produce
from ..runtime.tiling import Matrices, Use, cover, is_inside, locate, matrices_of
from .addressing import SCALE_INDEX, is_in_a_tile
from .array import MXArray
from .blocks import quantize_block
from .formats import BLOCK, ELEMENTS, LAYOUTS, ROUNDINGS
from .layout import padded_to_tiles, scales_shape

# Sixteen lanes make one 128-bit store, which suits memory best. With an epilog the kernel is
# short of instruction slots instead, and a whole block halves what indexing takes of them.
_LANES, _LANES_WITH_AN_EPILOG = 16, 32


@functools.cache
def _kernel(format: str, rounding: str, layout: str, lanes: int) -> Any:
    scale_index, is_padded = SCALE_INDEX[layout], layout == "tiled"

    @cuda.jit
    def quantize(x: Any, data: Any, scales: Any, epilog: Any, plan: Any) -> None:
        matrix, row, column = place = locate(x, plan, lanes)
        index, starts_a_block = grid_index(x.shape, *place), column % BLOCK == 0
        if not is_inside(x, plan, matrix, row, column & -BLOCK):
            if is_padded and is_in_a_tile(plan, place):
                store(scales, scale_index(x, plan, index, place), 0)
            return
        v = epilog(load(x, index, lanes), index, edges_of(x))
        elements, byte = quantize_block(v, format, rounding)
        store(data, index, elements)
        if starts_a_block:
            store(scales, scale_index(x, plan, index, place), byte)

    return quantize


@functools.lru_cache(maxsize=1024)
def _geometry(shape: tuple[int, ...], layout: str) -> tuple[tuple[int, ...], Matrices]:
    """The scales' shape, and what threads cover: whole blocks, and the tiles' zero padding."""
    count, rows, columns = (padded_to_tiles if layout == "tiled" else matrices_of)(shape)
    return scales_shape(shape, layout), (count, rows, -(-columns // BLOCK) * BLOCK)


def _quantize(x: Any, epilog: Any, format: str, rounding: str, layout: str, axis: int) -> Outcome:
    checks.require_choice("format", format, ELEMENTS)
    checks.require_choice("rounding", rounding, ROUNDINGS)
    checks.require_choice("layout", layout, LAYOUTS)
    source = arrays.require("x", x)
    if not source.shape:
        raise ValueError("x must have at least one axis")
    if operator.index(axis) not in (-1, len(source.shape) - 1):
        raise ValueError(f"axis must be the last of x's {len(source.shape)} axes, not {axis}")
    lanes = _LANES_WITH_AN_EPILOG if epilog._stages else _LANES
    computed = check_fusion(epilog, source, lanes)
    if not computed.is_float:
        raise DTypeError(f"x must hold floats, and its values are {computed}")

    stored = ELEMENTS[format] if source.kind in ("numpy", "torch") else UINT8
    shape_of_scales, padded = _geometry(source.shape, layout)
    data = arrays.empty_beside(source, source.shape, stored)
    scales = arrays.empty_beside(source, shape_of_scales, UINT8)
    data.dtype = ELEMENTS[format].dtype
    uses = Use(source, lanes), Use(data, BLOCK, is_written=True), Use(scales, 1, is_written=True)
    launches = cover(_kernel(format, rounding, layout, lanes), uses, epilog, padded=padded)
    return Outcome(source, [(data, stored), (scales, UINT8)], launches)


def quantize(
    x: Any,
    format: str = "e4m3",
    rounding: str = "rceil",
    layout: str = "rows",
    axis: int = -1,
    epilog: Any = None,
) -> MXArray:
    """`x`, after `epilog` if one is given, in blocks of 32 along its last axis. One pass."""
    epilog = identity if epilog is None else require_epilog("epilog", epilog)
    data, scales = produce(_quantize, x, epilog, format, rounding, layout, axis)
    return MXArray._of_checked(data=data, scales=scales, format=format, layout=layout)
