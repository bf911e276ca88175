"""The backward pass of the norms and of softmax, on matrices.

With u the normalised row and p the gradient times the weight, a norm's gradient is
factor * (p - mean(p) - u * mean(p * u)), where RMSNorm leaves out mean(p). Softmax's is
y * (p - sum(p * y)), from its result y. Threads hold a row in registers, and keep their columns'
sums for the weight and bias while they take row after row. A longer row is read twice.
"""

import functools
import operator
from dataclasses import replace
from typing import Literal, NamedTuple

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, Index, Vector
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.atomics import atomic_add
from typing_ext.memory.edges import load_runs, readable_column, trimmed
from typing_ext.memory.regular import index_into
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from ..memory.sizes import ceil_div, round_up
from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation
from ..runtime.device.geometry import MAX_GRID
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import THREADS, WARP, Use, cover
from ..tile.early_start import prefetch
from .runs import MOST_THREADS, OptionalArray
from .teams import across_row

Kind = Literal["rms_norm", "layer_norm", "softmax"]
# A launch does the "whole" job, or for long rows first their "totals" and then the "rest".
Phase = Literal["whole", "totals", "rest"]
_MOST_TURNS, _TURNS_OF_LONG_ROWS, _THREADS_OF_LONG_ROWS = 4, 2, 256
_RESIDENT_THREADS = 1024  # With more in all, adding up the columns' sums would cost more.


class Form(NamedTuple):
    """What a kernel is compiled for. A thread takes `turns` runs of `lanes` of each row."""

    kind: Kind
    phase: Phase
    precision: Format
    lanes: int
    turns: int
    sums: tuple[bool, bool]  # whether the weight, and the bias, get a gradient


@specialised
def _weighted(g: types.Type, weight: types.Type, column: types.Type) -> DeviceFunction:
    if not isinstance(weight, types.Array):
        return lambda g: g
    return lambda g, weight, column: (
        g * g.dtype(load(weight, readable_column(weight, column, len(g)), len(g)))
    )


@inlined
def _add_columns(totals: DeviceArray, column: int, v: Vector) -> None:
    """Add the sums of the rows that share a warp, and post them."""
    distance = cuda.blockDim.x
    while distance < WARP:
        v += shuffle_xor(v, distance)
        distance *= 2
    if cuda.laneid < cuda.blockDim.x and column < len(totals):
        atomic_add(totals, column, v)


@functools.cache
def _kernel(form: Form) -> CUDADispatcher:
    kind, phase, precision, lanes, turns, (sums_weight, sums_bias) = form
    real, values, of_row = precision.dtype.type, vector(precision.dtype, lanes), across_row(None)
    is_norm, has_mean, pair = kind != "softmax", kind == "layer_norm", vector(precision.dtype, 2)
    finds_totals, writes = phase != "rest", phase != "totals"

    @cuda.jit(launch_bounds=MOST_THREADS)
    def rows_backward(
        x: DeviceArray,
        g: DeviceArray,
        weight: OptionalArray,
        dx: DeviceArray,
        statistics: DeviceArray,
        totals: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray,
        extents: Index,
    ) -> None:
        rows, length = x.shape[0], index_into(x, x.shape[1])
        step = index_into(x, cuda.blockDim.x * lanes)
        first = index_into(x, cuda.blockIdx.x * step * turns + cuda.threadIdx.x * lanes)
        for_weight, for_bias = cuda.local.array(turns, values), cuda.local.array(turns, values)
        for turn in unroll(turns):
            for_weight[turn] = for_bias[turn] = values(0)
        top, share = cuda.blockIdx.y * cuda.blockDim.y, real(1) / real(length if is_norm else 1)
        while top < rows:
            row = min(top + cuda.threadIdx.y, rows - 1)
            is_row = top + cuda.threadIdx.y < rows
            xs = load_runs(x, (row, first), lanes, step, turns)
            gs = load_runs(g, (row, first), lanes, step, turns)
            ahead = row + cuda.gridDim.y * cuda.blockDim.y
            if ahead < rows and cuda.threadIdx.x & 1 == 0:
                for turn in unroll(turns):
                    if first + turn * step < length:
                        prefetch(x, (ahead, first + turn * step))
                        prefetch(g, (ahead, first + turn * step))
            factor = statistics[row, 0] if is_norm else real(1)
            mean = statistics[row, 1] if has_mean else real(0)
            both = pair(0) if finds_totals else load(totals, (row, 0), 2)
            if finds_totals:
                for turn in unroll(turns):
                    column = first + turn * step
                    if column < length:
                        u = trimmed((values(xs[turn]) - mean) * factor, x, column, length)
                        p = trimmed(_weighted(values(gs[turn]), weight, column), x, column, length)
                        both += concat((p * u).sum(), p.sum() if has_mean else real(0))
                both = of_row(both, operator.add, 0, 0)
            if not writes:
                if cuda.threadIdx.x == 0:
                    atomic_add(totals, (row, 0), both)
            elif is_row:
                along, shift = both[0] * share, both[1] * share
                for turn in unroll(turns):
                    column = first + turn * step
                    if column < length:
                        u, v = (values(xs[turn]) - mean) * factor, values(gs[turn])
                        p = _weighted(v, weight, column)
                        found = fma(u, -along, p - shift) * factor if is_norm else u * (p - along)
                        store(dx, (row, column), found)
                        if sums_weight:
                            for_weight[turn] = fma(v, u, for_weight[turn])
                        if sums_bias:
                            for_bias[turn] += v
            top += cuda.gridDim.y * cuda.blockDim.y
        for turn in unroll(turns):
            if sums_weight:
                _add_columns(dw, first + turn * step, for_weight[turn])
            if sums_bias:
                _add_columns(db, first + turn * step, for_bias[turn])

    return rows_backward


def _threads_and_turns(runs: int) -> tuple[int, int]:
    if runs <= WARP * 3:
        threads = min(WARP, 1 << (ceil_div(runs, 2) - 1).bit_length())
    elif runs <= MOST_THREADS * _MOST_TURNS:
        threads = min(round_up(ceil_div(runs, 2), WARP), MOST_THREADS)
    else:
        return _THREADS_OF_LONG_ROWS, _TURNS_OF_LONG_ROWS
    return threads, ceil_div(runs, threads)


def plan_backward(
    target: Target,
    x: Array,
    g: Array,
    weight: Array | None,
    statistics: Array | None,
    kind: Kind,
    format: Format,
    sums: tuple[bool, bool],
) -> LaunchPlan:
    """Plan the gradients of x, in `format`, and of the weight and the bias, as two rows of sums."""
    plan = LaunchPlan(target, finish=lambda *made: made)
    for name, array in ("x", x), ("the gradient", g), ("weight", weight), ("x", statistics):
        if array:
            plan.declare(name, array)
    (rows, columns), precision = x.shape, format.widened
    lanes = max(2, WIDEST_ACCESS // x.dtype.itemsize)
    dx = plan.result(Allocation(x.shape, format))
    both = plan.result(Allocation((2, round_up(columns, lanes) * any(sums)), precision))
    plan.zero(both)
    if not x.size:
        return plan
    width, turns = _threads_and_turns(ceil_div(columns, lanes))
    across, height = (
        ceil_div(columns, width * turns * lanes),
        THREADS // width if width <= WARP else 1,
    )
    totals = plan.workspace((rows if across > 1 else 1, 2), precision)
    if across > 1:
        plan.zero(totals)
    dw, db = (
        Use(
            replace(
                both, address=n * both.strides[0], shape=both.shape[1:], strides=both.strides[1:]
            ),
            lanes,
            True,
        ).argument("regular")
        for n in (0, 1)
    )
    others = (Use(a, 1, a is totals).argument("A") for a in (statistics or totals, totals))
    read = Use(x, lanes), Use(g, lanes), Use(weight, lanes) if weight else ()
    args = *read, Use(dx, lanes, True), *others, dw, db
    phases: list[Phase] = ["totals", "rest"] if across > 1 else ["whole"]
    for phase in phases:
        summed = sums if phase != "totals" else (False, False)
        most = target.multiprocessors * _RESIDENT_THREADS // (width * height * across)
        down = min(ceil_div(rows, height), max(most, 1) if any(summed) else MAX_GRID[1])
        kernel = _kernel(Form(kind, phase, precision, lanes, turns, summed))
        cover(plan, kernel, args, (1, down * height, across * width), (width, height, 1))
    return plan
