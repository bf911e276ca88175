import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.accuracy import inputs
from tests.lanewise import lanewise, run_once, wide


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


EXACT = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": gelu_tanh,
}


def exact(name, x):
    with np.errstate(all="ignore"):
        return EXACT[name](np.maximum(wide(x), -1e300))


@pytest.mark.parametrize("name", EXACT)
def test_float32_tolerance_on_every_16_bit_input(name):
    x = inputs(np.float32)
    assert_allclose(dk.apply(x, getattr(dk, name)), exact(name, x), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", EXACT)
def test_float64_keeps_its_precision(name):
    x = np.array([*np.linspace(-12, 12, 99), 1e-30, np.inf, -np.inf, np.nan])
    assert_allclose(dk.apply(x, getattr(dk, name)), exact(name, x), rtol=1e-12, atol=1e-300)


def test_tanh_is_relatively_accurate_near_zero():
    x = np.geomspace(1e-30, 1, 500, dtype=np.float32)
    assert_allclose(dk.apply(x, dk.tanh), np.tanh(wide(x)), rtol=3e-6)


def test_the_fast_gelu_is_good_for_16_bit_results():
    x = np.array([*np.linspace(-9, 9, 999), -np.inf, np.inf, np.nan], np.float32)
    assert_allclose(dk.apply(x, dk.gelu_tanh_fast), exact("gelu_tanh", x), rtol=1e-3, atol=2e-3)


def test_activations_are_device_functions_of_scalars():
    def kernel(x, out):
        out[0], out[1], out[2] = dk.gelu(x[0]), dk.sigmoid(2), dk.relu(-(2**60))
        out[3] = dk.tanh(0.1)

    out = np.ones(4)
    run_once(kernel, np.array([0.5], np.float16), out)
    assert_allclose(out[:3], [0.34573123, sigmoid(2), 0], rtol=1e-5)
    assert_allclose(out[3], math.tanh(0.1), rtol=1e-15)


def test_a_function_call_keeps_the_lane_type(rng):
    x = rng.normal(size=64).astype(np.float16)
    result = lanewise(lambda v: dk.silu(v), x, dtype=np.float64)
    assert_array_equal(result, dk.apply(x, dk.silu))
