"""The device code that quantises an array: along rows, and down columns."""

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
from typing_ext.memory.position import as_tuple, grid_index
from typing_ext.memory.regular import as_regular, edges_of, index_into
from typing_ext.vectors.classes import vector

from ..epilogs.kernels import Sink
from ..runtime.operations.tiling import locate
from .access import clear_padding, store
from .formats import BLOCK

# A block transposes a panel through shared memory. Its threads read runs of PANEL_LANES, and write
# runs of _HEIGHT, so that both fill whole cache lines.
PANEL_ROWS, PANEL_LANES, _HEIGHT, _WIDTH = 128, 8, 16, 2
_BANDS = PANEL_ROWS // _HEIGHT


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


# Along rows, quantising is an epilog's pass. Its `out` is the MX array and the seed.
INTO_BLOCKS = Sink(
    inlined(lambda out, index, v: store(out[0], index, v, seed=out[1])),
    inlined(lambda out, matrix, row, column: clear_padding(out[0], matrix, row, column)),
    together=BLOCK,
)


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
        across: DeviceMXArray | tuple[()],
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
