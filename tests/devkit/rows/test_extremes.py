"""Norms of rows that are constant, nearly constant, huge or tiny."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.devkit.rows.test_rows import PAIRS, layer_norm
from tests.lanewise import wide

NORMS = PAIRS[:2]
# Rows that share a warp, that start off alignment, that fill a block, and that exceed its registers
SHAPES = [(np.float32, 24), (np.float32, 77), (bfloat16, 3000), (np.float64, 16400)]


@pytest.mark.parametrize("dtype, columns", SHAPES)
def test_a_constant_row_gives_exactly_zero(dtype, columns):
    limits = finfo(dtype)
    values = [0, 0.1, -12345.678, 3e-21, 1e30, float(limits.max), float(limits.smallest_subnormal)]
    x = np.array(values).astype(dtype)[:, None].repeat(columns, 1)
    assert_array_equal(wide(dk.layer_norm(x)), 0)


def test_a_nearly_constant_row():
    x = np.full((2, 24), 1e8, np.float32)
    x[0, ::2] += 8
    x[1, 5] -= 8
    assert_allclose(dk.layer_norm(x), layer_norm(wide(x)), rtol=1e-5)


@pytest.mark.parametrize("ours, reference", NORMS)
@pytest.mark.parametrize("dtype, columns", SHAPES)
def test_the_scale_of_a_row_does_not_matter(rng, ours, reference, dtype, columns):
    row = rng.integers(-60, 128, columns) / 64
    row[:2] = 127 / 64, -127 / 64
    top = finfo(dtype).maxexp - 1
    x = np.ldexp(row, np.array([top, top * 3 // 5, 0, -top * 3 // 5, 7 - top])[:, None])
    expected = np.broadcast_to(reference(row, 0), x.shape)
    tolerance = 8 * float(finfo(dtype).eps) if dtype is not bfloat16 else 2**-8
    assert_allclose(wide(ours(x.astype(dtype), eps=0)), expected, tolerance, tolerance / 2)


@pytest.mark.parametrize("ours, reference", NORMS)
def test_a_row_keeps_its_bits_beside_a_rare_one(rng, ours, reference):
    x = rng.normal(size=(8, 24)).astype(np.float32)
    alone = ours(x)
    x[3], x[4, 0], x[5, 0] = 1e30 * x[3], np.inf, np.nan
    beside = ours(x)
    assert_array_equal(beside[[0, 1, 2, 6, 7]], alone[[0, 1, 2, 6, 7]])
    with np.errstate(invalid="ignore"):
        assert_allclose(beside, reference(wide(x)), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("ours, reference", NORMS)
def test_huge_rows_in_place_with_a_residual(rng, ours, reference):
    x, residual = (rng.normal(size=(2, 3, 96)) * [[1e25], [1], [1e37]]).astype(bfloat16)
    h = x.astype(np.float32) + residual.astype(np.float32)
    y = ours(x, residual=residual, residual_out=residual, dtype=np.float32)
    assert_allclose(y, reference(wide(h)), rtol=1e-5, atol=2e-6)
    assert_array_equal(wide(residual), wide(h.astype(bfloat16)))


def test_rare_rows_end_in_mx(rng):
    x = rng.normal(size=(3, 200)).astype(np.float32)
    x[0], x[2] = 1e30 * x[0], 1234.567
    values = dk.layer_norm(x, dtype=dk.mx.DType(layout="tiled")).dequantize()
    assert_allclose(values[:2], layer_norm(wide(x[:2])), rtol=2**-4, atol=1e-4)
    assert_array_equal(values[2], 0)


def test_no_eps_means_that_of_the_compute_type():
    x = np.full((1, 24), 2**-12, np.float32)
    assert_array_equal(dk.rms_norm(x, eps=None), dk.rms_norm(x, eps=2**-23))
