"""The backward pass of the norms and of softmax, on matrices.

With u the normalised row and p the gradient times the weight, a norm's gradient is
factor * (p - mean(p) - u * mean(p * u)), where RMSNorm leaves out mean(p). Softmax's is
y * (p - sum(p * y)), from its result y. Threads hold a row in registers, and keep their columns'
sums for the weight and bias while they take row after row. A longer row is read twice.
"""

import functools
import operator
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
from ..reduce.block import block_reduce
from ..reduce.warp import thread_rank
from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation
from ..runtime.device.geometry import MAX_GRID, Dim3
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import THREADS, WARP, Use, cover
from ..tile.early_start import follow_earlier_kernel, prefetch
from .runs import MOST_THREADS, OptionalArray
from .teams import across_row

Kind = Literal["rms_norm", "layer_norm", "softmax"]
# A launch does the "whole" job, or for long rows first their "totals" and then the "rest".
Phase = Literal["whole", "totals", "rest"]
_FEWEST_THREADS, _THREADS_OF_LONG_ROWS, _REGISTERS = 8, 256, 65536
_ADDING_THREADS, _ADDED_LANES = 256, 8


class Form(NamedTuple):
    """What a kernel is compiled for. A thread takes `turns` runs of `lanes` of each row."""

    kind: Kind
    phase: Phase
    precision: Format
    lanes: int
    turns: int
    sums: tuple[bool, bool]  # whether the weight, and the bias, get a gradient

    @property
    def registers(self) -> int:
        """A thread's registers. Knowing them, the plan can start just the blocks that fit."""
        is_light = self.lanes * self.turns * self.precision.bits <= 512 and sum(self.sums) < 2
        return 80 if is_light else 128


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
    follow_earlier_kernel()
    number, column = cuda.blockIdx.y, cuda.blockIdx.x * _ADDED_LANES
    total = load(parts, (0, 0, 0), _ADDED_LANES).dtype(0)
    for part in range(cuda.threadIdx.x, parts.shape[1], _ADDING_THREADS):
        total += load(parts, (number, part, column), _ADDED_LANES)
    total = block_reduce(total, operator.add)
    if cuda.threadIdx.x == 0 and number == 0:
        store(dw, column, total)
    elif cuda.threadIdx.x == 0:
        store(db, column, total)


_add_parts.starts_early = True


@functools.cache
def _kernel(form: Form) -> CUDADispatcher:
    kind, phase, precision, lanes, turns, (sums_weight, sums_bias) = form
    bias_part = int(sums_weight)
    real, values, of_row = precision.dtype.type, vector(precision.dtype, lanes), across_row(None)
    is_norm, has_mean, pair = kind != "softmax", kind == "layer_norm", vector(precision.dtype, 2)
    finds_totals, writes = phase != "rest", phase != "totals"

    @cuda.jit(max_registers=form.registers)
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
                _post_columns(parts, 0, first + turn * step, for_weight[turn])
            if sums_bias:
                _post_columns(parts, bias_part, first + turn * step, for_bias[turn])

    return rows_backward


def _threads_and_turns(runs: int, wanted: int) -> tuple[int, int]:
    """Share a row so that a thread takes the `wanted` number of runs, where that can be."""
    if runs <= _FEWEST_THREADS * wanted // 2:
        wanted = 1
    if runs <= WARP * (wanted + wanted // 2):
        threads = min(WARP, 1 << (ceil_div(runs, wanted) - 1).bit_length())
    elif runs <= MOST_THREADS * 2 * wanted:
        threads = min(round_up(ceil_div(runs, wanted), WARP), MOST_THREADS)
    else:
        return _THREADS_OF_LONG_ROWS, wanted
    return threads, ceil_div(runs, threads)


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
    lanes = max(2, WIDEST_ACCESS // x.dtype.itemsize)
    wanted = 2 if Use(x, lanes).is_regular() else 1  # Realigning one long run costs less than two.
    lanes *= 2 // wanted
    width, turns = _threads_and_turns(ceil_div(columns, lanes), wanted)
    block = width, THREADS // width if width <= WARP else 1, 1
    across = ceil_div(columns, width * turns * lanes)
    totals = plan.workspace((rows if across > 1 else 1, 2), precision)
    if across > 1:
        plan.zero(totals)
    read = Use(x, lanes), Use(g, lanes), Use(weight, lanes) if weight else ()
    by_row = [Use(a, 1, a is totals).argument("A") for a in (statistics or totals, totals)]
    phases: list[Phase] = ["totals", "rest"] if across > 1 else ["whole"]
    for phase in phases:
        sums = (False, False) if phase == "totals" else (bool(summed[0]), bool(summed[1]))
        form = Form(kind, phase, precision, lanes, turns, sums)
        resident = _REGISTERS // (form.registers * width * block[1]) * target.multiprocessors
        down = min(
            ceil_div(rows, block[1]), max(resident // across, 1) if any(sums) else MAX_GRID[1]
        )
        parts = _parts_for(plan, form, down, block, columns)
        args = *read, Use(dx, lanes, True), *by_row, parts
        cover(plan, _kernel(form), args, (1, down * block[1], across * width), block)
    if others:
        dw, db = (Use(other, 1, True).argument("A") for other in (others[0], others[-1]))
        grid = ceil_div(columns, _ADDED_LANES), len(others)
        plan.launch(_add_parts, grid, _ADDING_THREADS, (parts, dw, db))
    return plan
