"""Cooperative kernels, whose blocks run together, and kernels that allocate."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda.memory_management import rtsys
from numpy.testing import assert_array_equal

import devkit as dk

pytestmark = pytest.mark.emulator


@cuda.jit
def rotate(x, turns):
    """Each turn moves the values one block along, through shared memory and a register."""
    own, t = cuda.shared.array(40, np.int64), cuda.threadIdx.x
    grid, i = cuda.cg.this_grid(), cuda.blockIdx.y * cuda.gridsize(1) + cuda.grid(1)
    for _ in range(turns):
        own[t] = x[i - 40]
        grid.sync()
        x[i] = own[39 - t]
        grid.sync()


def test_each_block_keeps_its_own_shared_memory_across_a_grid_barrier():
    x = np.arange(6 * 40)
    dk.launch(rotate, (3, 2), 40, x, 4)
    assert_array_equal(x, np.roll(np.arange(6 * 40), 4 * 40))


def test_a_block_may_spin_on_a_later_one():
    @cuda.jit
    def kernel(flags):
        cuda.cg.this_grid().sync()
        while cuda.atomic.add(flags, cuda.blockIdx.x + 1, 0) == 0:
            pass
        flags[cuda.blockIdx.x] = flags[cuda.blockIdx.x + 1] + 1

    flags = np.int32([0, 0, 0, 1])
    dk.launch(kernel, 3, 1, flags)
    assert flags.tolist() == [4, 3, 2, 1]


def test_a_block_that_never_reaches_the_barrier():
    @cuda.jit
    def kernel():
        if cuda.blockIdx.x == 1:
            return
        cuda.cg.this_grid().sync()

    with pytest.raises(dk.EmulatorError, match=r"whole grid, and block \(1, 0, 0\) has ended"):
        dk.launch(kernel, 3, 32)


def test_a_race_is_still_found_after_other_blocks_have_run():
    @cuda.jit
    def kernel(x):
        own = cuda.shared.array(1, np.int64)
        cuda.cg.this_grid().sync()
        own[0] = cuda.threadIdx.x * cuda.blockIdx.x

    with pytest.raises(dk.EmulatorError, match=r"race on shared memory .* block \(1, 0, 0\)"):
        dk.launch(kernel, 2, 2, np.zeros(1))


def test_more_blocks_than_a_gpu_holds_at_once():
    with pytest.raises(ValueError, match="at most 2112 blocks of 128 threads"):
        dk.launch(rotate, 2113, 128, np.arange(40), 0)


def test_a_kernel_allocates_and_frees_more_than_its_heap_holds(devkit_emulator, monkeypatch):
    monkeypatch.setattr(cuda.config, "CUDA_ENABLE_NRT", True)

    @cuda.jit
    def kernel(out, length):
        for turn in range(20):
            own = np.empty(length, np.int64)
            own[-1] = turn + cuda.grid(1)
            cuda.syncthreads()
            out[cuda.grid(1)] += own[-1]

    out = np.zeros(4, np.int64)
    rtsys.memsys_enable_stats()
    before = rtsys.get_allocation_stats()
    kernel[1, 4](out, 1 << 16)
    after = rtsys.get_allocation_stats()
    rtsys.memsys_disable_stats()
    assert out.tolist() == [190, 210, 230, 250]
    assert after.alloc - before.alloc == after.free - before.free == 80
