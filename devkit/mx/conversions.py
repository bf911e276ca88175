"""Converting an MX array to its values, or its scales to the other layout."""

import functools
from dataclasses import replace

import numpy as np
from numba import cuda

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, FLOAT64, Format, format_of_dtype
from typing_ext.core.hints import DeviceArray, DeviceMXArray, Index
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import store
from typing_ext.memory.edges import readable_column
from typing_ext.memory.position import grid_index
from typing_ext.vectors.classes import vector

from ..runtime.arrays import Array, checks, moved
from ..runtime.arrays.array import Shape
from ..runtime.arrays.results import Allocation
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use, cover, is_inside, locate, matrices_of, runs_of
from .access import clear_padding, load, scale_byte, scale_index, with_column
from .argument import Blocks
from .formats import Scheme
from .layout import (
    covered,
    require_matrices,
    room_for,
    scales_allocation,
    scales_shape,
    with_last_axis_at,
)
from .overflow import HALVES, first_risky_byte

# One 128-bit store is too little work for a thread, so it makes two, a grid's width apart.
_TURNS = 2


def blocks_of(
    codes: Array, scales: Array, scheme: Scheme, layout: str, axis: int, length: int
) -> Blocks:
    """Check the scales against the data, and return both with the blocked axis last."""
    checks.require_usable_together({"data": codes, "scales": scales})
    require_matrices(scheme, codes.shape, axis)
    codes = replace(codes.moveaxis(axis, -1), dtype=scheme.element.stored.dtype)
    shape = *codes.shape[:-1], length
    expected = scales_shape(shape, layout, scheme)
    expected = moved(expected, -1, axis) if layout == "rows" else expected
    if scales.shape != expected:
        raise ValueError(
            f"scales has shape {scales.shape}; for values of shape {moved(shape, -1, axis)}, "
            f"layout {layout!r} needs {expected}"
        )
    scales = scales.moveaxis(axis, -1) if layout == "rows" else scales
    return Blocks(codes, scales, shape, scheme, layout)


def for_each_matrix(tensor_scale: Array, shape: Shape, axis: int) -> Array:
    """Check a tensor scale, and return it as `Blocks` holds it for values of that shape."""
    whole = *shape[:-2], *(1,) * min(len(shape), 2)
    if tensor_scale.dtype != np.float32:
        raise DTypeError(f"tensor_scale has dtype {tensor_scale.dtype}, and must be float32")
    if tensor_scale.size == 1:
        return replace(tensor_scale, shape=whole, strides=(0,) * len(whole))
    if tensor_scale.shape != whole or axis < -2:
        raise ValueError(
            f"tensor_scale has shape {tensor_scale.shape}; it holds one number, or has shape "
            f"{whole} where blocks run along one of the last two axes"
        )
    return tensor_scale


@functools.cache
def _dequantizer(lanes: int, scheme: Scheme, format: Format) -> CUDADispatcher:
    wide = (FLOAT64 if format is FLOAT64 else FLOAT32).dtype
    values, is_half = vector(wide, lanes), format in HALVES and scheme.is_mx
    half = format.dtype if is_half else wide
    risky_byte = first_risky_byte(scheme.element, format) if is_half else 0

    @cuda.jit
    def dequantize(q: DeviceMXArray, out: DeviceArray, extents: Index) -> None:
        matrix, row, first = locate(out, extents, lanes)
        if not is_inside(out, extents, matrix, row, first):
            return
        index, step = grid_index(out.shape, matrix, row, 0), cuda.gridsize(1) * lanes
        held, is_risky = cuda.local.array(_TURNS, values), False
        for turn in unroll(_TURNS):
            column = readable_column(out, first + turn * step, lanes)
            held[turn] = load(q, with_column(index, column), lanes, wide)
            if is_half:
                is_risky |= scale_byte(q, with_column(index, column)) >= risky_byte
        if is_risky:  # The usual block pays nothing for keeping the largest values finite.
            start = np.int64(first)
            while start < out.shape[-1]:  # A rolled loop takes few registers.
                place = with_column(index, start)
                store(out, place, load(q, place, lanes, half))
                start += step
            return
        for turn in unroll(_TURNS):
            if first + turn * step < out.shape[-1]:
                store(out, with_column(index, first + turn * step), held[turn])

    return dequantize


def values_allocation(q: Blocks, axis: int, format: Format) -> Allocation:
    """Return the array for q's values, in which the caller sees the blocked axis at `axis`."""
    return with_last_axis_at(axis, (*q.shape[:-1], room_for(q.shape[-1], axis)), q.shape, format)


def write_values(plan: LaunchPlan, q: Blocks, out: Array) -> None:
    """Add the launches that dequantise `q` into `out`, whose blocked axis is last too."""
    lanes = max(4, WIDEST_ACCESS // out.dtype.itemsize)
    kernel = _dequantizer(lanes, q.scheme, format_of_dtype(out.dtype))
    args = q, Use(replace(out, shape=q.shape), lanes, is_written=True)
    cover(plan, kernel, args, runs_of(matrices_of(q.shape), lanes * _TURNS))


def plan_values(target: Target, q: Blocks, allocation: Allocation) -> LaunchPlan:
    """Plan dequantising into a new array."""
    plan = LaunchPlan(target)
    plan.declare("data", q.data)
    write_values(plan, q, plan.result(allocation))
    return plan


@cuda.jit
def _copy_scales(source: DeviceMXArray, target: DeviceMXArray, length: int, extents: Index) -> None:
    place = locate(source.data, extents, length)
    if is_inside(source.data, extents, *place):
        index = grid_index(source.shape, *place)
        store(target.scales, scale_index(target, index), source.scales[scale_index(source, index)])
    elif place[0] < extents[2]:
        clear_padding(target, *place)


def write_scales(plan: LaunchPlan, q: Blocks, scales: Array, layout: str) -> None:
    """Add the launches that copy q's scales into an array with that layout."""
    # Neither's data is touched, so none is copied to the GPU and back.
    source = replace(q, data=replace(scales, shape=(0,), strides=(1,)), tensor_scale=None)
    relaid = replace(source, scales=scales, layout=layout, is_written=True)
    if layout == "tiled" and not q.scheme.is_mx:
        plan.zero(scales)
    threads = runs_of(covered(q.shape, layout, q.scheme), q.scheme.length)
    cover(plan, _copy_scales, (source, relaid, q.scheme.length), threads)


def plan_scales(target: Target, q: Blocks, layout: str, axis: int) -> LaunchPlan:
    """Plan copying the scales into a new array with another layout."""
    plan = LaunchPlan(target)
    plan.declare("scales", q.scales)
    scales = plan.result(scales_allocation(q.shape, layout, q.scheme, axis, q.scales.kind))
    write_scales(plan, q, replace(scales, dtype=q.scales.dtype), layout)
    return plan
