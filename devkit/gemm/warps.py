"""The mma.sync kernel, for any card. It copies some steps of K ahead while it multiplies one.

Each warp sums some rows of 64 columns. With a gate, those are 32 columns of each side. How B gets
from memory to the tensor cores is a parameter, which `feeds` supplies.
"""

import functools

from numba import cuda

from typing_ext.compat import CUDADispatcher
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import moved_by

from .. import tile
from ..tile.early_start import follow_earlier_kernel
from .configs import WarpsConfig
from .decoders import Decoder
from .feeds import HELD, feed_for
from .groups import narrowers
from .hints import Ends, Matrix, Stages
from .pieces import Schedule, finder
from .variant import Variant
from .writers import InRuns, scratch_bytes


@functools.cache
def kernel(variant: Variant, config: WarpsConfig, decoder: Decoder | None) -> CUDADispatcher:
    """Return the kernel. With a decoder, `b` and `second` are each the codes and the MX array."""
    fill, multiply, flush, (of_a, of_b), dtype, steps = feed_for(variant, config, decoder)
    start, find = finder(variant, config.rows, config.columns)
    b_index, own_out, own_stages = narrowers(variant.is_grouped)
    height, copies_last, across = config.warp_rows, config.copies_last, config.columns // 64
    width, scratch = variant.result_columns(64), scratch_bytes(variant.sums)
    write, ahead = InRuns(variant, 64).writer(0, 1), config.stages - 1

    @cuda.jit(launch_bounds=(config.threads, config.resident))
    def matmul_warps(
        a: Matrix,
        b: Matrix,
        second: Matrix,
        chains: Stages,
        out: Matrix,
        ends: Ends,
        plan: Schedule,
    ) -> None:
        follow_earlier_kernel()
        piece, warp = find(out.shape, ends, plan, start())[0], cuda.threadIdx.x >> 5 & 7
        if piece.corner[-2] >= piece.end:  # The groups need fewer blocks than they might have.
            return
        row, column = warp // across * height, warp % across * width
        sums = tile.accumulator(height, 64, dtype)
        held = cuda.local.array(height // 16, of_a), cuda.local.array(HELD, of_b)
        for i in unroll(height // 16):
            held[0][i] = of_a(0)
        for j in unroll(HELD):
            held[1][j] = of_b(0)
        first = piece.first * steps
        count = piece.steps * steps
        corner, batch, used, filled = piece.corner, b_index(piece), 0, ahead
        for step in range(ahead):
            if step < count:
                fill(step, first + step, a, b, second, corner, batch)
            tile.commit_copies()
        for step in range(first, first + count):
            tile.wait_copies(ahead - 1)
            cuda.syncthreads()
            if copies_last:  # With no branch between them, ptxas interleaves the two.
                multiply(used, step, sums, held, row, column)
                fill(filled, step + ahead, a, b, second, corner, batch)
            else:
                if step + ahead < first + count:
                    fill(filled, step + ahead, a, b, second, corner, batch)
                multiply(used, step, sums, held, row, column)
            tile.commit_copies()
            filled, used = used, 0 if used == ahead else used + 1
        flush(sums, held)
        tile.wait_copies()
        cuda.syncthreads()
        own, offset = tile.accumulator(16, 64, dtype), warp * scratch
        for i in range(height // 16):  # One copy of the epilog serves them all.
            for constant in unroll(height // 16):
                if constant == i:
                    for j in unroll(8):
                        own[0, j] = sums[constant, j]
            index = moved_by(corner, row + 16 * i, column)
            if index[-2] < piece.end:
                write(offset, own, 0, own_out(piece, out), index, own_stages(piece, chains))

    matmul_warps.starts_early = True
    return matmul_warps
