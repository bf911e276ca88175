"""The two kernels that quantise: along rows, and down columns."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from typing_ext import access
from typing_ext.access import load
from typing_ext.classes import vector
from typing_ext.define import inlined
from typing_ext.formats import FLOAT32, Format
from typing_ext.position import grid_index
from typing_ext.regular import as_regular, edges_of, index_into
from typing_ext.unroll import unroll

from ..runtime.tiling import is_inside, locate
from .access import clear_padding, store
from .formats import BLOCK


@functools.cache
def along_rows(lanes: int) -> Any:
    @cuda.jit
    def quantize(x: Any, epilog: Any, seed: Any, q: Any, plan: Any) -> None:
        matrix, row, column = place = locate(x, plan, lanes)
        if is_inside(x, plan, matrix, row, column & -BLOCK):
            index = grid_index(x.shape, *place)
            store(q, index, epilog(load(x, index, lanes), index, edges_of(x)), seed=seed)
        elif matrix < plan[2]:
            clear_padding(q, *place)

    return quantize


class Tile(NamedTuple):
    """A block's share. Its threads read runs of `lanes`, and write runs of `height`."""

    rows: int
    columns: int
    threads: int
    lanes: int
    height: int


@functools.cache
def down_columns(tile: Tile, axis: int, given: Format, has_stages: bool, both: bool) -> Any:
    """`axis` counts from the front. `down` is the result with it last; `across` has x's axes.

    For `both`, a run must be a whole block, since threads past the edge skip their store.
    """
    tile_rows, tile_columns, threads, lanes, height = tile
    runs_a_row, bands = tile_columns // lanes, tile_rows // height
    rows_a_turn, width = threads // runs_a_row, tile_columns * bands // threads
    turns = tile_rows // rows_a_turn
    held = given.dtype if given.bits == 16 and not has_stages else FLOAT32.dtype
    run, kept, column_run = (
        vector(given.dtype, lanes),
        vector(held, lanes),
        vector(np.float32, height),
    )
    # The spare row and columns spread both phases over the banks.
    staged_shape = bands, height + height // 16, tile_columns + 16 // held.itemsize

    @inlined
    def in_x(batch: Any, row: int, column: int) -> Any:
        return batch[:axis] + (np.int64(row),) + batch[axis:] + (np.int64(column),)  # noqa: RUF005

    @cuda.jit
    def quantize_columns(x: Any, epilog: Any, seed: Any, down: Any, across: Any, plan: Any) -> None:
        matrix, tile_row, _ = locate(x, plan, 1)
        top, left = tile_row * tile_rows, cuda.blockIdx.x * tile_columns
        rows, columns = index_into(x, x.shape[axis]), index_into(x, x.shape[-1])
        batch, thread = grid_index(down.shape, matrix, 0, 0)[:-2], np.uint32(cuda.threadIdx.x)
        staged = as_regular(cuda.shared.array(staged_shape, held, alignment=16))

        i, j = np.uint32(thread // runs_a_row), np.uint32(thread % runs_a_row * lanes)
        column = index_into(x, left + j)
        read = cuda.local.array(turns, run)
        for turn in unroll(turns):
            row = index_into(x, top + i + turn * rows_a_turn)
            read[turn] = 0
            if (row < rows) & (column < columns):
                read[turn] = load(x, in_x(batch, row, column), lanes)
        for turn in unroll(turns):
            k = np.uint32(i + turn * rows_a_turn)
            row, v = index_into(x, top + k), kept(read[turn])
            if (row < rows) & (column < columns):
                index = in_x(batch, row, column)
                if has_stages:
                    v = kept(epilog(read[turn], index, edges_of(x)))
                if both:
                    store(across, index, v, seed=seed)
            else:
                clear_padding(across, matrix, row, column)
            access.store(staged, (k // height, k % height, j), v)
        cuda.syncthreads()

        band, j = np.uint32(thread % bands), np.uint32(thread // bands * width)
        row, column = index_into(x, top + band * height), index_into(x, left + j)
        if row >= rows or column + width > columns:
            for lane in unroll(width):
                clear_padding(down, matrix, column + lane, row)
            if row & -BLOCK >= rows or column >= columns:
                return
        patch = cuda.local.array(height, vector(held, width))
        for k in unroll(height):
            patch[k] = load(staged, (band, k, j), width)
        for lane in unroll(width):
            values = column_run(0)
            for k in unroll(height):
                values = values.replace(k, patch[k][lane])
            place = batch + (np.int64(column + lane), np.int64(row))  # noqa: RUF005
            store(down, place, values, seed=seed)

    return quantize_columns
