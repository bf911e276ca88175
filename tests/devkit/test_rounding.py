import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from tests.lanewise import (
    FP8,
    HALVES,
    assert_same,
    every_value,
    lanewise,
    rounded,
    run_once,
    varied,
    wide,
)


def converted(x, dtype, rounding, saturate=None):
    return lanewise(lambda v: dk.convert(v, dtype, rounding, saturate), x, dtype=dtype)


def near_the_values_of(dtype, source, rng):
    values = wide(varied(dtype, rng) if dtype is np.float32 else every_value(dtype))
    with np.errstate(all="ignore"):
        factors = [1, 1 + 2**-20, 1 - 2**-20, 1 + 2**-8, 1.03, 464 / 448, 61440 / 57344, 1.1]
        return np.outer(factors, values).ravel().astype(source)


@pytest.mark.parametrize("dtype", [*FP8, *HALVES, np.float32])
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_nearest_and_toward_zero(rng, dtype, source):
    x, limits = near_the_values_of(dtype, source, rng), ml_dtypes.finfo(dtype)
    bounded = np.clip(wide(x), float(limits.min), float(limits.max))
    assert_same(converted(x, dtype, "nearest", True), rounded(bounded, dtype))
    step = np.maximum(np.frexp(bounded)[1] - 1, limits.minexp) - limits.nmant
    truncated = np.ldexp(np.trunc(np.ldexp(bounded, -step)), step)
    assert_same(converted(x, dtype, "zero", True), truncated.astype(dtype))
    with np.errstate(all="ignore"):
        assert_same(
            converted(x, dtype, "zero", False), np.where(np.isinf(x), x, truncated).astype(dtype)
        )
        if source is np.float32:
            assert_same(converted(x, dtype, "nearest", False), x.astype(dtype))


def test_into_integers():
    x = np.array([-2.5, 1.5, 300.7, np.nan], np.float32)
    assert converted(x, np.int8, "nearest").tolist() == [-2, 2, 127, 0]
    assert converted(x, np.int8, "zero").tolist() == [-2, 1, 127, 0]
    wider = np.array([-1, 300, 5, 256])
    assert converted(wider, np.uint8, "zero").tolist() == [0, 255, 5, 255]
    assert converted(wider, np.uint8, "nearest", False).tolist() == [255, 44, 5, 0]


@pytest.mark.parametrize(
    "dtype, low, step",
    [(FP8[0], 1, 2**-3), (bfloat16, -2, -(2**-6)), (np.float16, 0, 2**-24), (np.int8, -3, 1)],
)
def test_stochastic_rounding_follows_the_generator(dtype, low, step):
    @cuda.jit
    def kernel(x, out, chances):
        i = cuda.grid(1) * 4
        dk.store(out, i, dk.convert(dk.load(x, i, 4), dtype, "stochastic", seed=5, index=i))
        dk.store(chances, i, dk.random.uniform(5, i, 4))

    fractions = np.tile([0, 0.25, 0.5, 0.875], 1024)
    x, out, chances = (low + step * fractions).astype("f"), np.zeros(4096, dtype), np.zeros(4096)
    dk.launch(kernel, 8, 128, x, out, chances)
    assert_array_equal(wide(out), low + step * (chances < fractions))
    assert abs(wide(out).mean() - x.mean()) < 0.02 * abs(step)


def test_scalars_and_stages():
    def kernel(out):
        out[0] = dk.convert(1.0009, np.float16, "zero")
        out[1] = dk.convert(1e9, np.float16, saturate=True)
        out[2] = dk.convert(np.float32(2), np.float16, "stochastic", seed=1, index=0)

    out = np.zeros(3, np.float16)
    run_once(kernel, out)
    assert out.tolist() == [1, 65504, 2]
    stage = dk.epilog(lambda v, at: dk.convert(v, np.int8, "stochastic", seed=3, index=at))
    assert 0.2 < dk.apply(np.full(4000, 0.25, np.float32), stage).mean() < 0.3
