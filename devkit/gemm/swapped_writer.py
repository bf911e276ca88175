"""Writing the swapped kernel's sums, which are transposed, through shared memory."""

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import FLOAT32
from typing_ext.core.hints import Index
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import moved_by
from typing_ext.memory.shared_memory import shared_address

from .. import tile
from ..memory.sizes import ceil_div
from ..tile.barriers import BARRIER_BYTES
from .configs import SwappedConfig, SwappedMemory
from .hints import Accumulator, Matrix, Stages
from .variant import Variant
from .writers import SCRATCH_BYTES, scratch_of, scratch_row, scratch_writer


def transposing_writer(
    variant: Variant, config: SwappedConfig, memory: SwappedMemory
) -> DeviceFunction:
    """Return the function by which a warpgroup transposes its sums, 64 rows at a time."""
    write_scratch = scratch_writer(variant.lanes, variant.is_gated, FLOAT32)
    scratch_at = scratch_of(FLOAT32)
    height, width, offset = min(config.rows, 64), variant.result_columns(64), memory.scratch
    rows, chunks, meetings = config.rows, ceil_div(config.rows, height), memory.meetings

    @inlined
    def meet(warp: int, phase: int) -> None:
        barrier = shared_address(meetings + (warp >> 2) * BARRIER_BYTES)
        cuda.syncwarp()
        if cuda.laneid == 0:
            tile.barrier_arrive(barrier)
        tile.barrier_wait(barrier, phase)

    @inlined
    def put(first: int, sums: Accumulator, chunk: int, warp: int) -> None:
        line, row = tile.fragment_place()
        for j in unroll(min(height, rows - 64 * chunk) // 8):
            scratch, fragment = scratch_at(first + j // 2 * SCRATCH_BYTES), sums[0, 8 * chunk + j]
            for lane in unroll(4):
                place = scratch_row(j % 2 * 8 + row + lane % 2)
                scratch.store(place, 16 * (warp & 3) + line + lane // 2 * 8, fragment[lane])

    @inlined
    def write(sums: Accumulator, out: Matrix, index: Index, stages: Stages, warp: int) -> None:
        first, own = offset + (warp >> 2) * (height // 16) * SCRATCH_BYTES, warp & 3
        for chunk in range(chunks):  # One copy of the epilog serves them all.
            if index[-2] + 64 * chunk >= out.shape[-2]:
                break
            for constant in unroll(chunks):
                if constant == chunk:
                    put(first, sums, constant, warp)
            meet(warp, 0)
            if 16 * own < min(height, rows - 64 * chunk):
                corner = moved_by(index, 64 * chunk + 16 * own, (warp >> 2) * width)
                write_scratch(first + own * SCRATCH_BYTES, out, corner, stages)
            meet(warp, 1)

    return write
