"""Where a host operation's result goes, if that may be an MX array: a new one, or the caller's."""

import functools
from dataclasses import replace
from typing import SupportsIndex, TypeAlias

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import Format

from ..memory.sizes import ceil_div
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, DTypeLike, checks, moved
from ..runtime.arrays.array import Shape
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan, plan_beside
from . import origins
from .argument import Blocks
from .array import MXArray
from .formats import ELEMENTS, DType, Fields, FormatName, LayoutName
from .layout import axis_from_the_end, room_for, scales_allocation, with_last_axis_at

ResultType: TypeAlias = DTypeLike | DType | None


def mx_dtype(out: object, dtype: ResultType) -> DType | None:
    """Return what `out` or `dtype` asks for, if that is MX."""
    if dtype is DType or (isinstance(dtype, str) and dtype.lower().startswith("mx")):
        raise DTypeError('for an MX result, dtype is an instance such as mx.DType("e4m3")')
    if dtype is None and isinstance(out, MXArray):
        return DType(out.format, layout=out.layout)
    if isinstance(dtype, DType) and dtype.rounding == "stochastic":
        raise ValueError("dtype has rounding 'stochastic', which only mx.quantize takes")
    return dtype if isinstance(dtype, DType) else None


def _wrapped(fields: Fields, data: ArrayLike, scales: ArrayLike) -> MXArray:
    origins.remember(data, fields.format, fields.length)
    return MXArray._of_checked(data, scales, *fields)


def mx_output(plan: LaunchPlan, out: object, shape: Shape, dtype: DType, axis: int = -1) -> Blocks:
    """Return the blocks of `out`, or of a new MX array that becomes the plan's value."""
    if out is not None:
        return _given_output(plan, out, shape, dtype, axis)
    element, (*leading, length) = ELEMENTS[dtype.format], moved(shape, axis, -1)
    whole, shown = (
        (*leading, ceil_div(n, element.packing)) for n in (room_for(length, axis), length)
    )
    data = plan.result(with_last_axis_at(axis, whole, shown, element.stored_in(plan.like.kind)))
    scales = plan.result(scales_allocation((*leading, length), dtype.layout, axis))
    plan.finish = functools.partial(_wrapped, Fields(dtype.format, dtype.layout, axis, length))
    data = replace(data, dtype=element.stored.dtype)
    return Blocks(data, scales, (*leading, length), element, dtype.layout, dtype.rounding, True)


def _given_output(plan: LaunchPlan, out: object, shape: Shape, dtype: DType, axis: int) -> Blocks:
    if not isinstance(out, MXArray):
        raise TypeError(f"out must be an MXArray, not {arrays.class_name(out)}")
    asked = {"shape": shape, "format": dtype.format, "layout": dtype.layout, "axis": axis}
    for name, value in asked.items():
        if getattr(out, name) != value:
            raise ValueError(f"out has {name} {getattr(out, name)!r}, and the result {value!r}")
    blocks = out._blocks()
    for name, array in (("out.data", blocks.data), ("out.scales", blocks.scales)):
        checks.require_output(name, plan.declare(name, array, Role.OUTPUT), array.shape)
    return replace(blocks, rounding=dtype.rounding, is_written=True)


def any_output(
    plan: LaunchPlan, out: object, shape: Shape, dtype: ResultType, natural: Format
) -> Array | Blocks:
    """Return MX blocks if `out` or `dtype` asks for them, and otherwise as `plan.output` does."""
    if mx := mx_dtype(out, dtype):
        return mx_output(plan, out, shape, mx)
    return plan.output(out, shape, dtype, natural)  # type: ignore[arg-type]


def _plan_zeros(target: Target, x: Array, dtype: DType, axis: int) -> LaunchPlan:
    plan = plan_beside(target, "x", x)
    blocks = mx_output(plan, None, x.shape, dtype, axis_from_the_end("x", x.shape, axis))
    plan.zero(blocks.data)
    plan.zero(blocks.scales)
    return plan


def zeros_like(
    x: ArrayLike, format: FormatName = "e4m3", layout: LayoutName = "rows", axis: SupportsIndex = -1
) -> MXArray:
    """Return an `MXArray` of zeros, for a kernel to store into.

    Args:
        x: An array whose shape, kind and device the result takes.
        format, layout, axis: As for `quantize`.

    Raises:
        ValueError: An option is unknown, or `x` has no such axis.

    Example:
        target = dk.mx.zeros_like(x, "e4m3", "tiled")
    """
    return run(_plan_zeros, (x,), (DType(format, layout=layout), axis))
