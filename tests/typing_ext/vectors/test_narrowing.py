"""An accumulator that starts wider than the vectors that join it gets a warning."""

import linecache
import warnings

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from tests.lanewise import run_once

ZERO = np.float64(0)


def in_a_loop(x, out):
    total = np.float64(0)
    for i in range(0, len(x), 4):
        total += dk.load(x, i, 4)
    out[0] = total.sum()


def without_a_loop(x, out):
    total = ZERO
    total = dk.fma(dk.load(x, 0, 8), 1, total)
    out[0] = total.sum()


@cuda.jit(device=True)
def add(a, b):
    return a + b


def through_a_function(x, out):
    total = out[0]
    for i in range(0, len(x), 2):
        total = add(total, dk.load(x, i, 2))
    out[0] = total.sum()


def of_integers(x, out):
    total = np.int32(0)
    for i in range(0, len(x), 4):
        total = total + dk.load(x, i, 4)
    out[0] = total.sum()


@pytest.mark.parametrize(
    "function, dtype, advised",
    [
        (in_a_loop, np.float32, "float64x4"),
        (without_a_loop, np.float16, "float64x8"),
        (through_a_function, np.float32, "float64x2"),
        (of_integers, np.uint8, "int32x4"),
    ],
)
def test_the_warning_names_the_type_and_the_line(function, dtype, advised):
    with pytest.warns(RuntimeWarning, match=f"total starts as .* devkit.{advised}") as caught:
        run_once(function, np.ones(8, dtype), out := np.zeros(1))
    (warning,) = (w for w in caught if w.category is RuntimeWarning)
    assert linecache.getline(warning.filename, warning.lineno).strip().startswith("total = ")
    assert out[0] == 8


def test_literals_factors_and_wide_enough_starts_get_none():
    def kernel(x, out):
        zero, point_zero, same, wide = 0, 0.0, np.float32(0), dk.float64x4(0)
        largest = np.float64(0)
        factor = np.float64(1)
        scalar = np.float64(0)
        for i in range(0, len(x), 4):
            v = dk.load(x, i, 4) * factor
            zero += v
            point_zero += v
            same += v
            wide += v
            scalar += v.sum()
            largest = max(largest, v)
        out[0] = (zero + point_zero + same + wide + largest).sum() + scalar

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        run_once(kernel, np.ones(8, np.float32), out := np.zeros(1))
    assert out[0] == 44
