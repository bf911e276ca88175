"""What was finite in float16 or bfloat16 is finite again after dequantising."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from tests.devkit.mx.oracle import ELEMENTS
from tests.lanewise import HALVES, wide


def extremes(dtype, columns=64):
    """Return a row whose second block holds the type's largest values, and a half of one."""
    x = np.ones((2, columns), dtype)
    x[1, 32:] = 0
    x[1, 32:35] = finfo(dtype).max, -finfo(dtype).max, 2.0 ** (finfo(dtype).maxexp - 1)
    return x


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", ELEMENTS)
def test_the_largest_values_come_back(format, dtype):
    x = extremes(dtype)
    assert_array_equal(wide(dk.mx.quantize(x, format).dequantize(dtype)), wide(x))


@pytest.mark.parametrize("dtype", HALVES)
def test_ragged_tiled_and_down_columns(dtype):
    x = extremes(dtype, 37).T
    q = dk.mx.quantize(x, layout="tiled", axis=np.int64(0))
    assert_array_equal(wide(q.dequantize(dtype)), wide(x))


@pytest.mark.parametrize("dtype", HALVES)
def test_larger_values_stay_infinite(dtype):
    elements = np.tile(np.float32([256, -288, 448, np.nan]), (1, 8)).astype(ELEMENTS["e4m3"])
    q = dk.mx.MXArray(elements, np.uint8([[127 + finfo(dtype).maxexp - 8]]))
    expected = [float(finfo(dtype).max), -np.inf, np.inf, np.nan]
    assert_array_equal(wide(q.dequantize(dtype))[0, :4], expected)
    assert q.dequantize(np.float64)[0, 0] == 2.0 ** finfo(dtype).maxexp


@pytest.mark.parametrize("dtype", HALVES)
def test_one_scale_for_the_whole_array(dtype):
    x, scale = extremes(dtype)[1, 32:], 2.0 ** (finfo(dtype).maxexp - 8)
    assert_array_equal(wide(dk.mx.quantize_per_tensor(x, scale=scale).dequantize(dtype)), wide(x))
    q = dk.mx.quantize_per_tensor(x)
    assert_array_equal(wide(q.dequantize(dtype))[:2], wide(x)[:2])
    q.scale[0] *= 1.125
    assert_array_equal(wide(q.dequantize(dtype))[:2], [np.inf, -np.inf])


def test_one_scale_into_float64_is_exact():
    q = dk.mx.quantize_per_tensor(np.float32([0.7, 0.3]), scale=np.array(0.1, np.float32))
    assert_array_equal(q.dequantize(np.float64), np.array([7, 3]) * float(np.float32(0.1)))


def test_loading_halves_in_a_kernel():
    @cuda.jit
    def kernel(q, out):
        dk.store(out, 0, dk.mx.load(q, (1, 31), 4, bfloat16))

    x, out = extremes(bfloat16), np.zeros(4, bfloat16)
    dk.launch(kernel, 1, 1, dk.mx.quantize(x, "e2m1"), out)
    assert_array_equal(wide(out), wide(x)[1, 31:35])
