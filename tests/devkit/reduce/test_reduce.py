import functools
import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e5m2
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.lanewise import wide
from tests.typing_ext.codegen.test_instructions import ARCHITECTURES

PRIME = 65521


def then(f, g):
    """Composes maps x -> a x + b: associative, and far from commutative."""
    return f[0] * g[0] % PRIME, (f[1] * g[0] + g[1]) % PRIME


@cuda.jit
def every_collective(maps, out):
    size, place = cuda.blockDim, cuda.threadIdx
    t = place.x + size.x * (place.y + size.y * place.z)
    own = maps[t, 0], maps[t, 1]
    for _ in range(2):  # The second turn reuses the shared memory of the first.
        out[0, t], out[1, t] = dk.warp_reduce(own, then)[1], dk.block_reduce(own, then)[1]
        out[2, t], out[3, t] = dk.warp_scan(own, then)[1], dk.block_scan(own, then)[1]
        out[4, t] = dk.warp_scan(own, then, (1, 5))[1]
        out[5, t] = dk.block_scan(own, then, initial=(1, 5))[1]


@given(
    st.integers(1, 130).map(lambda n: (n,))
    | st.sampled_from([(1024,), (1000,), (256,), (128,), (5, 3, 7), (16, 6)])
)
def test_any_block_keeps_the_order_of_its_threads(block):
    count = math.prod(block)
    maps, out = (
        np.random.default_rng(count).integers(1, PRIME, (count, 2)),
        np.zeros((6, count), int),
    )
    dk.launch(every_collective, 1, block, maps, out)
    for first_row, size in enumerate((32, count)):
        for start in range(0, count, size):
            group, got = maps[start : start + size], out[first_row::2, start : start + size]
            inclusive = [b for _, b in itertools.accumulate(group, then)]
            exclusive = [b for _, b in itertools.accumulate(group[:-1], then, initial=(1, 5))]
            assert got.tolist() == [inclusive[-1:] * len(group), inclusive, exclusive]


ELEMENTS = [
    dk.uint8x2,
    dk.float8_e5m2x4,
    dk.half2,
    dk.bfloat16x8,
    dk.float64x4,
    dk.complex32,
    dk.complex128,
]


@pytest.mark.parametrize("element", ELEMENTS, ids=repr)
def test_shuffles_and_sums_of_every_type(rng, element):
    @cuda.jit
    def kernel(x, out):
        t, v = cuda.threadIdx.x, x[cuda.threadIdx.x]
        out[0, t], out[1, t] = dk.shuffle(v, 3), dk.shuffle_xor((t > 3, v), 1)[1]
        out[2, t], out[3, t] = dk.shuffle_up(v, 2), cuda.shfl_down_sync(0xFFFFFFFF, v, 2)
        out[4, t] = dk.block_reduce(v if t % 32 == 5 else element(0), operator.add)

    lanes = element.dtype.itemsize // np.dtype(element.real_dtype).itemsize
    x = rng.integers(0, 4, (64, lanes)).astype(element.real_dtype)
    out = np.zeros((5, 64 * lanes), x.dtype)
    dk.launch(kernel, 1, 64, dk.view(x.ravel(), element), dk.view(out, element))
    t, x = np.arange(64), wide(x)
    sources = [
        t // 32 * 32 + 3,
        t ^ 1,
        np.where(t % 32 < 2, t, t - 2),
        np.where(t % 32 > 29, t, t + 2),
    ]
    assert_array_equal(wide(out).reshape(5, 64, lanes), [*x[sources], [x[5] + x[37]] * 64])


@pytest.mark.parametrize(
    "dtype", [np.int8, np.int32, float8_e5m2, np.float16, bfloat16, np.complex64]
)
def test_scalars_with_builtins_and_lambdas(dtype):
    @cuda.jit
    def kernel(x, out):
        t, v = cuda.threadIdx.x, x[cuda.threadIdx.x]
        out[0, t], out[1, t] = dk.block_scan(v, lambda a, b: a + b, 0), dk.warp_reduce(t, max)
        x[t] = dk.shuffle_xor(v, 1)

    x, out = (np.arange(40) % 2).astype(dtype), np.zeros((2, 40), np.complex128)
    dk.launch(kernel, 1, 40, x, out)
    assert_array_equal(out, [np.arange(40) // 2, [31] * 32 + [39] * 8])
    assert x[0] == 1 and x[1] == 0


@cuda.jit
def over_the_grid(maps, workspace, out):
    i = cuda.blockIdx.y * cuda.gridsize(1) + cuda.grid(1)
    is_last, total = dk.grid_reduce((maps[i, 0], maps[i, 1]), then, workspace)
    if is_last:
        cuda.atomic.add(out, 0, 1)
        out[1 + cuda.threadIdx.x] = total[1]


@pytest.mark.parametrize("grid, block", [((1, 1), 7), ((3, 2), 64), ((50, 3), 33)])
def test_a_grid_reduces_in_order_and_its_workspace_is_reusable(rng, grid, block):
    workspace = np.zeros(1 + math.prod(grid) * 4, np.uint32)
    for _ in range(2):
        maps, out = rng.integers(1, PRIME, (math.prod(grid) * block, 2)), np.zeros(1 + block, int)
        dk.launch(over_the_grid, grid, block, maps, workspace, out)
        assert out.tolist() == [block] + [functools.reduce(then, maps)[1]] * block


@pytest.mark.emulator
def test_a_small_workspace_stops_the_kernel():
    with pytest.raises(dk.EmulatorError, match="trap"):
        dk.launch(
            over_the_grid, 2, 1, np.ones((2, 2), int), np.zeros(8, np.uint32), np.zeros(2, int)
        )


@cuda.jit
def moments(x, workspace, out):
    i = cuda.grid(1) * 4
    state = dk.welford(dk.load(x, i, 4), dk.int64x4(0, 1, 2, 3) + i < x.size - 1)
    state = dk.welford_merge(state, dk.welford(x[x.size - 1], i == 0))
    is_last, state = dk.grid_reduce(state, dk.welford_merge, workspace)
    if is_last:
        out[0], out[1] = dk.mean_and_variance(state, ddof=1)


def test_welford_survives_a_large_mean_and_repeats_exactly(rng):
    x = rng.normal(1e4, 1, 50_001).astype(np.float32)
    workspace, outs = np.zeros(1 + 110 * 3, np.uint32), np.zeros((4, 2))
    for out in outs:
        dk.launch(moments, 110, 128, x, workspace, out)
    assert_allclose(outs[0], [wide(x).mean(), wide(x).var(ddof=1)], rtol=1e-4)
    assert (outs == outs[0]).all()


@cuda.jit
def a_little_of_everything(x, z, workspace):
    i = cuda.grid(1) * 4
    v = dk.erf(dk.load(x, i, 4)) + dk.approx.log2(dk.random.normal(1, i, 4))
    v = dk.block_scan(dk.convert(v, x.dtype, "stochastic", seed=2, index=i), max, 0)
    dk.atomic_add(x, 0, v)
    dk.atomic_add(z, 0, dk.grid_reduce(z[0] / z[1] * abs(z[2]), operator.add, workspace)[1])


@pytest.mark.parametrize("cc", ARCHITECTURES)
def test_it_compiles_for_every_architecture_without_float64(cc):
    z, workspace = dk.view(np.zeros(8, np.float16), dk.complex32), np.zeros(9, np.uint32)
    for dtype in (bfloat16, float8_e5m2):
        summary = dk.summary(a_little_of_everything, np.zeros(8, dtype), z, workspace, cc=cc)
        assert ".f64" not in summary.ptx and summary.local_bytes == 0
