"""Whole accumulators and fragments, and named barriers."""

import math

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit import tile
from samples.attention import attention
from samples.reference import attention_in_float64

pytestmark = pytest.mark.slow


def test_arithmetic_reductions_and_ragged_edges(rng):
    @cuda.jit
    def kernel(x, out, by_row, by_column):
        sums = tile.accumulator(32, 32)
        sums[:] = tile.load(x, (0, 0), 32, 32, -math.inf)
        sums -= sums.max(1)
        rows, columns = tile.indices(sums)
        e = dk.where((rows < x.shape[0]) & (columns != 3), dk.exp(sums), 0)
        tile.store(out, (0, 0), dk.relu(2 * e - e.sum(0) / 20) + tile.load(x, (1, 0), 1, 32))
        tile.store(by_row, (0, 0), e.sum(-1))
        tile.store(by_column, (0, 0), max(e, tile.full(32, 1, 0.25)).min(0))

    x = rng.standard_normal((20, 27)).astype(np.float32)
    canvas, by_row, by_column = (
        np.full((21, 29), 7, np.float32),
        np.zeros((20, 1)),
        np.zeros((1, 27)),
    )
    dk.launch(kernel, 1, 32, x, canvas[:20, :27], by_row, by_column)
    e = np.exp(x - x.max(1, keepdims=True)) * (np.arange(27) != 3)
    assert_allclose(canvas[:20, :27], np.maximum(2 * e - e.sum(0) / 20, 0) + x[1], atol=1e-5)
    assert_allclose(by_row[:, 0], e.sum(1), rtol=1e-5)
    assert (by_column == 0.25).all() and (canvas[20] == 7).all() and (canvas[:, 27:] == 7).all()


@pytest.mark.slow
def test_an_epilog_sees_true_positions():
    @cuda.jit
    def kernel(out, stages):
        corner = 1, 16, 8
        tile.store(out, corner, tile.apply(tile.full(16, 16, 1), corner, stages))

    out = np.zeros((2, 30, 20))
    dk.launch(
        kernel, 1, 32, out, dk.epilog(lambda v, at: v * at.batch[0] + 100 * at.row + at.columns)
    )
    assert_array_equal(out[1, 16:, 8:], (1 + 100 * np.arange(30)[:, None] + np.arange(20))[16:, 8:])


def mistake(line):
    scope = {"tile": tile, "np": np, "dk": dk, "cuda": cuda}
    setup = "sums, t = tile.accumulator(16, 64), tile.shared(np.float16, 64, 64)"
    exec(f"def kernel():\n    {setup}\n    {line}", scope)
    return cuda.jit(scope["kernel"])


@pytest.mark.parametrize(
    "line, message",
    [
        ("sums + tile.full(16, 32, 0)", "do not broadcast"),
        ("sums += tile.full(32, 1, 0)", "do not broadcast"),
        ("sums * dk.float32x4(1)", "goes with scalars and other fragments"),
        ("sums.sum(2)", "axis must be 0"),
        ("tile.multiply(sums, sums, t)", "convert them with astype"),
        ("tile.wgmma(sums, tile.full(16, 32, 0, np.float16), t)", "cannot add the product"),
    ],
)
def test_mistakes_are_compile_errors(line, message):
    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(mistake(line), 1, 128, shared=8192)


def test_warps_take_turns():
    @cuda.jit
    def kernel(order):
        count, warp = cuda.shared.array(1, np.int32), cuda.threadIdx.x >> 5
        count[0] = 0
        cuda.syncthreads()
        if warp == 0:
            tile.arrive(3, 64)
        for _ in range(2):
            tile.sync(1 + warp, 64)
            if cuda.laneid == 0:
                order[count[0]] = warp
                count[0] += 1
            cuda.syncwarp()
            tile.arrive(1 + (warp + 2) % 3, 64)

    dk.launch(kernel, 1, 96, order := np.zeros(6, np.int32))
    assert order.tolist() == [2, 1, 0, 2, 1, 0]


@pytest.mark.emulator
@pytest.mark.parametrize(
    "line, message",
    [("tile.sync(1, 96)", "no more can come"), ("tile.sync(16, 32)", "from 1 to 15")],
)
def test_a_barrier_that_cannot_work_is_named(line, message):
    with pytest.raises(dk.EmulatorError, match=message):
        dk.launch(mistake(f"if cuda.threadIdx.x < 64: {line}"), 1, 96, shared=8192)


@pytest.mark.gpu
@pytest.mark.parametrize("is_for_hopper", [False, True])
@pytest.mark.parametrize("depth, causal, dtype", [(64, False, "bfloat16"), (128, True, "float16")])
def test_the_attention_sample_on_any_lengths(torch, is_for_hopper, depth, causal, dtype):
    if is_for_hopper and cuda.get_current_device().compute_capability != (9, 0):
        pytest.skip("needs Hopper")
    for queries, keys in (1, 1), (700, 129), (130, 1000), (384, 384):
        shapes = (2, 6, queries, depth), *[(2, 2, keys, depth)] * 2
        q, k, v = (torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in shapes)
        out, log_sums = torch.empty_like(q), q.new_empty(2, 6, queries, 1).float()
        attention(q, k, v, out, log_sums, causal, multiprocessors=5 * is_for_hopper)
        expected = attention_in_float64(*(x.double().cpu().numpy() for x in (q, k, v)), causal)
        assert_allclose(out.float().cpu(), expected[0], atol=2e-2)
        assert_allclose(log_sums.cpu(), expected[1], atol=1e-3)
