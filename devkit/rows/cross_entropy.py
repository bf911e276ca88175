"""The cross-entropy of rows of logits, from one read of them."""

import functools
import math
import operator

import numpy as np
from numba import cuda

from typing_ext.compat import CUDADispatcher
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import Format, format_of_dtype
from typing_ext.core.hints import DeviceArray, Index, Position, Vector
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load
from typing_ext.memory.edges import load_runs, trimmed
from typing_ext.memory.position import grid_index
from typing_ext.memory.regular import index_into
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import concat

from ..epilogs.chain import builtin
from ..epilogs.passes import usual_lanes
from ..memory.sizes import ceil_div, round_up
from ..mx.access import with_column
from ..mx.formats import LibraryArray
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import THREADS, WARP, Use, cover, is_inside, locate, matrices_of
from ..runtime.recording import known_to_torch
from .recipes import SOFTMAX
from .runs import MOST_THREADS, OptionalArray, store_optional
from .teams import across_row

IGNORED, _TURNS = -100, 4
log, exp_below = FUNCTIONS["log"], SOFTMAX.shift


@functools.cache
def _kernel(precision: Format, lanes: int) -> CUDADispatcher:
    real, values, of_row = precision.dtype.type, vector(precision.dtype, lanes), across_row(None)
    lowest, nothing, nan = real(precision.limits.min), real(-math.inf), real(math.nan)

    @cuda.jit(launch_bounds=MOST_THREADS)
    def cross_entropy(
        x: DeviceArray,
        labels: DeviceArray,
        losses: DeviceArray,
        statistics: OptionalArray,
        extents: Index,
    ) -> None:
        matrix, row, first = locate(x, extents, lanes)
        if not is_inside(x, extents, matrix, row, 0):
            return
        index, length = grid_index(x.shape, matrix, row, 0), index_into(x, extents[4])
        step, held = index_into(x, cuda.blockDim.x * lanes), cuda.local.array(_TURNS, values)
        top, total, column = lowest, real(0), first
        while column < length:
            runs, before = load_runs(x, with_column(index, column), lanes, step, _TURNS), top
            for turn in unroll(_TURNS):
                held[turn], at = values(nothing), column + turn * step
                if at < length:
                    held[turn] = trimmed(values(runs[turn]), x, at, length, nothing)
                top = max(top, held[turn].max())
            total *= exp_below(values(before), top)[0]
            for turn in unroll(_TURNS):
                total += exp_below(held[turn], top).sum()
            column = index_into(x, column + _TURNS * step)
        largest = of_row(top, max, 0, 0)
        spread = log(of_row(total * exp_below(values(top), largest)[0], operator.add, 0, 1))
        if first == 0:
            label = np.int64(labels[index])
            if not 0 <= label < length:
                spread = nan
            chosen = real(load(x, with_column(index, label if 0 <= label < length else 0), 1)[0])
            losses[index] = real(0) if label == IGNORED else largest - chosen + spread
            store_optional(statistics, index, concat(largest, spread))

    return cross_entropy


@builtin
def logits_gradient(
    v: Vector, at: Position, labels: DeviceArray, statistics: DeviceArray, g: DeviceArray
) -> Vector:
    """Turn the logits into their gradient. The three arrays have a last axis, of 1, 2 and 1."""
    row = with_column(at.index, 0)
    label, both = np.int64(labels[row]), load(statistics, row, 2)
    lane = np.int32(min(max(label - at.column, -1), len(v)))  # type: ignore[arg-type]
    chances = exp_below(v - both[0], both[1])
    is_chosen = (at.columns - at.column).astype(np.int32) == lane
    return v.dtype(0) if label == IGNORED else where(is_chosen, chances - 1, chances) * g[row]


def plan_losses(
    target: Target, x: Array, labels: Array, out: Array | None, statistics: Array | None
) -> LaunchPlan:
    plan = LaunchPlan(target)
    format = format_of_dtype(plan.declare("x", x).dtype, "the dtype of x")
    if not format.is_float:
        raise DTypeError(f"x must hold floats, not {x.dtype}")
    if plan.declare("labels", labels).dtype.kind not in "iu":
        raise DTypeError(f"labels must hold integers, not {labels.dtype}")
    if not x.shape or labels.shape != x.shape[:-1]:
        raise ValueError(f"x has shape {x.shape} and labels {labels.shape}; each row needs one")
    losses, lanes = plan.output(out, labels.shape, None, format.widened), usual_lanes(x)
    if losses.size and not x.shape[-1]:
        raise ValueError("x has no classes, as its rows are empty")
    kept = statistics and plan.declare("statistics", statistics, Role.OUTPUT)
    columns = (Use(a.with_axes_added([-1]), 1, a is losses).argument("A") for a in (labels, losses))
    args = Use(x, lanes), *columns, Use(kept, 1, True).argument("A") if kept else ()
    (count, rows, length) = matrices_of(x.shape)
    threads = max(1, ceil_div(length, lanes * _TURNS))
    width = (
        1 << (threads - 1).bit_length()
        if threads <= WARP
        else min(round_up(threads, WARP), MOST_THREADS)
    )
    block = width, THREADS // width if width <= WARP else 1, 1
    cover(plan, _kernel(format.widened, lanes), args, (count, rows, width), block)
    return plan


def losses_of(
    x: ArrayLike, labels: ArrayLike, out: object = None, statistics: object = None
) -> LibraryArray:
    """Return the losses, and write each row's largest logit and its log-sum-exp less that."""
    given, shape = arrays.require("labels", labels), arrays.shape_of(x)
    if given.device is None and given.dtype.kind in "iu" and shape:
        values = given.as_numpy()
        if (wrong := values[(values != IGNORED) & ((values < 0) | (values >= shape[-1]))]).size:
            raise ValueError(f"a label is {wrong[0]}, and x has {shape[-1]} classes")
    return run(plan_losses, (x, labels, out, statistics), ())


@known_to_torch
def cross_entropy(x: ArrayLike, labels: ArrayLike) -> LibraryArray:
    """Return log(sum(exp(x))) - x[label] for each row.

    Args:
        x: An array of logits, whose classes lie along the last axis.
        labels: Integers, with x's shape less that axis. A label of -100 gives a loss of 0, and a
            gradient of 0.

    Returns:
        An array of x's kind and of the labels' shape, in float32, or in float64 if `x` is that.

    Raises:
        ValueError: The shapes do not fit, or a label on the host is outside the classes. On a GPU
            such a label gives NaN for its row, and for that row's gradient.
        TypeError: `x` holds no floats, or `labels` no integers.

    Example:
        loss = dk.cross_entropy(logits, labels).mean()
    """
    return losses_of(x, labels)
