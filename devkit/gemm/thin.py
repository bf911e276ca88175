"""The kernel for a wide type's matrix by a few vectors, which is bound by reading that matrix.

It writes the sums of some parts of K, which `passes.add_parts` then takes through the epilog. It
sees the product as matrix @ vectors, so the host swaps the operands if the matrix is b.
"""

import functools

from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, Index, Vector
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.position import broadcast_index, grid_index, moved_by
from typing_ext.threads.combining import shared_slots
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.classes import vector
from typing_ext.vectors.complex_math import multiply_add

from ..tile.early_start import follow_earlier_kernel

WARPS, THREADS = 8, 256
_TURNS = 4  # A thread has so many loads in flight.


def lanes_of(format: Format) -> int:
    return max(2, 16 // format.dtype.itemsize)


def lines_a_block(format: Format, is_k_major: bool) -> int:
    return WARPS if is_k_major else 32 * lanes_of(format)


def depth_a_step(format: Format, is_k_major: bool) -> int:
    return _TURNS * (32 * lanes_of(format) if is_k_major else WARPS)


@functools.cache
def kernel(format: Format, is_k_major: bool, count: int) -> CUDADispatcher:
    """Return the kernel for up to `count` vectors. `parts` has a matrix of vectors by lines each.

    If the matrix is contiguous along K, a warp takes one line. Otherwise a thread takes a run of
    lines, and the block's warps take turns along K.
    """
    lanes = lanes_of(format)
    lines = lines_a_block(format, is_k_major)
    depth = depth_a_step(format, is_k_major)
    values = vector(format.dtype, lanes)

    @inlined
    def from_matrix(matrix: DeviceArray, index: Index, line: int, k: int) -> Vector:
        if is_k_major:
            return values(load(matrix, broadcast_index(matrix.shape, index, line, k), lanes))
        return values(load(matrix, broadcast_index(matrix.shape, index, k, line), lanes))

    @inlined
    def from_vectors(vectors: DeviceArray, index: Index, number: int, k: int) -> Vector:
        place = broadcast_index(vectors.shape, index, number, k)
        return (
            values(load(vectors, place, lanes))
            if is_k_major
            else values(load(vectors, place, 1)[0])
        )

    @cuda.jit(launch_bounds=THREADS)
    def matmul_thin(
        matrix: DeviceArray, vectors: DeviceArray, parts: DeviceArray, steps: int
    ) -> None:
        follow_earlier_kernel()
        lane, warp = cuda.laneid, cuda.threadIdx.x >> 5
        number, tile = divmod(cuda.blockIdx.x, (parts.shape[-1] + lines - 1) // lines)
        index = grid_index(
            parts.shape, number, 0, tile * lines + (warp if is_k_major else lane * lanes)
        )
        first, end = steps * index[0] // len(parts), steps * (index[0] + 1) // len(parts)
        sums, held = cuda.local.array(count, values), cuda.local.array(_TURNS, values)
        for n in unroll(count):
            sums[n] = values(0)
        for step in range(first, end):
            k = step * depth + (lane * lanes if is_k_major else warp)
            for turn in unroll(_TURNS):
                held[turn] = from_matrix(matrix, index, index[-1], k + turn * depth // _TURNS)
            for turn in unroll(_TURNS):
                for n in unroll(count):
                    factor = from_vectors(vectors, index, n, k + turn * depth // _TURNS)
                    sums[n] = multiply_add(held[turn], factor, sums[n])
        slots = shared_slots(sums[0], THREADS)
        for n in unroll(count):
            total = sums[n]
            if is_k_major:
                for level in unroll(5):
                    total += shuffle_xor(total, 1 << level)
                if lane == 0:
                    store(parts, moved_by(index, n, 0), total.sum())
            else:
                cuda.syncthreads()
                slots[cuda.threadIdx.x] = total
                cuda.syncthreads()
                if warp == 0:
                    for other in range(1, WARPS):
                        total += slots[32 * other + lane]
                    store(parts, moved_by(index, n, 0), total)

    matmul_thin.starts_early = True
    return matmul_thin
