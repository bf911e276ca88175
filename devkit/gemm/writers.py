"""Two store strategies, which write an accumulator in chunks of columns through 4 KiB of scratch.

A writer for some chunks is `write(offset, sums, i, out, index, stages)`: `offset` is the
scratch's, `i` picks 16 rows of the sums, and `index` is the place of their first element.
"""

import functools
from dataclasses import dataclass

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import Format
from typing_ext.core.hints import Index
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import store
from typing_ext.memory.position import contains, moved_by, position
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from .. import tile
from ..epilogs.reductions import flush_warp
from .finish import finished, with_totals, write_run
from .hints import Accumulator, DeviceTensorMap, Matrix, Stages, Tile
from .variant import Variant

SCRATCH_BYTES = 4096  # for sums of 32 bits


def scratch_bytes(sums: Format) -> int:
    return SCRATCH_BYTES * sums.bits // 32


@functools.cache
def scratch_of(sums: Format) -> DeviceFunction:
    dtype = sums.dtype
    return inlined(lambda offset: tile.shared(dtype, 16, 64, offset))


@inlined
def scratch_row(row: int) -> int:
    """Return where a row lies in the scratch. This order keeps all accesses free of conflicts."""
    return row & 8 | (row & 3) << 1 | row >> 2 & 1


@inlined
def _put(scratch: Tile, sums: Accumulator, i: int, left: int, right: int) -> None:
    """Store four fragments from `left` on in the scratch, beside four from `right` on."""
    row, column = tile.fragment_place()
    place = scratch_row(row)
    for j in unroll(8):
        both = sums[i, left + j if j < 4 else right + j - 4]
        scratch.store(place, 8 * j + column, both[:2])
        scratch.store(place + 8, 8 * j + column, both[2:])


@functools.cache
def scratch_writer(lanes: int, is_gated: bool, sums: Format) -> DeviceFunction:
    """Return `write(offset, out, index, stages)`, which writes the scratch's 16 x 64 sums."""
    scratch_at, threads = scratch_of(sums), 32 // lanes  # So many share half a row.
    half, height = 16 * threads, min(16, 32 // threads)
    runs = half if is_gated else 2 * half

    @inlined
    def write_scratch(offset: int, out: Matrix, index: Index, chains: Stages) -> None:
        scratch, stages, run = scratch_at(offset), with_totals(chains, lanes), cuda.laneid
        while run - cuda.laneid < runs:
            place, column = run // threads & 15, run % threads * lanes + run // half * 32
            at = moved_by(index, place & 8 | (place & 1) << 2 | place >> 1 & 3, column)
            if runs >= 32 or run < runs:
                v, w = scratch.load(place, column, lanes), scratch.load(place, column | 32, lanes)
                write_run(out, at, stages, v, w)
            run += 32
            flush_warp(stages[-1], at, threads, height, (run - cuda.laneid) % half == 0)

    return write_scratch


@dataclass(frozen=True)
class InRuns:
    """This strategy transposes the sums, so that the epilog sees long runs. It takes any result."""

    variant: Variant
    columns: int

    @property
    def chunks(self) -> int:
        return self.columns // 64

    def writer(self, first: int, last: int) -> DeviceFunction:
        variant, width = self.variant, self.variant.result_columns(64)
        step, distance = width // 8, self.columns // 16 if variant.is_gated else 4
        write_scratch = scratch_writer(variant.lanes, variant.is_gated, variant.sums)
        scratch_at = scratch_of(variant.sums)

        @inlined
        def write(
            offset: int, sums: Accumulator, i: int, out: Matrix, index: Index, stages: Stages
        ) -> None:
            for chunk in range(first, last):  # One copy of the epilog serves them all.
                cuda.syncwarp()
                for constant in unroll(first, last):
                    if constant == chunk:
                        _put(
                            scratch_at(offset), sums, i, constant * step, constant * step + distance
                        )
                cuda.syncwarp()
                write_scratch(offset, out, moved_by(index, 0, chunk * width), stages)

        return write


@dataclass(frozen=True)
class InPairs:
    """This strategy runs the epilog on the fragments, and stores a 16-bit result with TMA.

    That halves the traffic in shared memory. Unless `is_whole`, rows and chunks outside the result
    must skip the epilog.
    """

    variant: Variant
    columns: int
    format: Format
    is_whole: bool

    @property
    def chunks(self) -> int:
        return self.variant.result_columns(self.columns) // 64

    def writer(self, first: int, last: int) -> DeviceFunction:
        write_chunk = _pair_writer(self)

        @inlined
        def write(
            offset: int,
            sums: Accumulator,
            i: int,
            out: DeviceTensorMap,
            index: Index,
            stages: Stages,
        ) -> None:
            for chunk in unroll(first, last):
                write_chunk(offset, sums, i, chunk, out, moved_by(index, 0, 64 * chunk), stages)

        return write


@functools.cache
def _pair_writer(way: InPairs) -> DeviceFunction:
    dtype, is_whole, is_grouped = way.format.dtype, way.is_whole, way.variant.is_grouped
    distance, pair = way.columns // 16 * way.variant.is_gated, vector(dtype, 2)
    pending = 1 - way.chunks % 2  # Two buffers take turns, unless a tile has one chunk.

    @inlined
    def write_chunk(
        offset: int,
        sums: Accumulator,
        i: int,
        chunk: int,
        out: DeviceTensorMap,
        index: Index,
        stages: Stages,
    ) -> None:
        (row, column), shape = tile.fragment_place(), out.array.shape
        pairs = cuda.local.array(16, pair)
        for half in unroll(2):
            start = moved_by(index, row + 8 * half, column)
            is_inside = is_whole or contains(shape, start)
            for j in unroll(8):
                pairs[2 * j + half] = pair(0)
            if is_inside:
                for j in unroll(8):
                    v, w = sums[i, 8 * chunk + j], sums[i, 8 * chunk + j + distance]
                    at = position(moved_by(start, 0, 8 * j), 2, shape[-1])
                    result = finished(
                        stages, v[2:] if half else v[:2], w[2:] if half else w[:2], at
                    )
                    pairs[2 * j + half] = result.astype(dtype)
        buffer = tile.shared(dtype, 16, 64, offset)[chunk & 1]
        if cuda.laneid == 0:
            tile.tma_wait(pending)
        cuda.syncwarp()
        for j in unroll(0, 16, 4):
            left, right = concat(pairs[j], pairs[j + 1]), concat(pairs[j + 2], pairs[j + 3])
            tile.store_fragments(buffer, 0, 4 * j, left, right)
        tile.tma_fence()
        cuda.syncwarp()
        if is_grouped and index[-2] + 16 > shape[-2]:  # TMA would write the next group's rows.
            for run in range(cuda.laneid, 16 * 8, 32):
                row, column = run >> 3, (run & 7) * 8
                store(out.array, moved_by(index, row, column), buffer.load(row, column, 8))
            tile.tma_wait()  # No store stands for this buffer's turn.
        elif cuda.laneid == 0:
            tile.tma_store(out, index, buffer)

    return write_chunk
