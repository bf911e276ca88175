"""Built-in stages compute as wide as the result, and a user's stage gets its value as it is."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit import stages

BYTES, MILLISECONDS = np.full(4, 200, np.uint8), np.full(4, 1700000000123)
ODD = np.full(4, 2**24 + 1, np.int32)  # the first integer that float32 rounds
HUGE = np.full(4, 2**62 + 1)
EXACT = {
    "bias": (BYTES, dk.bias(BYTES), np.int32, 400),
    "bias into float16": (BYTES, dk.bias(BYTES), np.float16, 400),
    "signed into unsigned": (BYTES.view(np.int8), dk.bias(np.int8([-100] * 4)), np.uint64, 0),
    "bias in the same type": (BYTES, dk.bias(BYTES), None, 144),
    "int32 past its range": (ODD * 64, dk.bias(ODD * 64), np.int64, 2**31 + 128),
    "int64 past its range": (HUGE, dk.bias(HUGE), np.float64, 2.0**63),
    "int64 that cancel": (HUGE, dk.bias(3 - HUGE), np.float32, 3),
    "on the way to floats": (BYTES, dk.bias(BYTES) | stages.scale(0.5), np.uint8, 200),
    "scale by an array": (BYTES, stages.scale(BYTES), np.int32, 40000),
    "scale by a 0-d array": (BYTES, stages.scale(np.array(-3)), np.int16, -600),
    "scale by a number": (MILLISECONDS, stages.scale(3), np.int64, 5100000000369),
    "scale into float64": (MILLISECONDS, stages.scale(1e-3), np.float64, 1700000000123 * 1e-3),
    "add": (ODD, stages.add(ODD), np.int32, 2**25 + 2),
    "add with an integer beta": (BYTES, stages.add(BYTES, 2), np.int32, 600),
    "float32 into float64": (np.float32([1] * 4), stages.add(ODD, 0.1), float, 1 + ODD * 0.1),
    "complex": (np.complex64([1j] * 4), stages.scale(0.1), np.complex128, 0.1j),
    "dropout": (MILLISECONDS, dk.dropout(0, 1), np.float64, 1700000000123),
    "relu": (HUGE, dk.relu, np.int64, 2**62 + 1),
}


@pytest.mark.parametrize("x, epilog, dtype, expected", EXACT.values(), ids=EXACT)
def test_exact_results(x, epilog, dtype, expected):
    assert_array_equal(dk.apply(x, epilog, dtype=dtype), expected)


def test_activations_and_slopes_into_float64():
    x, out = np.float32([-2, 0.5, 1, 3]), np.zeros(4)
    sigmoid = 1 / (1 + np.exp(-x.astype(float)))
    assert_allclose(dk.apply(x, dk.sigmoid, out), sigmoid, rtol=1e-14)
    assert_allclose(dk.apply(np.int8([1] * 4), dk.tanh, out), math.tanh(1), rtol=1e-14)
    assert_allclose(dk.swiglu(x, x, out=out), x * x * sigmoid, rtol=1e-14)
    slope = sigmoid * (1 + x * (1 - sigmoid))
    assert_allclose(dk.apply(np.ones(4), stages.silu_backward(x)), slope, rtol=1e-14)


@dk.epilog
def inverted(v, at):
    return ~v


def test_only_the_stages_after_the_users_last_one_widen():
    chain = dk.bias(BYTES) | inverted | dk.bias(BYTES)
    assert_array_equal(dk.apply(BYTES, chain, dtype=np.int32), (255 - 144) + 200)


def test_side_outputs_are_as_wide_as_their_arrays():
    copy, seconds = np.zeros(4, np.int64), np.zeros(4)
    dk.apply(HUGE, stages.save(copy) | stages.save(seconds, 1e-3) | inverted)
    assert_array_equal(copy, HUGE)
    assert_array_equal(seconds, HUGE * 1e-3)


@pytest.mark.parametrize(
    "x", [np.float32([[2**24, 1, 1, 1]] * 2), np.full((2, 4), 2**62)], ids=["float32", "int64"]
)
def test_sums_are_as_wide_as_their_arrays(x):
    rows, columns = np.zeros(2), np.zeros(4)
    dk.apply(x, stages.row_sums(rows) | stages.column_sums(columns))
    assert_array_equal(rows, x.sum(1, float))
    assert_array_equal(columns, x.sum(0, float))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_amax_of_the_most_negative_integer(dtype):
    top, least = np.zeros(1, np.float32), np.iinfo(dtype).min
    dk.apply(np.array([[least, 100, 5, 0]], dtype), stages.amax(top))
    assert top[0] == -float(least)


def test_chains_in_front_of_quantisation():
    x = np.full((2, 32), 224, np.uint8)
    chain = dk.bias(x[0]) | stages.scale(1.0)
    made = dk.mx.quantize(x, epilog=chain), dk.mx.quantize_per_tensor(x, scale=1, epilog=chain)
    for q in made:
        assert_array_equal(q.dequantize(), 448)


def test_chains_after_a_row_operation():
    y = dk.softmax(np.zeros((1, 4), bfloat16), epilog=stages.scale(0.1), dtype=np.float64)
    assert_array_equal(y, 0.025)
