"""The kernel of every row operation. A row's threads hold it in registers between its passes."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined, specialised
from typing_ext.compat import types
from typing_ext.core.formats import Format
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.edges import misalignment, readable_column, trimmed
from typing_ext.memory.position import grid_index
from typing_ext.memory.regular import edges_of, index_into
from typing_ext.threads.combining import combine
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.classes import vector

from ..mx.access import clear_padding, with_column
from ..mx.formats import BLOCK
from ..mx.layout import TILE_COLUMNS
from ..reduce.block import block_reduce
from ..runtime.operations.tiling import is_inside, locate
from ..tile.early_start import follow_earlier_kernel, prefetch
from .recipes import MEAN, Recipe

MOST_THREADS, WARP = 512, 32


class Sharing(NamedTuple):
    """A thread holds `turns` runs of `lanes`. The rest of a long row is read again at each pass.

    Skewed runs start where memory is aligned, and so before the row does.
    """

    lanes: int
    turns: int
    is_long: bool
    is_skewed: bool


def _with_optional(operation: Any) -> Any:
    """An array that was not given comes as an empty tuple."""

    @specialised
    def with_optional(v: Any, array: Any, index: Any) -> Any:
        if not isinstance(array, types.Array):
            return lambda v: v
        return lambda v, array, index: operation(v, v.dtype(load(array, index, len(v))))

    return with_optional


_plus, _times = _with_optional(operator.add), _with_optional(operator.mul)


@specialised
def _store_optional(array: Any, index: Any, v: Any) -> Any:
    if not isinstance(array, types.Array):
        return lambda v: None
    return lambda array, index, v: store(array, index, v)


@inlined
def _across_row(value: Any, operation: Any) -> Any:
    """Short rows share a warp, with a power of two of its threads each."""
    if cuda.blockDim.x > WARP:
        return block_reduce(value, operation)
    distance = 1
    while distance < cuda.blockDim.x:
        value = combine(operation, value, shuffle_xor(value, distance))
        distance *= 2
    return value


@inlined
def _clear_row_padding(out: Any, matrix: int, row: int, filled: int, length: int) -> None:
    column = (filled + BLOCK - 1 & -BLOCK) + BLOCK * cuda.threadIdx.x
    while column < length + TILE_COLUMNS - 1 & -TILE_COLUMNS:
        clear_padding(out, matrix, row, column)
        column += BLOCK * cuda.blockDim.x


@functools.cache
def row_kernel(recipe: Recipe, precision: Format, sharing: Sharing, ends_in_mx: bool) -> Any:
    lanes, turns, is_long, is_skewed = sharing
    real, values = precision.dtype.type, vector(precision.dtype, lanes)
    is_centred, shift, weigh, factor_for = (
        bool(recipe.centre),
        recipe.shift,
        recipe.weigh,
        recipe.factor,
    )
    of_lanes, operation, neutral, is_mean = recipe.centre or MEAN
    together = BLOCK if ends_in_mx else lanes  # Threads that share a block leave together.

    @inlined
    def read(x: Any, residual: Any, index: Any, column: int) -> Any:
        place = with_column(index, readable_column(x, column, lanes))
        return _plus(values(load(x, place, lanes)), residual, place)

    @inlined
    def write(v: Any, x: Any, weight: Any, bias: Any, epilog: Any, out: Any, index: Any) -> None:
        v = _plus(_times(v, weight, index[-1]), bias, index[-1])
        if is_skewed:  # and so there are no stages
            store(out, index, v)
        else:
            store(out, index, epilog(v, index, edges_of(x)))

    @cuda.jit(launch_bounds=MOST_THREADS)
    def normalize(
        x: Any,
        residual: Any,
        weight: Any,
        bias: Any,
        epilog: Any,
        sums: Any,
        out: Any,
        eps: Any,
        plan: Any,
    ) -> None:
        matrix, row, first = locate(x, plan, lanes)
        length, step = index_into(x, plan[4]), index_into(x, cuda.blockDim.x * lanes)
        if row == 0:  # With few rows, waiting for these would take half the time.
            for column in range(first, length, step):
                prefetch(weight, column)
                prefetch(bias, column)
        follow_earlier_kernel()
        is_row = is_inside(x, plan, matrix, row, 0)
        if ends_in_mx:
            _clear_row_padding(out, matrix, row, length if is_row else 0, length)
        if not is_row:
            return

        index = grid_index(x.shape, matrix, row, 0)
        if is_skewed:
            first = np.int64(first) - misalignment(x, index, lanes)
        rest = first + turns * step
        held = cuda.local.array(turns, values)
        for turn in unroll(turns):
            held[turn] = read(x, residual, index, first + turn * step)
        for turn in unroll(turns):
            column = first + turn * step
            if column < length:
                _store_optional(sums, with_column(index, column), held[turn])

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
            centre = _across_row(centre, operation)
            if is_mean:
                centre /= real(length)

        total = real(0)
        for turn in unroll(turns):
            held[turn] = shift(held[turn], centre)
            column = first + turn * step
            if column < length:
                total += weigh(trimmed(held[turn], x, column, length))
        if is_long:
            for column in range(rest, length, step):
                v = shift(read(x, residual, index, column), centre)
                total += weigh(trimmed(v, x, column, length))
        factor = factor_for(_across_row(total, operator.add), real(length), eps)

        for turn in unroll(turns):
            column = first + turn * step
            if column & -together >= length:
                return
            write(held[turn] * factor, x, weight, bias, epilog, out, with_column(index, column))
        if is_long:
            for column in range(rest, (length + together - 1) & -together, step):
                v, place = read(x, residual, index, column), with_column(index, column)
                _store_optional(sums, place, v)
                write(shift(v, centre) * factor, x, weight, bias, epilog, out, place)

    normalize.starts_early = True
    return normalize
