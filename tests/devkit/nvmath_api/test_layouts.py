import numpy as np
import pytest
from numpy.testing import assert_array_equal

from devkit.nvmath_api import MatmulEpilog, matmul
from tests.devkit.gemm.test_kernels import small


@pytest.mark.parametrize(
    "a_order, c_order, epilog, expected",
    [
        ("C", None, None, "C"),
        ("F", None, None, "F"),
        ("C", "F", None, "F"),
        ("F", "C", None, "C"),
        ("C", None, MatmulEpilog.RELU, "F"),
    ],
)
def test_the_result_follows_the_epilog_then_c_then_a(rng, a_order, c_order, epilog, expected):
    a, b, c = (abs(small(rng, shape, np.float32)) for shape in [(5, 7), (7, 6), (5, 6)])
    added = {"c": c.copy(c_order), "beta": 1} if c_order else {}
    result = matmul(a.copy(a_order), b, epilog=epilog, **added)
    assert_array_equal(result, a @ b + c * bool(added))
    assert result.strides == c.copy(expected).strides


def test_results_keep_the_order_of_the_batch_axes(rng):
    a, b = small(rng, (3, 2, 8, 7), np.float32).swapaxes(0, 1), small(rng, (7, 6), np.float32)
    plain = matmul(a, b)
    assert_array_equal(plain, a @ b)
    assert plain.swapaxes(0, 1).flags.c_contiguous
    result, outputs = matmul(a, b, epilog=MatmulEpilog.BGRADA)
    assert_array_equal(result, a @ b)
    assert_array_equal(outputs["bgrada"], a.sum(-1, keepdims=True))
    assert all(x.transpose(1, 0, 3, 2).flags.c_contiguous for x in (result, outputs["bgrada"]))


@pytest.mark.parametrize("a_shape, b_shape", [((7,), (7,)), ((7,), (2, 7, 3)), ((2, 3, 7), (7,))])
def test_a_vectors_axis_is_dropped(rng, a_shape, b_shape):
    a, b = small(rng, a_shape, np.float32), small(rng, b_shape, np.float32)
    assert_array_equal(matmul(a, b), np.asarray(a @ b), strict=True)


@pytest.mark.parametrize("m, k", [(0, 4), (3, 0)])
def test_empty_extents(m, k):
    a, b = np.ones((m, k), np.float32), np.ones((k, 5), np.float32)
    result, outputs = matmul(a, b, epilog=MatmulEpilog.BGRADB)
    assert_array_equal(result, a @ b, strict=True)
    assert_array_equal(outputs["bgradb"], b.sum(0))


@pytest.mark.parametrize("epilog", [MatmulEpilog.RELU, None])
@pytest.mark.parametrize("order", "FC")
def test_inplace_takes_c_in_either_order(rng, order, epilog):
    a, b, c = (abs(small(rng, shape, np.float32)) for shape in [(2, 5, 7), (7, 6), (2, 5, 6)])
    c, expected = c.copy() if order == "C" else c.swapaxes(1, 2).copy().swapaxes(1, 2), a @ b + c
    assert matmul(a, b, c, beta=1, epilog=epilog, options={"inplace": True}) is c
    assert_array_equal(c, expected)
