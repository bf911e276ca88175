"""These run on a GPU too, where there is one: it is the judge of what the emulator should do."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

ALL = 0xFFFFFFFF


def test_indices_in_three_dimensions():
    @cuda.jit
    def kernel(out):
        x, y, z = cuda.grid(3)
        out[z, y, x] = cuda.laneid + 100 * cuda.blockIdx.y + 1000 * cuda.gridsize(3)[2]

    out = np.zeros((6, 6, 10), np.int32)
    dk.launch(kernel, (2, 2, 2), (5, 3, 3), out)
    z, y, x = np.indices(out.shape)
    assert_array_equal(out, (x % 5 + y % 3 * 5 + z % 3 * 15) % 32 + y // 3 * 100 + 6000)


def test_a_tree_reduction_in_the_largest_block(rng):
    @cuda.jit
    def kernel(x, out):
        partial, t = cuda.shared.array(1024, np.int64), cuda.threadIdx.x
        partial[t] = x[cuda.blockIdx.x, t]
        step = 512
        while step:
            cuda.syncthreads()
            if t < step:
                partial[t] += partial[t + step]
            step //= 2
        if t == 0:
            out[cuda.blockIdx.x] = partial[0]

    x, out = rng.integers(0, 99, (3, 1024)), np.zeros(3, np.int64)
    dk.launch(kernel, 3, 1024, x, out)
    assert_array_equal(out, x.sum(1))


def test_barriers_that_vote_and_threads_that_return_early():
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        out[t, 0] = cuda.syncthreads_count(np.int32(t % 3 == 0))
        out[t, 1], out[t, 2] = cuda.syncthreads_and(t), cuda.syncthreads_or(t // 69)
        if t >= 40:
            return
        out[t, 3] = t
        cuda.syncthreads()
        out[t, 4] = out[39 - t, 3]

    out = np.zeros((70, 5), np.int32)
    dk.launch(kernel, 1, 70, out)
    assert (out[:, :3] == [24, 0, 1]).all() and out[:40, 4].tolist() == list(range(39, -1, -1))


def test_shuffles():
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        out[0, t], out[1, t] = cuda.shfl_sync(ALL, t, 5), cuda.shfl_up_sync(ALL, t, 3)
        out[2, t], out[3, t] = cuda.shfl_down_sync(ALL, t + 0.5, 3), cuda.shfl_xor_sync(ALL, t, 9)
        if t & 16:
            out[4, t] = cuda.shfl_sync(0xFFFF0000, t, 31)
        else:
            out[4, t] = cuda.shfl_sync(0x0000FFFF, t, 0)

    out, t = np.zeros((5, 64)), np.arange(64)
    dk.launch(kernel, 1, 64, out)
    lane, first = t % 32, t & 32
    up, down = np.where(lane < 3, t, t - 3), np.where(lane > 28, t, t + 3)
    assert_array_equal(out, [first + 5, up, down + 0.5, t ^ 9, first + (lane > 15) * 31])


def test_votes_and_matches():
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        out[t, 0], out[t, 1] = cuda.activemask(), cuda.lanemask_lt()
        mask = 0xFFFFF
        out[t, 2], out[t, 3] = cuda.ballot_sync(mask, t < 3), cuda.match_any_sync(mask, t // 8)
        out[t, 4], out[t, 5] = cuda.all_sync(mask, t < 19), cuda.any_sync(mask, t == 19)
        out[t, 6], out[t, 7] = cuda.eq_sync(mask, t > 50), cuda.match_all_sync(mask, 1.5)[1]
        out[t, 8] = cuda.match_all_sync(0xFFFFFFFF, 2)[0]  # It leaves out lanes that do not exist.
        cuda.syncwarp(mask)

    out = np.zeros((20, 9), np.int64)
    dk.launch(kernel, 1, 20, out)
    assert out[9].tolist() == [0xFFFFF, 0x1FF, 7, 0xFF00, 0, 1, 1, 1, 0xFFFFF]


def test_atomics():
    @cuda.jit
    def kernel(singles, doubles, counts):
        t = cuda.grid(1)
        cuda.atomic.add(singles, 0, 0.5)
        cuda.atomic.max(singles, 1, t)
        cuda.atomic.sub(doubles, 0, t)
        cuda.atomic.nanmin(doubles, 1, -t)
        cuda.atomic.inc(counts, 0, 9)
        cuda.atomic.dec(counts, 1, 9)
        cuda.atomic.or_(counts, 2, 1 << t % 8)

    singles, doubles, counts = np.zeros(2, "f"), np.array([0, np.nan]), np.zeros(3, np.uint32)
    dk.launch(kernel, 2, 32, singles, doubles, counts)
    assert [*singles, *doubles, *counts] == [32, 63, -2016, -63, 4, 6, 255]


def test_a_thread_may_spin_on_a_later_one():
    @cuda.jit
    def kernel(turn, order):
        t = cuda.threadIdx.x
        while cuda.atomic.add(turn, 0, 0) != 7 - t:
            pass
        order[7 - t] = t
        cuda.threadfence()
        cuda.atomic.add(turn, 0, 1)

    order = np.zeros(8, np.int32)
    dk.launch(kernel, 1, 8, np.zeros(1, np.int32), order)
    assert order.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


TABLE = np.array([3, 1, 4, 1, 5])


@cuda.jit("int64(int64)", device=True)
def factorial(n):
    return n * factorial(n - 1) if n else 1


def test_local_and_constant_arrays_recursion_and_reshape():
    @cuda.jit
    def kernel(out):
        t, own = cuda.threadIdx.x, cuda.local.array(5, np.int64)
        for i in range(5):
            own[i] = cuda.const.array_like(TABLE)[i] * t
        cuda.syncthreads()
        out.reshape((5, 2))[t, 0] = own[t]
        out.reshape((5, 2))[t, 1] = factorial(t)

    out = np.zeros(10, np.int64)
    dk.launch(kernel, 1, 5, out)
    assert out.tolist() == [0, 1, 1, 1, 8, 2, 3, 6, 20, 24]


@pytest.mark.emulator
def test_printing(capsys):
    @cuda.jit
    def kernel():
        print("100%d addrspace(3)", cuda.threadIdx.x, 0.5, np.uint64(7), True)

    dk.launch(kernel, 1, 2)
    assert capsys.readouterr().out == "".join(
        f"100%d addrspace(3) {t} 0.500000 7 True\n" for t in (0, 1)
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float32, np.int64, np.float64])
def test_accesses_with_cache_hints(dtype):
    @cuda.jit
    def kernel(x):
        cuda.stcg(x, 1, cuda.ldca(x, 0))

    x = np.array([7, 0, 0], dtype)
    dk.launch(kernel, 1, 1, x)
    assert x.tolist() == [7, 7, 0]


def test_an_early_return_inside_a_device_function():
    @cuda.jit(device=True)
    def body(x):
        if cuda.threadIdx.x >= x.size:
            return
        cuda.syncthreads()
        x[cuda.threadIdx.x] = 1

    x = np.zeros(5)
    dk.launch(cuda.jit(lambda x: body(x)), 1, 64, x)
    assert x.all()
