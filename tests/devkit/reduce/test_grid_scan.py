import itertools
import math
import operator

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.emulator import grid as emulated_grid
from devkit.reduce import ledger
from tests.benchmarks import sort_and_scan
from tests.typing_ext.codegen.test_instructions import ARCHITECTURES

PRIME, START = 32749, 1 << 16 | 5


def workspace_for(blocks, words=1):
    return np.zeros(3 + 2 * blocks * words, np.uint32)


@pytest.fixture
def schedule(monkeypatch, rng):
    """Return a function that makes the emulator interleave blocks at random, as a GPU might.

    It takes the order in which the blocks start, and how many are resident at once.
    """

    def set_up(order, resident):
        def run(grid):
            indices = list(grid._indices())
            waiting, running, ended = [indices[i] for i in order], {}, []
            while waiting or running:
                while waiting and len(running) < resident:
                    index = waiting.pop(0)
                    running[index] = grid._turns(index, set(), ended)
                index = list(running)[rng.integers(len(running))]
                for _ in range(rng.choice([1, 1, 3, 30])):
                    next(running[index], None)
                if index in ended:
                    del running[index]

        monkeypatch.setattr(emulated_grid.Grid, "_run_in_turn", run)
        monkeypatch.setattr(emulated_grid, "_STEPS_A_TURN", 1)

    return set_up


@cuda.jit
def sums(x, workspace, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = dk.grid_scan(x[i], operator.add, workspace)


def run_sums(x, threads, workspace):
    dk.launch(sums, x.size // threads, threads, x, workspace, out := np.zeros_like(x))
    return out


def test_one_workspace_serves_grids_of_any_size_in_turn(rng):
    words = np.zeros(2 + len(workspace_for(9)), np.uint32)
    for start in 0, 1:  # The workspace need not be aligned to a cell.
        words[:] = 0
        for blocks, threads in (9, 4), (1, 100), (3, 33), (2, 1), (9, 2):
            x = rng.integers(-9, 10, blocks * threads).astype(np.float32)
            assert_array_equal(run_sums(x, threads, words[start : start - 2]), x.cumsum())
        assert not words[start - 2 :].any() and not words[:start].any()


def then(f, g):
    """Compose maps x -> a x + b, each packed as a << 16 | b. This is far from commutative."""
    return (f >> 16) * (g >> 16) % PRIME << 16 | ((f & 0xFFFF) * (g >> 16) + (g & 0xFFFF)) % PRIME


@cuda.jit
def compose(maps, first, second, out):
    place, size, block, grid = cuda.threadIdx, cuda.blockDim, cuda.blockIdx, cuda.gridDim
    i = block.x + grid.x * (block.y + grid.y * block.z)
    i = place.x + size.x * (place.y + size.y * (place.z + size.z * i))
    out[0, i] = dk.grid_scan(maps[i], then, first)
    out[1, i] = dk.grid_scan(maps[i], then, second, START)


def check_compose(rng, grid, block):
    count, workspaces = math.prod(grid + block), [workspace_for(math.prod(grid)) for _ in "ab"]
    maps = [int(a << 16 | b) for a, b in rng.integers(1, PRIME, (count, 2))]
    dk.launch(compose, grid, block, np.int32(maps), *workspaces, out := np.zeros((2, count), int))
    assert out[0].tolist() == list(itertools.accumulate(maps, then))
    assert out[1].tolist() == list(itertools.accumulate(maps[:-1], then, initial=START))


@pytest.mark.slow
@pytest.mark.parametrize(
    "grid, block",
    [((1,), (1,)), ((2, 3, 2), (5, 3, 7)), ((65,), (32,)), ((2,), (1024,)), ((9, 2), (31,))],
)
def test_any_grid_keeps_the_order_of_its_threads(rng, grid, block):
    check_compose(rng, grid, block)


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize("blocks, threads, resident", [(24, 4, 24), (15, 2, 5), (34, 33, 34)])
def test_blocks_may_run_at_once_and_start_out_of_order(rng, schedule, blocks, threads, resident):
    batches = np.arange(blocks).reshape(-1, resident)
    schedule(rng.permuted(batches, axis=1).ravel(), resident)
    check_compose(rng, (blocks,), (threads,))


@pytest.mark.slow
@pytest.mark.emulator
def test_timing_does_not_change_how_floats_round(rng, schedule):
    x, workspace = rng.standard_normal(24 * 4).astype(np.float32), workspace_for(24)
    in_turn = run_sums(x, 4, workspace)
    assert_allclose(in_turn, x.astype(float).cumsum(), atol=1e-5)
    for _ in range(2):
        schedule(rng.permutation(24), 24)
        assert_array_equal(run_sums(x, 4, workspace), in_turn)


@cuda.jit
def numbered_sums(x, counter, workspace, out):
    drawn = cuda.atomic.inc(counter, 0, cuda.gridDim.x - 1) if cuda.threadIdx.x == 0 else 0
    block = dk.block_reduce(drawn, max)
    i = block * cuda.blockDim.x + cuda.threadIdx.x
    out[i] = dk.grid_scan(x[i], operator.add, workspace, block=block)


@pytest.mark.slow
@pytest.mark.emulator
def test_backward_starts_finish_with_drawn_numbers_and_never_hang(rng, schedule):
    x, counter = rng.integers(0, 9, 20 * 4).astype(np.float32), np.zeros(1, np.uint32)
    workspace = workspace_for(20)
    for resident in 1, 3:
        schedule(range(19, -1, -1), resident)
        dk.launch(numbered_sums, 20, 4, x, counter, workspace, out := np.zeros_like(x))
        assert_array_equal(out, x.cumsum())
    schedule(range(19, -1, -1), 1)
    with pytest.raises(dk.EmulatorError, match="cannot start until this one ends"):
        run_sums(x, 4, workspace)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, total, words",
    [(np.uint8, np.int64, 4), (np.float16, np.float16, 1)],
)
def test_vectors_get_the_type_of_a_blocks_scan(rng, dtype, total, words):
    @cuda.jit
    def kernel(x, workspace, out):
        index = cuda.grid(1), 0
        v = dk.grid_scan(dk.load(x, index, 2), operator.add, workspace, 3)
        dk.store(out, index, v.view(total))

    x = rng.integers(0, 256 if dtype is np.uint8 else 5, (5 * 40, 2)).astype(dtype)
    dk.launch(kernel, 5, 40, x, workspace_for(5, words), out := np.zeros(x.shape, total))
    assert_array_equal(out, 3 + x.cumsum(0, total) - x)


@pytest.mark.parametrize("steps_left", [1, 2])
def test_tags_wrap_around(rng, steps_left):
    workspace = np.zeros(5, np.uint64).view(np.uint32)
    workspace[1] = -steps_left * ledger._TAG_STEP % 2**32
    for _ in range(3):
        x = rng.integers(0, 9, 3 * 2).astype(np.float32)
        assert_array_equal(run_sums(x, 2, workspace), x.cumsum())


@pytest.mark.parametrize("cell, is_cleared", [(4, True), (3, False), (6, False)])
def test_a_launch_clears_the_cell_of_its_tag_if_that_is_idle(cell, is_cleared):
    cells = np.ones(7, np.uint64)  # The workspace ends inside the last, and three hold posts.
    cells[0] = (2 * cell - ledger._TAG_STEP) % 2**32 << 32
    run_sums(np.ones(6, np.float32), 2, cells.view(np.uint32)[:-1])
    assert np.flatnonzero(cells == 0).tolist() == [cell] * is_cleared


@pytest.mark.emulator
def test_a_workspace_that_is_too_small_stops_the_kernel_untouched():
    workspace = workspace_for(3)[1:]
    with pytest.raises(dk.EmulatorError, match="workspace that is too small: it needs 9 elements"):
        run_sums(np.ones(6, np.float32), 2, workspace)
    assert not workspace.any()


@pytest.mark.slow
@pytest.mark.emulator
def test_other_mistakes_stop_the_kernel():
    x, out, shared = np.ones(6, np.float32), np.ones((2, 6), int), workspace_for(3)
    with pytest.raises(dk.EmulatorError, match="not contiguous"):
        run_sums(x, 2, np.zeros(40, np.uint32)[::2])
    with pytest.raises(dk.EmulatorError, match="another call is using"):
        dk.launch(compose, 3, 2, np.ones(6, np.int32), shared, shared, out)
    dk.launch(sums, 4, 2, x, unfinished := workspace_for(4), x.copy())  # The last block skips it.
    with pytest.raises(dk.EmulatorError, match="left unfinished"):
        run_sums(x, 2, unfinished)
    with pytest.raises(dk.EmulatorError, match="block number outside the grid"):
        dk.launch(numbered_sums, 2, 2, x, np.uint32([2]), workspace_for(3), x.copy())


@pytest.mark.parametrize(
    "workspace, block, message",
    [
        (np.zeros(9, np.int32), None, "1-D uint32 array"),
        (np.broadcast_to(np.zeros(9, np.uint32), 9), None, "must be writable"),
        (np.zeros(9, np.uint32), 0.5, "block must be an integer"),
    ],
)
def test_wrong_types_are_refused(workspace, block, message):
    @cuda.jit
    def kernel(workspace):
        dk.grid_scan(1, max, workspace, block=block)

    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(kernel, 1, 1, workspace)


@pytest.mark.slow
def test_the_benchmarks_kernel(rng):
    x = rng.integers(-1, 2, 3 * sort_and_scan.SCAN_THREADS * 16 - 5).astype(np.float32)
    kernel, out = sort_and_scan.running_totals(4, 4), np.zeros_like(x)
    dk.launch(kernel, 3, sort_and_scan.SCAN_THREADS, x, workspace_for(3), out)
    assert_array_equal(out, x.cumsum())


@pytest.mark.slow
@pytest.mark.parametrize("cc", ARCHITECTURES)
def test_it_needs_no_fence_and_few_registers(cc):
    x = np.zeros(8, np.float32)
    summary = dk.summary(sums, x, workspace_for(1), x, cc=cc)
    assert "ld.relaxed.gpu" in summary.ptx and "membar" not in summary.ptx
    assert (summary.barriers, summary.local_bytes) == (2, 0) and summary.registers <= 40
