"""From an MX array to its values, or to its scales in the other layout."""

import functools
from dataclasses import replace
from typing import Any

from numba import cuda

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, FLOAT64, Format, format_of_dtype
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import store
from typing_ext.memory.edges import readable_column
from typing_ext.memory.position import grid_index
from typing_ext.vectors.classes import vector

from ..epilogs.chain import identity
from ..runtime import arrays, checks
from ..runtime.arrays import Array, moved
from ..runtime.replay import Outcome, produce
from ..runtime.results import Allocation, empty_beside
from ..runtime.tiling import Launches, Use, cover, is_inside, locate, matrices_of, runs_of
from .access import clear_padding, load, scale_index, with_column
from .argument import Blocks
from .formats import BLOCK, Element
from .layout import covered, room_for, scales_allocation, scales_shape, with_last_axis_at

# One 128-bit store is too little work for a thread, so it makes two, a grid's width apart.
_TURNS = 2


def blocks_of(
    data: Any, scales: Any, element: Element, layout: str, axis: int, length: int
) -> Blocks:
    """Checked, and with the blocked axis last."""
    codes, scale_bytes = arrays.require("data", data), arrays.require("scales", scales)
    checks.require_usable_together([("data", codes), ("scales", scale_bytes)])
    codes = replace(codes.moveaxis(axis, -1), dtype=element.stored.dtype)
    shape = *codes.shape[:-1], length
    expected = scales_shape(shape, layout)
    expected = moved(expected, -1, axis) if layout == "rows" else expected
    if scale_bytes.shape != expected:
        raise ValueError(
            f"scales has shape {scale_bytes.shape}; for values of shape {moved(shape, -1, axis)}, "
            f"layout {layout!r} needs {expected}"
        )
    scale_bytes = scale_bytes.moveaxis(axis, -1) if layout == "rows" else scale_bytes
    return Blocks(codes, scale_bytes, shape, element, layout)


@functools.cache
def _dequantizer(lanes: int, precision: Format) -> Any:
    wide, values = precision.dtype, vector(precision.dtype, lanes)

    @cuda.jit
    def dequantize(q: Any, out: Any, plan: Any) -> None:
        matrix, row, first = locate(out, plan, lanes)
        if not is_inside(out, plan, matrix, row, first):
            return
        index, step = grid_index(out.shape, matrix, row, 0), cuda.gridsize(1) * lanes
        held = cuda.local.array(_TURNS, values)
        for turn in unroll(_TURNS):
            column = readable_column(out, first + turn * step, lanes)
            held[turn] = load(q, with_column(index, column), lanes, wide)
        for turn in unroll(_TURNS):
            if first + turn * step < out.shape[-1]:
                store(out, with_column(index, first + turn * step), held[turn])

    return dequantize


def values_allocation(q: Blocks, axis: int, format: Format) -> Allocation:
    return with_last_axis_at(axis, (*q.shape[:-1], room_for(q.shape[-1], axis)), q.shape, format)


def write_values(q: Blocks, out: Array) -> Launches:
    lanes = max(4, WIDEST_ACCESS // out.dtype.itemsize)
    kernel = _dequantizer(lanes, FLOAT64 if out.dtype == FLOAT64.dtype else FLOAT32)
    args = q, Use(replace(out, shape=q.shape), lanes, is_written=True)
    return cover(kernel, args, runs_of(matrices_of(q.shape), lanes * _TURNS))


def new_values(q: Blocks, allocation: Allocation) -> Outcome:
    out = empty_beside(q.data, allocation)
    return Outcome(q.data, [(out, allocation)], write_values(q, out))


def _dequantize(
    data: Any,
    scales: Any,
    _: Any,
    element: Element,
    layout: str,
    axis: int,
    length: int,
    dtype: Any,
) -> Outcome:
    format = format_of_dtype(arrays.numpy_dtype(dtype))
    if not format.is_float:
        raise DTypeError(f"dtype must be a float type, not {format}")
    q = blocks_of(data, scales, element, layout, axis, length)
    return new_values(q, values_allocation(q, axis, format))


def dequantize(data: Any, scales: Any, *options: Any) -> Any:
    return produce(_dequantize, (data, scales), identity, (), (), *options)[0]


@cuda.jit
def _copy_scales(source: Any, target: Any, plan: Any) -> None:
    place = locate(source.data, plan, BLOCK)
    if is_inside(source.data, plan, *place):
        index = grid_index(source.shape, *place)
        store(target.scales, scale_index(target, index), source.scales[scale_index(source, index)])
    elif place[0] < plan[2]:
        clear_padding(target, *place)


def relaid_scales(q: Blocks, layout: str, axis: int) -> Any:
    scales = empty_beside(q.scales, scales_allocation(q.shape, layout, axis))
    # Neither's data is touched, so none is copied to the GPU and back.
    source = replace(q, data=replace(scales, shape=(0,), strides=(1,)))
    target = replace(source, scales=scales, layout=layout, is_written=True)
    cover(_copy_scales, (source, target), runs_of(covered(q.shape, layout), BLOCK))
    return scales.owner
