"""`quantize`: a whole array into MXFP8, behind an epilog."""

import functools
import operator
from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.access import load, store
from typing_ext.errors import DTypeError
from typing_ext.position import grid_index

from ..epilogs.chain import identity, require_epilog
from ..epilogs.fusion import check_fusion
from ..runtime import arrays, checks
from ..runtime.tiling import Use, cover, is_inside, locate, matrices_of
from .addressing import SCALE_INDEX, is_in_a_tile
from .array import MXArray
from .blocks import quantize_block
from .formats import BLOCK, ELEMENTS, LAYOUTS, ROUNDINGS
from .layout import padded_to_tiles, scales_shape

LANES = 16  # one 128-bit store
_BYTE = np.dtype(np.uint8)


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
        v = epilog(load(x, index, lanes), index, x.shape)
        elements, byte = quantize_block(v, format, rounding)
        store(data, index, elements)
        if starts_a_block:
            store(scales, scale_index(x, plan, index, place), byte)

    return quantize


def quantize(
    x: Any,
    format: str = "e4m3",
    rounding: str = "rceil",
    layout: str = "rows",
    axis: int = -1,
    epilog: Any = None,
) -> MXArray:
    """`x`, after `epilog` if one is given, in blocks of 32 along its last axis. One pass."""
    checks.require_choice("format", format, ELEMENTS)
    checks.require_choice("rounding", rounding, ROUNDINGS)
    checks.require_choice("layout", layout, LAYOUTS)
    source = arrays.require("x", x)
    if not source.shape:
        raise ValueError("x must have at least one axis")
    if operator.index(axis) not in (-1, len(source.shape) - 1):
        raise ValueError(f"axis must be the last of x's {len(source.shape)} axes, not {axis}")
    epilog = identity if epilog is None else require_epilog("epilog", epilog)
    computed = check_fusion(epilog, source, LANES)
    if not computed.is_float:
        raise DTypeError(f"x must hold floats, and its values are {computed}")

    element = ELEMENTS[format].dtype
    data = arrays.empty_beside(
        source, source.shape, element if source.kind in ("numpy", "torch") else _BYTE
    )
    scales = arrays.empty_beside(source, scales_shape(source.shape, layout), _BYTE)
    # Threads cover whole blocks, and the padding of tiles, where they write the zeros.
    count, rows, columns = (padded_to_tiles if layout == "tiled" else matrices_of)(source.shape)
    padded = count, rows, -(-columns // BLOCK) * BLOCK
    uses = Use(source, LANES), Use(replace(data, dtype=element), BLOCK, True), Use(scales, 1, True)
    cover(_kernel(format, rounding, layout, LANES), uses, epilog, padded=padded)
    return MXArray(data.owner, scales.owner, format, layout)
