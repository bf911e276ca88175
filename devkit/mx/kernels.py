"""The device code that quantises an array: along rows, down columns, and in squares."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import FLOAT32, Format
from typing_ext.core.hints import DeviceArray, DeviceEpilog, DeviceMXArray, Index
from typing_ext.language.unroll import unroll
from typing_ext.memory import access
from typing_ext.memory.access import load
from typing_ext.memory.edges import trimmed
from typing_ext.memory.position import as_tuple, grid_index
from typing_ext.memory.regular import as_regular, edges_of, index_into
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import bitcast

from ..epilogs.kernels import Sink
from ..reduce.block import block_reduce
from ..runtime.operations.tiling import is_inside, locate
from .access import clear_padding, store
from .blocks import amax_finder
from .float_scales import fp8_steps
from .formats import BLOCK, Scheme

# A block transposes a panel through shared memory. Its threads read runs of PANEL_LANES, and write
# runs of _HEIGHT, so that both fill whole cache lines.
PANEL_ROWS, PANEL_LANES, _HEIGHT, _WIDTH = 128, 8, 16, 2
_BANDS = PANEL_ROWS // _HEIGHT
SQUARE_THREADS, SQUARE_LANES = 256, 16


class Panel(NamedTuple):
    """The format in which a panel lies in shared memory, and as many columns as fit there."""

    held: Format
    columns: int

    @classmethod
    def of(cls, given: Format, has_stages: bool) -> "Panel":
        return cls(given, 128) if given.bits == 16 and not has_stages else cls(FLOAT32, 64)

    @property
    def threads(self) -> int:
        return self.columns * _BANDS // _WIDTH


_WRITE = inlined(lambda out, index, v: store(out[0], index, v, seed=out[1]))
_SKIP = inlined(lambda out, matrix, row, column: clear_padding(out[0], matrix, row, column))


def into_blocks(scheme: Scheme) -> Sink:
    """Along rows, quantising is an epilog's pass. Its `out` is the MX array and the seed."""
    return Sink(_WRITE, _SKIP, together=scheme.length)


@functools.cache
def in_squares(scheme: Scheme, given: Format, has_stages: bool) -> CUDADispatcher:
    """Make the kernel in which a block of threads holds a square block of elements."""
    side, runs = scheme.length, scheme.length // SQUARE_LANES
    down = SQUARE_THREADS // runs
    turns, (scale_for, encode) = side // down, fp8_steps(scheme.element)
    run, kept = (vector(f.dtype, SQUARE_LANES) for f in (given, FLOAT32 if has_stages else given))
    amax_of = amax_finder(1, 1)

    @cuda.jit(launch_bounds=SQUARE_THREADS)
    def quantize_squares(
        x: DeviceArray, epilog: DeviceEpilog, q: DeviceMXArray, extents: Index
    ) -> None:
        matrix, band, _ = locate(x, extents, 1)
        top = index_into(x, band * side + cuda.threadIdx.x // runs)
        column = index_into(x, cuda.blockIdx.x * side + cuda.threadIdx.x % runs * SQUARE_LANES)
        read, held = cuda.local.array(turns, run), cuda.local.array(turns, kept)
        for turn in unroll(turns):
            read[turn], row = 0, top + turn * down
            if is_inside(x, extents, matrix, row, column):
                read[turn] = load(x, grid_index(x.shape, matrix, row, column), SQUARE_LANES)
        bits = np.int32(0)  # Magnitudes order as their bits do, with NaN on top.
        for turn in unroll(turns):
            held[turn], row = kept(0) if has_stages else kept(read[turn]), top + turn * down
            if has_stages and is_inside(x, extents, matrix, row, column):
                v = epilog(read[turn], grid_index(x.shape, matrix, row, column), edges_of(x))
                held[turn] = trimmed(kept(v), x, column, x.shape[-1])
            bits = max(bits, bitcast(amax_of(held[turn]), np.int32))
        amax = bitcast(block_reduce(bits, max), np.float32)
        scale = scale_for(amax)
        if cuda.threadIdx.x == 0:
            access.store(q.scales, grid_index(x.shape, matrix, band, cuda.blockIdx.x), scale)
        for turn in unroll(turns):
            if is_inside(x, extents, matrix, top + turn * down, column):
                index = grid_index(x.shape, matrix, top + turn * down, column)
                access.store(q.data, index, encode(held[turn], scale, amax))

    return quantize_squares


@functools.cache
def down_columns(
    lanes: int, axis: int, given: Format, panel: Panel, has_stages: bool, both: bool
) -> CUDADispatcher:
    """Make the kernel that quantises along `axis`, which counts from the front.

    `down` is the result with that axis last. With `both`, `across` gets the result along x's last
    axis, and a run must be a whole block, since threads past the edge skip their store.
    """
    width, held = panel.columns, panel.held.dtype
    runs_a_row = width // lanes
    rows_a_turn = panel.threads // runs_a_row
    turns = PANEL_ROWS // rows_a_turn
    run = vector(given.dtype, lanes)
    kept = vector(held, lanes)
    column_run = vector(np.float32, _HEIGHT)
    # The spare row and columns spread both phases over the banks.
    staged_shape = _BANDS, _HEIGHT + 1, width + 16 // held.itemsize

    @inlined
    def in_x(batch: Index, row: int, column: int) -> Index:
        return batch[:axis] + as_tuple(row) + batch[axis:] + as_tuple(column)

    @cuda.jit(launch_bounds=panel.threads)
    def quantize_columns(
        x: DeviceArray,
        epilog: DeviceEpilog,
        seed: int,
        down: DeviceMXArray,
        across: DeviceMXArray,  # It is an empty tuple unless both axes are wanted.
        extents: Index,
    ) -> None:
        matrix, panel_row, _ = locate(x, extents, 1)
        top, left = panel_row * PANEL_ROWS, cuda.blockIdx.x * width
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
            row = index_into(x, top + k)
            v = kept(0) if has_stages else kept(read[turn])
            if (row < rows) & (column < columns):
                index = in_x(batch, row, column)
                if has_stages:
                    v = kept(epilog(read[turn], index, edges_of(x)))
                if both:
                    store(across, index, v, seed=seed)
            else:
                clear_padding(across, matrix, row, column)
            access.store(staged, (k // _HEIGHT, k % _HEIGHT, j), v)
        cuda.syncthreads()

        band, j = np.uint32(thread % _BANDS), np.uint32(thread // _BANDS * _WIDTH)
        row, column = index_into(x, top + band * _HEIGHT), index_into(x, left + j)
        if row >= rows or column + _WIDTH > columns:
            for lane in unroll(_WIDTH):
                clear_padding(down, matrix, column + lane, row)
            if row & -BLOCK >= rows or column >= columns:
                return
        patch = cuda.local.array(_HEIGHT, vector(held, _WIDTH))
        for k in unroll(_HEIGHT):
            patch[k] = load(staged, (band, k, j), _WIDTH)
        for lane in unroll(_WIDTH):
            values = column_run(0)
            for k in unroll(_HEIGHT):
                values = values.replace(k, patch[k][lane])
            place = batch + (np.int64(column + lane), np.int64(row))  # noqa: RUF005
            store(down, place, values, seed=seed)

    return quantize_columns
