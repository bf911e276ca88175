import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit import stages


@pytest.fixture(params=[np.float32, np.float16], ids=["4 lanes", "8 lanes"])
def x(request, rng):
    return rng.integers(-9, 9, (2, 5, 37)).astype(request.param)


def test_scale_add_and_save(x):
    saved, rows, one = np.zeros_like(x), np.arange(5.0), np.array([0.5])
    chain = (
        stages.scale(2) | stages.scale(rows, -2) | stages.save(saved, one) | stages.add(x[0], -1)
    )
    assert_array_equal(dk.apply(x, chain), 2 * x * rows[:, None] - x[0])
    assert_array_equal(saved, x * rows[:, None])


def test_reductions_add_to_their_arrays_and_skip_the_lanes_past_the_edge(x):
    top, rows, columns = np.zeros(1, np.float32), np.ones((2, 5), np.float32), np.ones((2, 37))
    shift = stages.add(np.array(-20, np.float32))
    chain = shift | stages.amax(top) | stages.row_sums(rows) | stages.column_sums(columns)
    y = dk.apply(x, chain).astype(float)
    assert top == abs(y).max() == 29
    assert_array_equal(rows, y.sum(-1) + 1)
    assert_array_equal(columns, y.sum(-2) + 1)
    x[1, 2, 3] = np.nan
    dk.apply(x, chain)
    assert np.isnan(top)


def test_a_relu_mask_and_back(x, rng):
    mask = rng.integers(0, 256, (2, 5, 5)).astype(np.uint8)
    dk.apply(x, stages.relu_mask(mask))
    assert_array_equal(np.unpackbits(mask, -1, 37, "little"), x >= 0)
    assert_array_equal(dk.apply(x + 1, stages.relu_backward(mask)), np.where(x >= 0, x + 1, 0))


FORWARD = {
    "gelu": lambda z: z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
    "silu": lambda z: z / (1 + np.exp(-z)),
}


@pytest.mark.parametrize("name", FORWARD)
def test_slopes(name):
    z, backward = np.linspace(-12, 12, 1001, dtype=np.float32), getattr(stages, f"{name}_backward")
    above, below = (FORWARD[name](z.astype(np.float64) + step) for step in (1e-6, -1e-6))
    slope = (above - below) / 2e-6
    assert_allclose(dk.apply(np.full_like(z, 3), backward(z)), 3 * slope, rtol=1e-5, atol=6e-6)
    extremes = np.array([-np.inf, -1e30, 1e30, np.inf, np.nan], np.float32)
    assert_array_equal(dk.apply(np.ones_like(extremes), backward(extremes)), [0, 0, 1, 1, np.nan])


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: stages.amax(np.zeros(1)), "the amax must have dtype float32"),
        (lambda: stages.row_sums(np.zeros(4)), r"the row sums has shape \(4,\).* needs \(3,\)"),
        (lambda: stages.column_sums(np.zeros(4, np.float16)), "must have dtype"),
        (lambda: stages.relu_mask(np.zeros((3, 4), np.uint8)), r"needs \(3, 1\)"),
        (lambda: stages.scale(np.ones(3)), "factor has shape"),
        (lambda: stages.save(np.ones((3, 3))), "has shape"),
        (lambda: stages.save(np.ones((3, 4)), np.ones(2)), "an array of one"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        dk.apply(np.ones((3, 4), np.float32), make())
