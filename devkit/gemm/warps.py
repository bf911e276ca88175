"""The mma.sync kernel, for any card and any operands: it converts them as it loads them."""

import functools

from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import moved_by

from .. import tile
from .configs import WarpsConfig
from .hints import Matrix, Stages, Tile
from .variant import Variant, corner_finder, orienter, step_finder, stored_shape, tile_of_block
from .writers import SCRATCH_BYTES, InRuns

ROWS, COLUMNS, DEPTH = WarpsConfig.rows, WarpsConfig.columns, WarpsConfig.depth
_TILE_BYTES = ROWS * DEPTH * 2


@functools.cache
def kernel(variant: Variant) -> CUDADispatcher:
    """Return the kernel, which copies one step's tiles while it multiplies those of the last."""
    dtype, columns = variant.formats[0].dtype, variant.result_columns(COLUMNS)
    (a_rows, a_columns), (b_rows, b_columns) = (
        stored_shape(k, ROWS, DEPTH) for k in variant.is_k_major
    )
    a_corner, b_corner = map(corner_finder, variant.is_k_major)
    as_a, as_b = orienter(not variant.is_k_major[0]), orienter(variant.is_k_major[1])
    b_axis, beside = int(not variant.is_k_major[1]), COLUMNS // 2 * (not variant.is_gated)
    find_steps, write = step_finder(variant.is_split), InRuns(variant, COLUMNS).writer(0, 2)

    @inlined
    def tiles(step: int) -> tuple[Tile, Tile]:
        a_tile = tile.shared(dtype, a_rows, a_columns)[step & 1]
        return a_tile, tile.shared(dtype, b_rows, b_columns, 2 * _TILE_BYTES)[step & 1]

    @cuda.jit(launch_bounds=WarpsConfig.threads)
    def matmul_warps(
        a: Matrix, b: Matrix, second: Matrix, stages: Stages, out: Matrix, steps: int
    ) -> None:
        index, warp = tile_of_block(out.shape, ROWS, columns), cuda.threadIdx.x >> 5
        (first, count), sums = find_steps(out.shape, index, steps), tile.accumulator(32, COLUMNS)
        for step in range(first - 1, first + count):
            if step + 1 < first + count:
                (a_tile, b_tile), k = tiles(step + 1), (step + 1) * DEPTH
                tile.copy_async(a_tile, a, a_corner(a.shape, index, index[-2], k))
                for half in range(2):
                    corner = b_corner(b.shape, index, index[-1] + half * beside, k)
                    tile.copy_async(b_tile.part(half, 2, b_axis), second if half else b, corner)
                tile.commit_copies()
            if step >= first and index[-2] + 32 * warp < out.shape[-2]:
                a_tile, b_tile = tiles(step)
                tile.multiply(sums, as_a(a_tile), as_b(b_tile), 32 * warp)
            tile.wait_copies()
            cuda.syncthreads()
        for i in unroll(2):
            write(
                warp * SCRATCH_BYTES, sums, i, out, moved_by(index, 32 * warp + 16 * i, 0), stages
            )

    return matmul_warps
