"""int8, TF32, the float64 tensor cores, mixed types, and matrices by vectors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit import nvmath_api

from .test_kernels import marked, marks, small

WIDE = [np.float32, np.float64, np.complex64, np.complex128]


def numbers(rng, shape, dtype, order="C"):
    x = rng.integers(-30, 30, shape) + 1j * rng.integers(-30, 30, shape)
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype, order=order)


def bytes_of(rng, m, k, n, orders="CF"):
    shapes = zip(((m, k), (k, n)), orders, strict=True)
    a, b = (np.asarray(rng.integers(-128, 128, s, np.int8), order=order) for s, order in shapes)
    return a, b, a.astype(np.int32) @ b.astype(np.int32)


@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("kernel", ["warps", "small hopper", "plain"])
def test_int8_is_exact_past_the_integers_of_float32(rng, force, kernel, orders):
    force(kernel)
    a, b, _ = bytes_of(rng, 20, 1104, 70, orders)
    a[0], b[:, 0] = 127, 127
    a[0, 0] = 126
    assert_array_equal(dk.matmul(a, b), a.astype(np.int32) @ b.astype(np.int32), strict=True)


@pytest.mark.slow
def test_int8_stays_whole_until_a_float_comes(rng):
    a, b, z = bytes_of(rng, 9, 40, 24)
    c, rows = rng.integers(2**28, 2**29, z.shape, np.int32), 2 ** rng.integers(0, 3, 9, np.int32)
    assert_array_equal(
        dk.matmul(a, b, dk.relu, c=c, alpha=3), np.maximum(3 * z + c, 0), strict=True
    )
    scaled = dk.matmul(a, b, a_scale=rows.astype(np.float32), b_scale=0.5)
    assert_array_equal(scaled, np.float32(z * rows[:, None] / 2), strict=True)
    assert_array_equal(
        dk.matmul(a, b, alpha=2**-8, dtype=np.int8), np.rint(z / 256).clip(-128, 127)
    )
    assert dk.matmul(a, b, dk.bias(np.ones(24, np.float32))).dtype == np.float32


def test_int8_in_nvmaths_spelling(rng):
    a, b, z = bytes_of(rng, 9, 40, 24)
    c = rng.integers(2**28, 2**29, z.shape, np.int32)
    options = {"compute_type": nvmath_api.MatmulComputeType.COMPUTE_32I}
    assert_array_equal(nvmath_api.matmul(a, b), z, strict=True)
    assert_array_equal(
        nvmath_api.matmul(a, b, c, alpha=2, beta=1, options=options), 2 * z + c, strict=True
    )


@pytest.mark.parametrize("kernel", ["warps", "small hopper"])
def test_tf32_keeps_ten_bits(rng, force, kernel):
    force(kernel)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((40, 100), (100, 72)))
    expected = a.astype(float) @ b
    error = np.linalg.norm(dk.matmul(a, b, precision="tf32") - expected) / np.linalg.norm(expected)
    assert 1e-5 < error < (4e-4 if dk.uses_gpu() or kernel == "warps" else 1e-3)


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("dtype", WIDE)
def test_the_float64_tensor_cores(rng, force, dtype, orders):
    force("tall doubles" if dtype is np.float32 else "doubles")
    a, b = numbers(rng, (36, 44), dtype, orders[0]), numbers(rng, (44, 67), dtype, orders[1])
    other = small(rng, (36, 67), np.float16)
    assert_array_equal(dk.matmul(a, b, marked(other)), a @ b + other + marks(other.shape))


@pytest.mark.parametrize("kernel", ["plain", "doubles"])
def test_real_by_complex(rng, force, kernel):
    force(kernel)
    a, b = numbers(rng, (9, 20), np.float32), numbers(rng, (20, 14), np.complex64)
    assert_array_equal(dk.matmul(a, b), a @ b, strict=True)
    assert_array_equal(dk.matmul(b.T, a.T.astype(float)), b.T @ a.T.astype(float), strict=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", WIDE[::3])
def test_a_matrix_by_a_few_vectors(rng, kernels, dtype, order):
    matrix, bias = numbers(rng, (1101, 135), dtype, order), numbers(rng, 135, dtype)
    few, batch = numbers(rng, (3, 1101), dtype), numbers(rng, (2, 1101, 1), dtype)
    assert_array_equal(dk.matmul(few, matrix, dk.bias(bias)), few @ matrix + bias)
    assert_array_equal(dk.matmul(matrix.T, batch), matrix.T @ batch)
    assert kernels == ["thin", "thin"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WIDE)
def test_wide_products_are_as_accurate_as_numpys(rng, dtype):
    a, b = (rng.standard_normal((*s, 2)).view(complex)[..., 0] for s in ((515, 3001), (3001, 260)))
    a, b = ((x if np.dtype(dtype).kind == "c" else x.real).astype(dtype) for x in (a, b))
    expected = a.astype(complex) @ b.astype(complex)
    assert_allclose(dk.matmul(a, b), expected, rtol=0, atol=55 * 60 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "a, b, options, message",
    [
        (np.int8, np.float16, {}, "a has dtype int8 and b has dtype float16"),
        (np.uint8, np.uint8, {}, "a must hold floats, complex numbers or int8"),
        (np.float32, np.float32, {"precision": "high"}, "precision must be"),
        (np.float32, np.float32, {"gate": lambda v: v}, "must take two vectors"),
    ],
)
def test_mistakes_are_named(a, b, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dk.matmul(np.ones((4, 4), a), np.ones((4, 4), b), **options)
