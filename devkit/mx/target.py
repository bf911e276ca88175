"""The MX array that a host operation writes: a new one, or the caller's."""

from dataclasses import replace
from typing import Any

from ..runtime import arrays, checks
from ..runtime.arrays import Array, moved
from ..runtime.replay import Results
from ..runtime.results import empty_beside, fill_bytes
from . import origins
from .argument import Blocks
from .array import MXArray
from .formats import ELEMENTS, DType
from .layout import axis_from_the_end, room_for, scales_allocation, with_last_axis_at


def new_blocks(
    like: Array, dtype: DType, axis: int, zeroes_scales: bool = False
) -> tuple[Blocks, Results]:
    element, shape = ELEMENTS[dtype.format], moved(like.shape, axis, -1)
    *leading, length = shape
    room = room_for(length, axis)
    whole, shown = ((*leading, -(-n // element.packing)) for n in (room, length))
    allocations = [
        with_last_axis_at(axis, whole, shown, element.stored_in(like.kind)),
        scales_allocation(shape, dtype.layout, axis)._replace(is_zeroed=zeroes_scales),
    ]
    data, scales = made = [empty_beside(like, allocation) for allocation in allocations]
    data.dtype = element.stored.dtype
    blocks = Blocks(data, scales, shape, element, dtype.layout, dtype.rounding, is_written=True)
    return blocks, list(zip(made, allocations, strict=True))


def given_blocks(out: Any, shape: tuple[int, ...], dtype: DType, axis: int) -> Blocks:
    """`out`, checked against the result."""
    if not isinstance(out, MXArray):
        raise TypeError(f"out must be an MXArray, not {type(out).__name__}")
    asked = {"shape": shape, "format": dtype.format, "layout": dtype.layout, "axis": axis}
    for name, value in asked.items():
        if getattr(out, name) != value:
            raise ValueError(f"out has {name} {getattr(out, name)!r}, and the result {value!r}")
    blocks = replace(out._blocks(), rounding=dtype.rounding, is_written=True)
    for name, array in named_parts(blocks).items():
        checks.require_output(name, array, array.shape)
    return blocks


def named_parts(out: Blocks) -> dict[str, Array]:
    return {"out.data": out.data, "out.scales": out.scales}


def wrapped(data: Any, scales: Any, dtype: DType, axis: int, length: int) -> MXArray:
    origins.remember(data, dtype.format, length)
    return MXArray._of_checked(data, scales, dtype.format, dtype.layout, axis, length)


def zeros_like(x: Any, format: str = "e4m3", layout: str = "rows", axis: int = -1) -> MXArray:
    """An `MXArray` of zeros with x's shape, kind and device, for a kernel to store into."""
    like, dtype = arrays.require("x", x), DType(format, layout=layout)
    axis = axis_from_the_end("x", like.shape, axis)
    blocks, _ = new_blocks(like, dtype, axis)
    for array in (blocks.data, blocks.scales):
        fill_bytes(array, 0)
    return wrapped(blocks.data.owner, blocks.scales.owner, dtype, axis, like.shape[axis])
