"""The kernel of every row operation. A row's threads hold it in registers between its passes."""

import functools
import operator

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, DeviceEpilog, Index
from typing_ext.language.totals import collecting
from typing_ext.language.unroll import unroll
from typing_ext.memory.edges import trimmed
from typing_ext.memory.position import grid_index
from typing_ext.memory.regular import index_into
from typing_ext.memory.shared_memory import element_address
from typing_ext.threads.combining import cast_like
from typing_ext.threads.shuffles import WHOLE_WARP
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.rearrange import concat

from ..epilogs.reductions import flush_row
from ..mx.access import clear_padding, with_column
from ..mx.formats import BLOCK
from ..mx.layout import TILE_COLUMNS
from ..runtime.operations.tiling import is_inside, locate
from ..tile.early_start import follow_earlier_kernel, prefetch
from . import careful
from .recipes import MEAN, Recipe
from .runs import (
    MOST_THREADS,
    SHARED_THREADS,
    OptionalArray,
    Result,
    Sharing,
    from_global,
    from_shared,
    holder,
    reader,
    store_optional,
    write,
)
from .teams import across_row, announce_start, await_starts

rsqrt = FUNCTIONS["rsqrt"]


@inlined
def _clear_row_padding(out: Result, matrix: int, row: int, filled: int, length: int) -> None:
    """Zero the tiled scales that lie past the `filled` columns of a row."""
    column = (filled + BLOCK - 1 & -BLOCK) + BLOCK * cuda.threadIdx.x
    while column < length + TILE_COLUMNS - 1 & -TILE_COLUMNS:
        clear_padding(out, matrix, row, column)
        column += BLOCK * cuda.blockDim.x


@inlined
def _keep(statistics: OptionalArray, index: Index, first: int, factor: float, mean: float) -> None:
    """Write a norm's factor for the backward pass, and its mean if the array has room for it."""
    if first == 0:
        store_optional(statistics, index, concat(factor, mean))


@functools.cache
def row_kernel(
    recipe: Recipe, precision: Format, sharing: Sharing, block: int, keeps_sums: bool
) -> CUDADispatcher:
    """Make the kernel for a recipe. With `keeps_sums` it writes x + residual to `sums`.

    `block` is the length of the result's blocks, or 0 if it is not quantised.
    """
    lanes, turns, rest_from, team, kept = sharing
    is_long, holds_some, room = bool(rest_from), turns > 0, max(turns, 1)
    is_shared = rest_from == "shared"
    start_rest, reread = (
        from_shared(precision, kept, lanes) if is_shared else from_global(precision, lanes)
    )
    real, values = precision.dtype.type, vector(precision.dtype, lanes)
    shift, weigh, is_norm = recipe.shift, recipe.weigh, recipe.is_norm
    is_centred, has_mean = bool(recipe.centre), recipe.centre is MEAN
    of_lanes, operation, neutral = recipe.centre or MEAN
    read, hold, of_row = reader(precision, lanes), holder(precision, lanes, room), across_row(team)
    is_cluster, meets_in_memory = team == "cluster", team == "memory"
    is_trusted = careful.trust_test(precision)
    measure = careful.measurer(precision, lanes, has_mean, team)
    resident = 6 if lanes * precision.bits <= 256 else 5 if lanes * precision.bits <= 512 else 3
    together = block or lanes  # Threads that share a block leave together.
    # `sums` may be an input, which a careful row reads again, so it is written last. Until then
    # the registers must hold the row as it was read.
    shifts_late = keeps_sums and has_mean

    @cuda.jit(launch_bounds=(SHARED_THREADS, resident) if is_shared else MOST_THREADS)
    def normalize(
        x: DeviceArray,
        residual: OptionalArray,
        weight: OptionalArray,
        bias: OptionalArray,
        stages: DeviceEpilog,
        sums: OptionalArray,
        out: Result,
        statistics: OptionalArray,
        eps: float,
        workspace: OptionalArray,
        ahead: int,
        extents: Index,
    ) -> None:
        matrix, row, first = locate(x, extents, lanes)
        length, step = index_into(x, extents[4]), index_into(x, cuda.gridsize(1) * lanes)
        if row == 0:  # With few rows, waiting for these would take half the time.
            for column in range(first, length, step):
                prefetch(weight, column)
                prefetch(bias, column)
        follow_earlier_kernel()
        is_row = is_inside(x, extents, matrix, row, 0)
        if block:
            _clear_row_padding(out, matrix, row, length if is_row else 0, length)
        if not is_row:
            return

        index = grid_index(x.shape, matrix, row, 0)
        epilog, posts = collecting(stages, lanes, False), 0
        if meets_in_memory:
            posts = element_address(workspace, (matrix, row, 0))
        if is_cluster:
            announce_start()
        rest = index_into(x, first + turns * step)
        end = index_into(x, length + together - 1 & -together)
        held = cuda.local.array(room, values)
        if holds_some:
            hold(held, x, residual, with_column(index, first), step)
        start_rest(x, residual, with_column(index, rest), step, end)
        if ahead and cuda.threadIdx.x & 3 == 0 and row + ahead < extents[3]:
            column = first
            while column < length:
                prefetch(x, grid_index(x.shape, matrix, row + ahead, column))
                column = cast_like(column + step, first)
        if is_cluster:
            await_starts()

        centre = real(neutral)
        if is_centred:
            for turn in unroll(turns):
                column = first + turn * step
                if column < length:
                    v = trimmed(held[turn], x, column, length, neutral)
                    centre = operation(centre, of_lanes(v))
            if is_long:
                at, count = rest, np.int32(0)
                while at < length:  # A range would divide.
                    v = reread(x, residual, with_column(index, at), count)
                    centre = operation(centre, of_lanes(trimmed(v, x, at, length, neutral)))
                    at, count = index_into(x, at + step), np.int32(count + 1)
            centre = of_row(centre, operation, posts, 0)
            if has_mean:
                centre /= real(length)

        total = real(0)
        for turn in unroll(turns):
            column, v = first + turn * step, shift(held[turn], centre)
            if not shifts_late:
                held[turn] = v
            if column < length:
                total += weigh(trimmed(v, x, column, length))
        if is_long:
            at, count = rest, np.int32(0)
            while at < length:
                v = shift(reread(x, residual, with_column(index, at), count), centre)
                total += weigh(trimmed(v, x, at, length))
                at, count = index_into(x, at + step), np.int32(count + 1)
        total = of_row(total, operator.add, posts, 1)
        factor = rsqrt(total / real(length) + eps) if is_norm else real(1) / total

        if is_norm:
            # Rows that share a warp shuffle together, so they take one way, each with its own bits.
            is_usual = is_trusted(centre, total / real(length), eps)
            if not cuda.all_sync(WHOLE_WARP, is_usual):
                measured = measure(x, residual, index, (first, length, step), centre, eps, posts)
                zoom, pivot, mean, gain = (
                    (real(1), real(0), centre, factor) if is_usual else measured
                )
                _keep(statistics, index, first, gain * zoom, (pivot + mean) / zoom)
                column = first
                while column < end:
                    v, place = read(x, residual, index, column), with_column(index, column)
                    store_optional(sums, place, v)
                    v = (fma(v, zoom, -pivot) - mean) * gain
                    write(v, weight, bias, epilog, out, place)
                    column = cast_like(column + step, first)
                flush_row(epilog, index, True)
                return
            _keep(statistics, index, first, factor, centre)

        for turn in unroll(turns):
            column = first + turn * step
            if column < length:
                store_optional(sums, with_column(index, column), held[turn])
        for turn in unroll(turns):
            column, v = first + turn * step, held[turn]
            if shifts_late:  # As `v - centre`, the earlier results would be kept for this.
                v = fma(v, real(1), -centre)
            if column < end:
                write(v * factor, weight, bias, epilog, out, with_column(index, column))
        if is_long:
            at, count = rest, np.int32(0)
            while at < end:
                place = with_column(index, at)
                v = reread(x, residual, place, count)
                if at < length:
                    store_optional(sums, place, v)
                write(shift(v, centre) * factor, weight, bias, epilog, out, place)
                at, count = index_into(x, at + step), np.int32(count + 1)
        flush_row(epilog, index, True)

    normalize.starts_early, normalize.team = True, team
    return normalize
