import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.accuracy import ABSOLUTE, EXACT, approximation_error, inputs, largest_error
from tests.lanewise import assert_same, lanewise, run_once, varied, wide

MOST_ULPS = {float8_e4m3fn: 0.5, np.float16: 0.501, bfloat16: 0.501, np.float32: 4, np.float64: 4}


@pytest.mark.parametrize("dtype", MOST_ULPS)
@pytest.mark.parametrize("name", EXACT)
def test_the_error_on_every_16_bit_input(name, dtype):
    assert largest_error(getattr(dk, name), EXACT[name], inputs(dtype)) <= MOST_ULPS[dtype]


@pytest.mark.parametrize("name", dk.approx.__all__)
def test_the_approximations(name):
    bound = 2**-20 if name in ABSOLUTE else {"exp": 128, "tanh": 2**13}.get(name, 3)
    assert approximation_error(name) <= bound


@pytest.mark.parametrize("dtype", [float8_e4m3fn, bfloat16, np.float32, np.float64])
def test_clamp_copysign_and_classes(rng, dtype):
    a, b = varied(dtype, rng), rng.normal(size=4096).astype(dtype)
    clamped = lanewise(lambda a, b: dk.copysign(dk.clamp(a, 0.5, 6), b), a, b)
    assert_same(clamped, np.copysign(np.clip(wide(a), 0.5, 6), wide(b)).astype(dtype))
    kinds = lanewise(
        lambda a: dk.isnan(a) * 1 + math.isinf(a) * 2 + dk.isfinite(a) * 4, a, dtype=int
    )
    assert_array_equal(kinds, np.isnan(wide(a)) + 2 * np.isinf(wide(a)) + 4 * np.isfinite(wide(a)))


def test_pythons_own_spellings():
    def kernel(out):
        v = dk.float32x2(0.5, 2.5)
        results = math.exp(v), math.log2(v), math.floor(v), round(v), v**3, pow(2, v), math.tanh(v)
        for row, result in enumerate(results):
            dk.store(out, (row, 0), result)

    out, v = np.zeros((7, 2)), np.array([0.5, 2.5])
    run_once(kernel, out)
    assert_allclose(out, [np.exp(v), np.log2(v), [0, 2], [0, 2], v**3, 2**v, np.tanh(v)], rtol=1e-6)


@pytest.mark.parametrize(
    "dtype", [float8_e5m2, np.float16, bfloat16, np.float32, np.float64, np.int32]
)
def test_scalars(dtype):
    def kernel(x, out):
        out[0], out[1], out[2] = dk.sqrt(x[0]), dk.clamp(x[0], x[1], x[1]), dk.floor(x[0])
        out[3] = dk.pow(x[0], x[1])

    out = np.zeros(4)
    run_once(kernel, np.array([2, 3]).astype(dtype), out)
    assert_allclose(out, [math.sqrt(2), 3, 2, 8], rtol=1e-15 if dtype is np.float64 else 2e-7)


def test_integer_vectors():
    x = np.array([4, 9, 2**31 - 1, 0], np.int32)
    assert_array_equal(lanewise(lambda v: dk.floor(v), x), x)
    assert_array_equal(lanewise(lambda v: dk.sqrt(v), x, dtype=float), np.sqrt(x.astype("f")))
