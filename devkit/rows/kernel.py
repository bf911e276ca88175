"""The kernel of every row operation. A row's threads hold it in registers between its passes."""

import functools
import operator

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, DeviceEpilog, Index
from typing_ext.language.unroll import unroll
from typing_ext.memory.edges import misalignment, trimmed
from typing_ext.memory.position import grid_index
from typing_ext.memory.regular import index_into
from typing_ext.threads.combining import cast_like
from typing_ext.threads.shuffles import WHOLE_WARP
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS

from ..mx.access import clear_padding, with_column
from ..mx.formats import BLOCK
from ..mx.layout import TILE_COLUMNS
from ..runtime.operations.tiling import is_inside, locate
from ..tile.early_start import follow_earlier_kernel, prefetch
from . import careful
from .recipes import MEAN, Recipe
from .runs import (
    MOST_THREADS,
    OptionalArray,
    Result,
    Sharing,
    across_row,
    reader,
    store_optional,
    writer,
)

rsqrt = FUNCTIONS["rsqrt"]


@inlined
def _clear_row_padding(out: Result, matrix: int, row: int, filled: int, length: int) -> None:
    """Zero the tiled scales that lie past the `filled` columns of a row."""
    column = (filled + BLOCK - 1 & -BLOCK) + BLOCK * cuda.threadIdx.x
    while column < length + TILE_COLUMNS - 1 & -TILE_COLUMNS:
        clear_padding(out, matrix, row, column)
        column += BLOCK * cuda.blockDim.x


@functools.cache
def row_kernel(
    recipe: Recipe, precision: Format, sharing: Sharing, ends_in_mx: bool, keeps_sums: bool
) -> CUDADispatcher:
    """Make the kernel for a recipe. With `keeps_sums` it writes x + residual to `sums`."""
    lanes, turns, is_long, is_skewed = sharing
    real, values = precision.dtype.type, vector(precision.dtype, lanes)
    shift, weigh, is_norm = recipe.shift, recipe.weigh, recipe.is_norm
    is_centred, has_mean = bool(recipe.centre), recipe.centre is MEAN
    of_lanes, operation, neutral = recipe.centre or MEAN
    read, write = reader(precision, lanes), writer(is_skewed)
    is_trusted, measure = (
        careful.trust_test(precision),
        careful.measurer(precision, lanes, has_mean),
    )
    together = BLOCK if ends_in_mx else lanes  # Threads that share a block leave together.
    # `sums` may be an input, which a careful row reads again, so it is written last. Until then
    # the registers must hold the row as it was read.
    shifts_late = keeps_sums and has_mean

    @cuda.jit(launch_bounds=MOST_THREADS)
    def normalize(
        x: DeviceArray,
        residual: OptionalArray,
        weight: OptionalArray,
        bias: OptionalArray,
        epilog: DeviceEpilog,
        sums: OptionalArray,
        out: Result,
        eps: float,
        extents: Index,
    ) -> None:
        matrix, row, first = locate(x, extents, lanes)
        length, step = index_into(x, extents[4]), index_into(x, cuda.blockDim.x * lanes)
        if row == 0:  # With few rows, waiting for these would take half the time.
            for column in range(first, length, step):
                prefetch(weight, column)
                prefetch(bias, column)
        follow_earlier_kernel()
        is_row = is_inside(x, extents, matrix, row, 0)
        if ends_in_mx:
            _clear_row_padding(out, matrix, row, length if is_row else 0, length)
        if not is_row:
            return

        index = grid_index(x.shape, matrix, row, 0)
        if is_skewed:
            first = np.int64(first) - misalignment(x, index, lanes)
        rest, end = first + turns * step, (length + together - 1) & -together
        held = cuda.local.array(turns, values)
        for turn in unroll(turns):
            held[turn] = read(x, residual, index, first + turn * step)

        centre = real(neutral)
        if is_centred:
            for turn in unroll(turns):
                column = first + turn * step
                if column < length:
                    v = trimmed(held[turn], x, column, length, neutral)
                    centre = operation(centre, of_lanes(v))
            if is_long:
                for column in range(rest, length, step):
                    v = trimmed(read(x, residual, index, column), x, column, length, neutral)
                    centre = operation(centre, of_lanes(v))
            centre = across_row(centre, operation)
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
            for column in range(rest, length, step):
                v = shift(read(x, residual, index, column), centre)
                total += weigh(trimmed(v, x, column, length))
        total = across_row(total, operator.add)
        factor = rsqrt(total / real(length) + eps) if is_norm else real(1) / total

        if is_norm:
            # Rows that share a warp shuffle together, so they take one way, each with its own bits.
            is_usual = is_trusted(centre, total / real(length), eps)
            if not cuda.all_sync(WHOLE_WARP, is_usual):
                measured = measure(x, residual, index, (first, length, step), centre, eps)
                zoom, pivot, mean, gain = (
                    (real(1), real(0), centre, factor) if is_usual else measured
                )
                column = first
                while column < end:
                    v, place = read(x, residual, index, column), with_column(index, column)
                    store_optional(sums, place, v)
                    v = (fma(v, zoom, -pivot) - mean) * gain
                    write(v, x, weight, bias, epilog, out, place)
                    column = cast_like(column + step, first)
                return

        for turn in unroll(turns):
            column = first + turn * step
            if column < length:
                store_optional(sums, with_column(index, column), held[turn])
        for turn in unroll(turns):
            column, v = first + turn * step, held[turn]
            if column & -together >= length:
                return
            if shifts_late:  # As `v - centre`, the earlier results would be kept for this.
                v = fma(v, real(1), -centre)
            write(v * factor, x, weight, bias, epilog, out, with_column(index, column))
        if is_long:
            for column in range(rest, end, step):
                v, place = read(x, residual, index, column), with_column(index, column)
                store_optional(sums, place, v)
                write(shift(v, centre) * factor, x, weight, bias, epilog, out, place)

    normalize.starts_early = True
    return normalize
