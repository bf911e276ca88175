"""Where a host operation's result goes, if that may be an MX array: a new one, or the caller's."""

import functools
from dataclasses import replace
from typing import SupportsIndex, TypeAlias

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, Format
from typing_ext.core.hints import Position, Vector

from ..epilogs.chain import builtin
from ..epilogs.passes import add_epilog_pass
from ..memory.sizes import ceil_div
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, DTypeLike, checks, moved
from ..runtime.arrays.array import Shape
from ..runtime.arrays.results import Allocation
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan, plan_beside
from . import origins
from .argument import Blocks
from .array import MXArray
from .conversions import for_each_matrix
from .formats import BlockShape, DType, Fields, FormatName, LayoutName, block_shape
from .layout import (
    axis_from_the_end,
    require_matrices,
    room_for,
    scales_allocation,
    with_last_axis_at,
)

ResultType: TypeAlias = DTypeLike | DType | None


def mx_dtype(out: object, dtype: ResultType) -> DType | None:
    """Return what `out` or `dtype` asks for, if that is MX."""
    if dtype is DType or (isinstance(dtype, str) and dtype.lower().startswith("mx")):
        raise DTypeError('for an MX result, dtype is an instance such as mx.DType("e4m3")')
    if dtype is None and isinstance(out, MXArray):
        return DType(out.format, layout=out.layout, block=out.block)
    if isinstance(dtype, DType) and dtype.rounding == "stochastic":
        raise ValueError("dtype has rounding 'stochastic', which only mx.quantize takes")
    return dtype if isinstance(dtype, DType) else None


def blocked_along(block: object, axis: SupportsIndex) -> tuple[BlockShape | None, SupportsIndex]:
    """Return a caller's block and axis, where a block that is a column means axis -2."""
    shape = block_shape(block)
    if shape and shape[1] == 1:
        return shape[::-1], -2 if axis == -1 else axis
    return shape, axis


def _wrapped(fields: Fields, data: ArrayLike, scales: ArrayLike, *outer: ArrayLike) -> MXArray:
    if not (outer or fields.block):
        origins.remember(data, fields.format, fields.length)
    return MXArray._of_checked(data, scales, *fields, *outer)


def mx_output(plan: LaunchPlan, out: object, shape: Shape, dtype: DType, axis: int = -1) -> Blocks:
    """Return the blocks of `out`, or of a new MX array that becomes the plan's value."""
    if out is not None:
        return _given_output(plan, out, shape, dtype, axis)
    require_matrices(scheme := dtype._scheme, shape, axis)
    element, (*leading, length), kind = scheme.element, moved(shape, axis, -1), plan.like.kind
    whole, shown = (
        (*leading, ceil_div(n, element.packing)) for n in (room_for(length, axis), length)
    )
    shape, outer = (*leading, length), None
    data = plan.result(with_last_axis_at(axis, whole, shown, element.stored_in(kind)))
    scales = plan.result(scales_allocation(shape, dtype.layout, scheme, axis, kind))
    if scheme.has_tensor_scale:
        outer = for_each_matrix(plan.result(Allocation((1,), FLOAT32)), shape, axis)
    if dtype.layout == "tiled" and not scheme.is_mx:  # No kernel writes the padding of its tiles.
        plan.zero(scales)
    fields = Fields(dtype.format, dtype.layout, axis, length, dtype.block)
    plan.finish = functools.partial(_wrapped, fields)
    data = replace(data, dtype=element.stored.dtype)
    scales = replace(scales, dtype=scheme.held_scale.dtype)
    return Blocks(data, scales, shape, scheme, dtype.layout, dtype.rounding, True, outer)


def _given_output(plan: LaunchPlan, out: object, shape: Shape, dtype: DType, axis: int) -> Blocks:
    if not isinstance(out, MXArray):
        raise TypeError(f"out must be an MXArray, not {arrays.class_name(out)}")
    asked = {"shape": shape, "format": dtype.format, "layout": dtype.layout, "axis": axis}
    for name, value in (asked | {"block": dtype.block}).items():
        if getattr(out, name) != value:
            raise ValueError(f"out has {name} {getattr(out, name)!r}, and the result {value!r}")
    blocks = out._blocks()
    written = {"data": blocks.data, "scales": blocks.scales, "tensor_scale": out.tensor_scale}
    for name, array in written.items():
        if array:
            array = plan.declare(f"out.{name}", array, Role.OUTPUT)
            checks.require_output(f"out.{name}", array, array.shape)
    return replace(blocks, rounding=dtype.rounding, is_written=True)


def any_output(
    plan: LaunchPlan, out: object, shape: Shape, dtype: ResultType, natural: Format
) -> Array | Blocks:
    """Return MX blocks if `out` or `dtype` asks for them, and otherwise as `plan.output` does."""
    if mx := mx_dtype(out, dtype):
        return mx_output(plan, out, shape, mx)
    return plan.output(out, shape, dtype, natural)  # type: ignore[arg-type]


@builtin
def _ones(v: Vector, at: Position) -> Vector:
    return v.dtype(1)


def _plan_zeros(target: Target, x: Array, dtype: DType, axis: int) -> LaunchPlan:
    plan = plan_beside(target, "x", x)
    q = mx_output(plan, None, x.shape, dtype, axis_from_the_end("x", x.shape, axis))
    plan.zero(q.data)
    plan.zero(q.scales)
    given = q.tensor_scale and replace(q.tensor_scale, shape=(1,), strides=(4,))
    if given := q.scales if q.scheme.rows > 1 else given:
        add_epilog_pass(plan, given, _ones(), given)
    return plan


def zeros_like(
    x: ArrayLike,
    format: FormatName = "e4m3",
    layout: LayoutName = "rows",
    axis: SupportsIndex = -1,
    *,
    block: BlockShape | None = None,
) -> MXArray:
    """Return an `MXArray` of zeros, for a kernel to store into.

    The scales that `store` takes as given start as 1: NVFP4's `tensor_scale`, and those of blocks
    of 128 x 128.

    Args:
        x: An array whose shape, kind and device the result takes.
        format, layout, axis, block: As for `quantize`.

    Raises:
        ValueError: An option is unknown, or `x` has no such axis.

    Example:
        target = dk.mx.zeros_like(x, "e4m3", "tiled")
    """
    block, axis = blocked_along(block, axis)
    return run(_plan_zeros, (x,), (DType(format, layout=layout, block=block), axis))
