"""The backward pass of the norms and of softmax, on matrices.

With u the normalised row and p the gradient times the weight, a norm's gradient is
factor * (p - mean(p) - u * mean(p * u)), where RMSNorm leaves out mean(p). Softmax's is
y * (p - sum(p * y)), from its result y. Threads hold a row in registers, and keep their columns'
sums for the weight and bias while they take row after row. A longer row is shared by a
cluster of blocks, or read twice.
"""

import functools
import operator
from typing import Literal, NamedTuple

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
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
from ..reduce.warp import thread_rank
from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation
from ..runtime.device.geometry import MAX_GRID, Dim3, Team
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import THREADS, WARP, Use, cover
from ..tile.early_start import follow_earlier_kernel, prefetch
from .backward_sharing import Kind, share_rows
from .runs import OptionalArray
from .teams import across_row, announce_start, await_starts

# A launch does the "whole" job, or for long rows first their "totals" and then the "rest".
Phase = Literal["whole", "totals", "rest"]
_REGISTERS, _REGISTERS_FOR_TOTALS = 65536, 80
_SHARE_IN_CLUSTERS = 0.85  # Clusters cannot fill every multiprocessor.
_ADDING_THREADS, _ADDED_LANES = 256, 8
_in_block = across_row(None)


class Form(NamedTuple):
    """What a kernel is compiled for. A thread takes `turns` runs of `lanes` of each row."""

    kind: Kind
    phase: Phase
    precision: Format
    lanes: int
    turns: int
    sums: tuple[bool, bool]  # whether the weight, and the bias, get a gradient
    registers: int  # A thread has so many, from which the plan knows how many blocks fit.
    team: Team | None


@specialised
def _weighted(g: types.Type, weight: types.Type, column: types.Type) -> DeviceFunction:
    if not isinstance(weight, types.Array):
        return lambda g: g
    return lambda g, weight, column: (
        g * g.dtype(load(weight, readable_column(weight, column, len(g)), len(g)))
    )


@inlined
def _post_columns(parts: DeviceArray, number: int, column: int, v: Vector) -> None:
    """Add the sums of the rows that share a warp, and write them as a part of their own."""
    distance, warps = cuda.blockDim.x, max(1, cuda.blockDim.y * cuda.blockDim.x >> 5)
    while distance < WARP:
        v += shuffle_xor(v, distance)
        distance *= 2
    part = cuda.blockIdx.y * warps + (thread_rank() >> 5) if distance == WARP else cuda.blockIdx.y
    if cuda.laneid < cuda.blockDim.x and column < parts.shape[2]:
        store(parts, (number, part, column), v)


@cuda.jit(launch_bounds=_ADDING_THREADS)
def _add_parts(parts: DeviceArray, dw: DeviceArray, db: DeviceArray) -> None:
    """Add up the columns' partial sums. The threads along x share a run of columns."""
    follow_earlier_kernel()
    number, column = (
        cuda.blockIdx.y,
        (cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y) * _ADDED_LANES,
    )
    total = load(parts, (0, 0, 0), _ADDED_LANES).dtype(0)
    count = parts.shape[1] if column < parts.shape[2] else 0
    for part in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        total += load(parts, (number, part, column), _ADDED_LANES)
    total = _in_block(total, operator.add, 0, 0)
    if cuda.threadIdx.x == 0 and number == 0:
        store(dw, column, total)
    elif cuda.threadIdx.x == 0:
        store(db, column, total)


_add_parts.starts_early = True


def _totaller(team: Team | None) -> DeviceFunction:
    """Return `total(both, lap)`, which adds up a pair of sums over the threads of a row.

    A cluster adds only the first, since only LayerNorm needs the second and it takes no cluster.
    `lap` is 0 and 1 in turn, so that a block never overwrites a sum that another is still reading.
    """
    add, across = operator.add, across_row(team)
    if team:
        return inlined(lambda both, lap: both.replace(0, across(both[0], add, 0, lap)))
    return inlined(lambda both, lap: across(both, add, 0, 0))


@functools.cache
def _kernel(form: Form) -> CUDADispatcher:
    kind, phase, precision, lanes, turns, (sums_weight, sums_bias), registers, team = form
    bias_part = int(sums_weight)
    real, values = precision.dtype.type, vector(precision.dtype, lanes)
    is_norm, has_mean, pair = kind != "softmax", kind == "layer_norm", vector(precision.dtype, 2)
    finds_totals, writes = phase != "rest", phase != "totals"
    of_row, is_cluster = _totaller(team), team == "cluster"

    @cuda.jit(max_registers=registers)
    def rows_backward(
        x: DeviceArray,
        g: DeviceArray,
        weight: OptionalArray,
        dx: DeviceArray,
        statistics: DeviceArray,
        totals: DeviceArray,
        parts: DeviceArray,
        extents: Index,
    ) -> None:
        if is_cluster:
            announce_start()
        follow_earlier_kernel()
        rows, length = x.shape[0], index_into(x, x.shape[1])
        step = index_into(x, cuda.blockDim.x * lanes)
        first = index_into(x, cuda.blockIdx.x * step * turns + cuda.threadIdx.x * lanes)
        for_weight, for_bias = cuda.local.array(turns, values), cuda.local.array(turns, values)
        for turn in unroll(turns):
            for_weight[turn] = for_bias[turn] = values(0)
        top, share = cuda.blockIdx.y * cuda.blockDim.y, real(1) / real(length if is_norm else 1)
        lap = 0
        if is_cluster:
            await_starts()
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
                both, lap = of_row(both, lap), lap ^ 1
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
                _post_columns(parts, 0, first + turn * step, for_weight[turn])
            if sums_bias:
                _post_columns(parts, bias_part, first + turn * step, for_bias[turn])

    rows_backward.starts_early, rows_backward.team = True, team
    return rows_backward


def _parts_for(plan: LaunchPlan, form: Form, blocks: int, block: Dim3, columns: int) -> Array:
    """Return the workspace for the columns' sums, of which each block or each warp has a part."""
    each = block[0] * block[1] // WARP if block[0] <= WARP else 1
    shape = sum(form.sums), blocks * each, round_up(columns, max(form.lanes, _ADDED_LANES))
    return Use(plan.workspace(shape, form.precision), form.lanes, True).argument("regular")


def plan_backward(
    target: Target,
    x: Array,
    g: Array,
    weight: Array | None,
    statistics: Array | None,
    kind: Kind,
    format: Format,
    summed: tuple[Format | None, Format | None],
) -> LaunchPlan:
    """Plan the gradient of x, and of the weight and the bias if they have a format in `summed`."""
    plan = LaunchPlan(target, finish=lambda *made: made)
    for name, array in ("x", x), ("the gradient", g), ("weight", weight), ("x", statistics):
        if array:
            plan.declare(name, array)
    (rows, columns), precision = x.shape, format.widened
    dx = plan.result(Allocation(x.shape, format))
    others = [plan.result(Allocation((columns,), own)) for own in summed if own]
    if not x.size:
        for other in others:
            plan.zero(other)
        return plan
    lanes, turns, width, across, team, registers = share_rows(target, x, kind, len(others))
    block = width, THREADS // width if width <= WARP else 1, 1
    is_read_twice = across > 1 and not team
    totals = plan.workspace((rows if is_read_twice else 1, 2), precision)
    if is_read_twice:
        plan.zero(totals)
    read = Use(x, lanes), Use(g, lanes), Use(weight, lanes) if weight else ()
    by_row = [Use(a, 1, a is totals).argument("A") for a in (statistics or totals, totals)]
    phases: list[Phase] = ["totals", "rest"] if is_read_twice else ["whole"]
    for phase in phases:
        sums = (False, False) if phase == "totals" else (bool(summed[0]), bool(summed[1]))
        own = _REGISTERS_FOR_TOTALS if phase == "totals" else registers
        form = Form(kind, phase, precision, lanes, turns, sums, own, team)
        resident = _REGISTERS // (own * width * block[1]) * target.multiprocessors
        resident = int(resident * _SHARE_IN_CLUSTERS) if team else resident
        down = min(
            ceil_div(rows, block[1]), max(resident // across, 1) if any(sums) else MAX_GRID[1]
        )
        parts = _parts_for(plan, form, down, block, columns)
        args = *read, Use(dx, lanes, True), *by_row, parts
        cover(plan, _kernel(form), args, (1, down * block[1], across * width), block)
    if others:
        dw, db = (Use(other, 1, True).argument("A") for other in (others[0], others[-1]))
        sharers = 1 << (parts.shape[1] // 4).bit_length()
        sharers = sharers if sharers <= WARP else _ADDING_THREADS
        runs = _ADDING_THREADS // sharers
        grid = ceil_div(columns, runs * _ADDED_LANES), len(others)
        plan.launch(_add_parts, grid, (sharers, runs), (parts, dw, db))
    return plan
