"""A tensor-core matmul of your own, for any shape, from `dk.tile`."""

import numpy as np
from numba import cuda

import devkit as dk
from devkit import tile

from .course import fetched, normal, placed, report, size

SIDE, DEPTH, TILE_BYTES = 128, 64, 128 * 64 * 2


@cuda.jit(launch_bounds=128)
def product(a, b, out, epilog):
    """A block makes 128 x 128 of the result, and each of its four warps 64 x 64."""
    a_tiles = tile.shared(np.float16, SIDE, DEPTH)  # a_tiles[1] is the next one in memory
    b_tiles = tile.shared(np.float16, DEPTH, SIDE, 2 * TILE_BYTES)
    top, left = cuda.blockIdx.y * SIDE, cuda.blockIdx.x * SIDE
    row, column = cuda.threadIdx.x & 64, cuda.threadIdx.x * 2 & 64
    sums, steps = tile.accumulator(64, 64), (a.shape[1] + DEPTH - 1) // DEPTH
    for step in range(steps + 1):  # It copies one pair of tiles while it multiplies the last.
        if step < steps:
            tile.copy_async(a_tiles[step % 2], a, (top, step * DEPTH))
            tile.copy_async(b_tiles[step % 2], b, (step * DEPTH, left))
            tile.commit_copies()
        if step > 0:
            tile.multiply(sums, a_tiles[1 - step % 2], b_tiles[1 - step % 2], row, column)
        tile.wait_copies()
        cuda.syncthreads()
    tile.store(out, (top + row, left + column), sums, epilog)


@cuda.jit
def plain_product(a, b, out):
    column, row = cuda.grid(2)
    if row < out.shape[0] and column < out.shape[1]:
        total = np.float32(0)
        for k in range(a.shape[1]):
            total += np.float32(a[row, k]) * np.float32(b[k, column])
        out[row, column] = max(total, 0)


m, n, k = size((2048, 2048, 2048), (70, 130, 100))
a, b = normal((m, k), np.float16), normal((k, n), np.float16)
arrays, grid = placed(a, b, np.empty((m, n), np.float32)), (-(-n // SIDE), -(-m // SIDE))
calls = {
    "devkit": lambda: dk.launch(product, grid, 128, *arrays, dk.relu, shared=4 * TILE_BYTES),
    "dk.matmul": lambda: dk.matmul(*arrays[:2], dk.relu, out=arrays[2]),
    "plain Numba": lambda: dk.launch(plain_product, (-(-n // 32), -(-m // 8)), (32, 8), *arrays),
}
calls["devkit"]()
expected = np.maximum(a.astype(np.float32) @ b.astype(np.float32), 0)
np.testing.assert_allclose(fetched(arrays[2]), expected, atol=2e-3)
report(calls)
