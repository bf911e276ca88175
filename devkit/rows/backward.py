"""The backward pass of the norms and of softmax, on matrices.

With u the normalised row and p the gradient times the weight, a norm's gradient is
factor * (p - mean(p) - u * mean(p * u)), where RMSNorm leaves out mean(p). Softmax's is
y * (p - sum(p * y)), from its result y. Threads hold a row in registers, and keep their columns'
sums for the weight and bias while they take row after row. A longer row is shared by a
cluster of blocks, or read twice.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, Index, Vector
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.edges import load_runs, readable_column, trimmed
from typing_ext.memory.regular import index_into
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from ..memory.sizes import ceil_div, round_up
from ..reduce.warp import thread_rank, warp_reduce
from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation
from ..runtime.device.geometry import MAX_GRID, Dim3, Team
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import THREADS, WARP, Use, cover
from ..tile.early_start import follow_earlier_kernel, prefetch
from .backward_sharing import Kind, Phase, Spread, share_phases
from .runs import OptionalArray
from .teams import across_row, announce_start, await_starts

_REGISTERS = 65536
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
    holds_weight: bool  # A thread loads its runs of the weight once, and not for every row.


@specialised
def _weighted(g: types.Type, weight: types.Type, column: types.Type) -> DeviceFunction:
    if not isinstance(weight, types.Array):
        return lambda g: g
    return lambda g, weight, column: (
        g * g.dtype(load(weight, readable_column(weight, column, len(g)), len(g)))
    )


@inlined
def _post_columns(parts: DeviceArray, column: int, v: Vector) -> None:
    """Add the sums of the rows that share a warp, and write them as a part of their own."""
    distance, warps = cuda.blockDim.x, max(1, cuda.blockDim.y * cuda.blockDim.x >> 5)
    while distance < WARP:
        v += shuffle_xor(v, distance)
        distance *= 2
    part = cuda.blockIdx.y * warps + (thread_rank() >> 5) if distance == WARP else cuda.blockIdx.y
    if cuda.laneid < cuda.blockDim.x and column < parts.shape[1]:
        store(parts, (part, column), v)


@inlined
def _over_blocks(totals: DeviceArray, row: int, both: Vector) -> Vector:
    """Return a row's two sums, from the blocks' parts in `totals`. `both` is a pair of zeros."""
    for block in range(cuda.laneid, totals.shape[1], WARP):
        both += load(totals, (row, block, 0), 2)
    return warp_reduce(both, operator.add)


@cuda.jit(launch_bounds=_ADDING_THREADS)
def _add_parts(
    weight_parts: DeviceArray, bias_parts: DeviceArray, dw: DeviceArray, db: DeviceArray
) -> None:
    """Add up the columns' partial sums. The threads along x share a run of columns."""
    follow_earlier_kernel()
    number, column = (
        cuda.blockIdx.y,
        (cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y) * _ADDED_LANES,
    )
    parts = bias_parts if number else weight_parts
    total = load(parts, (0, 0), _ADDED_LANES).dtype(0)
    count = parts.shape[0] if column < parts.shape[1] else 0
    for part in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        total += load(parts, (part, column), _ADDED_LANES)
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
    (
        kind,
        phase,
        precision,
        lanes,
        turns,
        (sums_weight, sums_bias),
        registers,
        team,
        holds_weight,
    ) = form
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
        weight_parts: DeviceArray,
        bias_parts: DeviceArray,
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
        ws = load_runs(weight, first, lanes, step, turns) if holds_weight else ()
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
            both = pair(0) if finds_totals else _over_blocks(totals, row, pair(0))
            if finds_totals:
                for turn in unroll(turns):
                    column = first + turn * step
                    if column < length:
                        u = trimmed((values(xs[turn]) - mean) * factor, x, column, length)
                        v = values(gs[turn])
                        p = v * values(ws[turn]) if holds_weight else _weighted(v, weight, column)
                        p = trimmed(p, x, column, length)
                        both += concat((p * u).sum(), p.sum() if has_mean else real(0))
                both, lap = of_row(both, lap), lap ^ 1
            if not writes:
                if cuda.threadIdx.x == 0:
                    store(totals, (row, cuda.blockIdx.x, 0), both)
            elif is_row:
                along, shift = both[0] * share, both[1] * share
                for turn in unroll(turns):
                    column = first + turn * step
                    if column < length:
                        u, v = (values(xs[turn]) - mean) * factor, values(gs[turn])
                        p = v * values(ws[turn]) if holds_weight else _weighted(v, weight, column)
                        found = fma(u, -along, p - shift) * factor if is_norm else u * (p - along)
                        store(dx, (row, column), found)
                        if sums_weight:
                            for_weight[turn] = fma(v, u, for_weight[turn])
                        if sums_bias:
                            for_bias[turn] += v
            top += cuda.gridDim.y * cuda.blockDim.y
        for turn in unroll(turns):
            if sums_weight:
                _post_columns(weight_parts, first + turn * step, for_weight[turn])
            if sums_bias:
                _post_columns(bias_parts, first + turn * step, for_bias[turn])

    rows_backward.starts_early, rows_backward.team = True, team
    return rows_backward


def _parts_for(plan: LaunchPlan, form: Form, count: int, columns: int) -> Array:
    """Return a workspace for so many partial sums of each column."""
    shape = count, round_up(columns, max(form.lanes, _ADDED_LANES))
    return Use(plan.workspace(shape, form.precision), form.lanes, True).argument("regular")


def _add_up(plan: LaunchPlan, parts: list[Array], sums: list[Array]) -> None:
    """Add the launch that turns each workspace of partial sums into its gradient."""
    dw, db = (Use(other, 1, True).argument("A") for other in (sums[0], sums[-1]))
    sharers = 1 << (parts[0].shape[0] // 4).bit_length()
    sharers = sharers if sharers <= WARP else _ADDING_THREADS
    runs = _ADDING_THREADS // sharers
    grid = ceil_div(dw.shape[0], runs * _ADDED_LANES), len(sums)
    plan.launch(_add_parts, grid, (sharers, runs), (parts[0], parts[-1], dw, db))


def _blocks_down(target: Target, spread: Spread, block: Dim3, rows: int, keeps_sums: bool) -> int:
    """Return how many blocks divide the rows. If they keep sums, all of them run at once."""
    resident = _REGISTERS // (spread.registers * block[0] * block[1]) * target.multiprocessors
    resident = int(resident * _SHARE_IN_CLUSTERS) if spread.team else resident
    most = max(resident // spread.blocks, 1) if keeps_sums else MAX_GRID[1]
    return 1 if spread.takes_all_rows else min(ceil_div(rows, block[1]), most)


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
    phases = share_phases(target, x, kind, len(others))
    shape = (rows, phases["totals"].blocks, 2) if "totals" in phases else (1, 1, 2)
    totals = Use(plan.workspace(shape, precision), 2, True).argument("regular")
    by_row = Use(statistics or plan.workspace((1, 2), precision), 1).argument("A"), totals
    # A weight that is wider than x would take more registers than a thread has to spare.
    is_narrow = weight is not None and weight.dtype.itemsize <= x.dtype.itemsize
    for phase, spread in phases.items():
        lanes, turns, width, across, team, registers, holds_weight, _ = spread
        sums = (False, False) if phase == "totals" else (bool(summed[0]), bool(summed[1]))
        holds_weight &= is_narrow
        form = Form(kind, phase, precision, lanes, turns, sums, registers, team, holds_weight)
        block = width, THREADS // width if width <= WARP else 1, 1
        down = _blocks_down(target, spread, block, rows, any(sums))
        # Each block has partial sums of its own, or each warp if rows are short.
        count = down * (THREADS // WARP if width <= WARP else 1) * any(sums)
        parts: list[Array] = []
        written: Sequence[Array | Use]
        if count == 1:  # A single part needs no workspace, since it is the gradient itself.
            written = [Use(other.with_axes_added([-2]), lanes, True) for other in others]
        else:  # A kernel that keeps no sums gets one empty workspace.
            written = parts = [
                _parts_for(plan, form, count, columns) for _ in range(sum(sums) or 1)
            ]
        read = Use(x, lanes), Use(g, lanes), Use(weight, lanes) if weight else ()
        args = *read, Use(dx, lanes, True), *by_row, written[0], written[-1]
        cover(plan, _kernel(form), args, (1, down * block[1], across * width), block)
        if count > 1:
            _add_up(plan, parts, others)
    return plan
