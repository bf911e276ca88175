"""Quantising a whole array into MX, behind an epilog."""

import operator
from typing import SupportsIndex

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import format_of_dtype

from ..epilogs.chain import Epilog, EpilogLike, optional_epilog
from ..epilogs.fusion import declare_epilog, fitted, widened
from ..epilogs.passes import Pass, contiguous_axis
from ..memory.sizes import ceil_div
from ..runtime.arrays import Array, ArrayLike, checks, require
from ..runtime.arrays.array import Scalar
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use, cover
from ..runtime.recording import known_to_torch
from . import kernels
from .argument import Blocks
from .array import MXArray
from .formats import BLOCK, ROUNDINGS, BlockShape, DType, FormatName, LayoutName, RoundingName
from .layout import axis_from_the_end, covered
from .passes import NO_SEED, add_quantizing
from .target import blocked_along, mx_output

# Sixteen lanes make one 128-bit store, which suits memory best. With an epilog, a narrow format
# or ragged rows the kernel is short of instructions instead, and a whole block halves indexing.
_LANES, _LANES_WHEN_BUSY = 16, BLOCK


def declare_floats(plan: LaunchPlan, x: Array, epilog: Epilog, lanes: int) -> Epilog:
    """Declare `x` and the epilog's operands, and return the epilog that the kernel is to run.

    Values that are not floats after the epilog are refused.
    """
    given = format_of_dtype(plan.declare("x", x).dtype, "the dtype of x")
    computed = declare_epilog(plan, epilog, given, lanes, x.shape)
    if not computed.is_float:
        raise DTypeError(f"x must hold floats, and its values are {computed}")
    return widened(epilog, computed, None)


def _down_columns(
    plan: LaunchPlan,
    x: Array,
    epilog: Epilog,
    seed: Scalar | np.uint64,
    axis: int,
    down: Blocks,
    across: Blocks | None = None,
) -> None:
    given, lanes = format_of_dtype(x.dtype), BLOCK if across else kernels.PANEL_LANES
    panel = kernels.Panel.of(given, bool(epilog._steps))
    kernel = kernels.down_columns(
        lanes, axis % len(x.shape), given, panel, bool(epilog._steps), bool(across)
    )
    count, columns, rows = covered(down.shape, down.layout, down.scheme)
    panels = ceil_div(rows, kernels.PANEL_ROWS), ceil_div(columns, panel.columns)
    args = (Use(x, lanes), fitted(epilog, x.shape, lanes), seed, down, across or ())
    threads = panel.threads
    cover(plan, kernel, args, (count, panels[0], panels[1] * threads), (threads, 1, 1))


def plan_quantize(
    target: Target,
    x: Array,
    epilog: Epilog,
    seed: Scalar | np.uint64,
    out: MXArray | None,
    format: FormatName,
    rounding: RoundingName,
    layout: LayoutName,
    axis: int,
    block: BlockShape | None,
) -> LaunchPlan:
    if isinstance(out, MXArray):
        format = out.format if format == "e4m3" else format
        layout, axis = out.layout if layout == "rows" else layout, out.axis if axis == -1 else axis
        block = block or out.block
    plan, dtype = LaunchPlan(target), DType(format, rounding, layout, block)
    is_ragged = not Use(require("x", x), BLOCK).is_regular()
    is_busy = epilog._steps or dtype._scheme.element.is_coded or is_ragged
    lanes = _LANES_WHEN_BUSY if is_busy else _LANES
    epilog = declare_floats(plan, x, epilog, lanes)
    axis = axis_from_the_end("x", x.shape, axis)
    is_square, is_turned = dtype._scheme.rows > 1, contiguous_axis(x) == len(x.shape) - 2
    if is_square and is_turned and axis == -1 and out is None:
        axis = -2  # The blocks are the same, and the result then lies as x does.
    q = mx_output(plan, out, x.shape, dtype, axis)
    if not q.scheme.is_mx:
        add_quantizing(plan, x, epilog, q, axis)
        return plan
    if not epilog._steps:  # Then no index is seen, and the axes can go in memory's order.
        x, axis = x.moveaxis(axis, -1), -1
        if x.shape[-2:-1] > (1,) and 0 < abs(x.strides[-2]) < abs(x.strides[-1]):
            x, axis = x.moveaxis(-1, -2), -2
    if axis == -1:
        reach = covered(q.shape, q.layout, q.scheme)
        Pass(plan, x, epilog, (q, seed), lanes, kernels.into_blocks(q.scheme), reach).add()
    else:
        _down_columns(plan, x, epilog, seed, axis, q)
    return plan


def _plan_both_axes(
    target: Target,
    x: Array,
    epilog: Epilog,
    seed: Scalar,
    format: FormatName,
    rounding: RoundingName,
    layout: LayoutName,
) -> LaunchPlan:
    plan, dtype = LaunchPlan(target), DType(format, rounding, layout)
    if not dtype._scheme.is_mx:
        raise ValueError(f"one read gives both axes only for MX; call quantize twice for {format}")
    epilog = declare_floats(plan, x, epilog, BLOCK)
    if len(x.shape) < 2:
        raise ValueError(f"x must have at least two axes, and has shape {x.shape}")
    across, first = mx_output(plan, None, x.shape, dtype, -1), plan.finish
    down, second = mx_output(plan, None, x.shape, dtype, -2), plan.finish
    assert first and second
    plan.finish = lambda *made: (first(*made[:2]), second(*made[2:]))
    _down_columns(plan, x, epilog, seed, -2, down, across)
    return plan


def _seed_for(rounding: str, seed: int | None) -> np.uint64:
    if (rounding == "stochastic") != (seed is not None):
        checks.require_choice("rounding", rounding, ROUNDINGS)
        raise ValueError("give a seed exactly when rounding is 'stochastic'")
    if seed is None:
        return NO_SEED
    if not 0 <= operator.index(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    return np.uint64(seed)


@known_to_torch
def quantize(
    x: ArrayLike,
    format: FormatName = "e4m3",
    rounding: RoundingName = "rceil",
    layout: LayoutName = "rows",
    axis: SupportsIndex = -1,
    epilog: EpilogLike | None = None,
    seed: int | None = None,
    out: MXArray | None = None,
    *,
    block: BlockShape | None = None,
) -> MXArray:
    """Quantise an array in blocks that share a scale.

    Args:
        x: An array of floats, or one that the epilog turns into floats.
        format: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1" for MX, whose blocks of 32 share a power
            of two, or "nvfp4".
        rounding: "rceil", "floor" or "stochastic". Only MX has this choice.
        layout: How the scales lie: "rows", or "tiled" as tensor cores read them.
        axis: The axis that the blocks run along.
        epilog: Stages that run first. Their result is not rounded before it is quantised.
        seed: The seed, which "stochastic" needs and the other roundings refuse.
        out: An `MXArray` that gets the result. It supplies the format, layout, axis and block that
            are left at their defaults.
        block: (1, 128) or (128, 128) gives FP8 a float32 scale for each such block. (128, 1) is
            the former with axis -2.

    Returns:
        `out`, or a new `MXArray` whose arrays are of x's kind.

    Raises:
        ValueError: An option is unknown, or an array does not fit, as in `apply`.
        TypeError: The values are not floats.

    Example:
        q = dk.mx.quantize(x, "e4m3", layout="tiled", epilog=dk.gelu)
    """
    arguments = x, optional_epilog(epilog), _seed_for(rounding, seed), out
    if block is not None:
        block, axis = blocked_along(block, axis)
    return run(plan_quantize, arguments, (format, rounding, layout, axis, block), out)


def quantize_both_axes(
    x: ArrayLike,
    format: FormatName = "e4m3",
    rounding: RoundingName = "rceil",
    layout: LayoutName = "rows",
    epilog: EpilogLike | None = None,
    seed: int | None = None,
) -> tuple[MXArray, MXArray]:
    """Quantise an array along each of its last two axes, from one read of it.

    Args:
        x: An array of two or more axes.
        format, rounding, layout, epilog, seed: As for `quantize`.

    Returns:
        What `quantize` gives for axis -1, and what it gives for axis -2.

    Raises:
        ValueError: `x` has fewer than two axes, or as for `quantize`.

    Example:
        across, down = dk.mx.quantize_both_axes(x, layout="tiled")
    """
    arguments = x, optional_epilog(epilog), _seed_for(rounding, seed)
    return run(_plan_both_axes, arguments, (format, rounding, layout))
