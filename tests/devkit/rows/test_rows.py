import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.devkit.mx.oracle import assert_is_mx_of
from tests.devkit.mx.test_quantize import by_place
from tests.lanewise import wide


def rms_norm(h, eps=1e-6):
    return h / np.sqrt((h * h).mean(-1, keepdims=True) + eps)


def layer_norm(h, eps=1e-5):
    return rms_norm(h - h.mean(-1, keepdims=True), eps)


def softmax(h):
    powers = np.exp(h - h.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


PAIRS = [(dk.rms_norm, rms_norm), (dk.layer_norm, layer_norm), (dk.softmax, softmax)]
SHAPES = [
    (5, 1),
    (70, 7),
    (9, 64),
    (3, 200),
    (3, 1024),
    (2, 1031),
    (2, 4096),
    (1, 32776),
    (3, 33001),
]


@pytest.mark.parametrize("ours, reference", PAIRS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rows_of_any_length(rng, ours, reference, shape):
    x = rng.normal(-3, 2, shape).astype(np.float16)
    assert_allclose(
        ours(x, dtype=np.float32),
        reference(wide(x)),
        rtol=1e-5,
        atol=2e-6 / shape[1] ** (ours is dk.softmax),
    )


@pytest.mark.parametrize("ours, reference", PAIRS)
def test_float64_and_other_ranks_and_views(rng, ours, reference):
    x = rng.normal(size=(2, 40, 3)).transpose(0, 2, 1)[:, ::-1]
    result = ours(x)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    assert_allclose(result, reference(x), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("columns", [96, 77, 32801])
@pytest.mark.parametrize("ours, reference", PAIRS[:2])
def test_residual_weight_and_bias_in_place(rng, ours, reference, columns):
    x, residual = rng.normal(size=(2, 2, columns)).astype(np.float32)
    affine = rng.normal(size=(1 + (ours is dk.layer_norm), columns)).astype(bfloat16)
    h = x + residual
    expected = reference(wide(h), 0.25) * wide(affine[0]) + wide(affine[1:]).sum(0)
    assert ours(x, *affine, eps=0.25, residual=residual, residual_out=residual, out=x) is x
    assert_array_equal(residual, h)
    assert_allclose(x, expected, rtol=1e-5, atol=2e-6)


def test_a_large_mean_does_not_cancel_the_variance(rng):
    x = (4096 + rng.integers(-4, 5, (2, 512))).astype(np.float32)
    assert_allclose(dk.layer_norm(x), layer_norm(wide(x)), atol=1e-5)


def test_softmax_at_the_extremes():
    x = np.float32(
        [[1e30, 1e30, 0], [-np.inf, 0, -np.inf], [-1e30] * 3, [0, np.nan, 1], [-np.inf] * 3]
    )
    assert_allclose(dk.softmax(x), [[0.5, 0.5, 0], [0, 1, 0], [1 / 3] * 3, *[[np.nan] * 3] * 2])


def exact_rows(rng, shape):
    """Their sums of squares are exact, so they do not depend on how threads share a row."""
    return rng.integers(-8, 9, shape).astype(bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["rows", "tiled"])
@settings(max_examples=12)
@given(shape=st.sampled_from([(130, 5), (2, 33), (3, 96), (3, 2880), (2, 1100), (1, 32801)]))
def test_ending_in_mx_rounds_once_and_writes_the_padding(layout, shape):
    rng = np.random.default_rng(0)
    x, weight = exact_rows(rng, shape), rng.normal(size=shape[-1]).astype(bfloat16)
    out = dk.mx.zeros_like(x, layout=layout)
    out.scales[:] = 0x55
    assert dk.rms_norm(x, weight, out=out) is out
    assert_is_mx_of(out, dk.rms_norm(x, weight, dtype=np.float32))


def test_an_epilog_sees_each_element_once_before_mx(rng):
    x, seen = exact_rows(rng, (2, 3, 45)), np.zeros((2, 3, 45), np.float32)
    q = dk.rms_norm(x, epilog=by_place(seen), dtype=dk.mx.DType("e2m1", "floor", "tiled"))
    assert (seen == 1).all()
    expected = dk.apply(dk.rms_norm(x, dtype=np.float32), by_place(seen))
    assert_is_mx_of(q, expected, "floor")


@pytest.mark.parametrize("ours, reference", PAIRS[1:])
def test_the_others_end_in_mx_too(rng, ours, reference):
    x = rng.normal(size=(3, 160)).astype(bfloat16)
    values = ours(x, dtype=dk.mx.DType()).dequantize()
    assert_allclose(values, reference(wide(x)), rtol=2**-4, atol=1e-4)


def test_swiglu(rng):
    gate, up = np.split(rng.normal(size=(3, 128)).astype(bfloat16), 2, -1)
    values = dk.swiglu(gate, up, epilog=dk.relu, dtype=np.float32)
    expected = np.maximum(wide(gate) / (1 + np.exp(-wide(gate))) * wide(up), 0)
    assert_allclose(values, expected, rtol=1e-5, atol=2e-6)
    assert_is_mx_of(dk.swiglu(gate, up, epilog=dk.relu, dtype=dk.mx.DType(layout="tiled")), values)
    assert dk.swiglu(gate, up).dtype == bfloat16


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_arrays(shape):
    x = np.zeros(shape, np.float32)
    assert dk.softmax(x).shape == dk.layer_norm(x, dtype=dk.mx.DType(layout="tiled")).shape == shape


X = np.ones((4, 8), np.float32)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (
            lambda: dk.rms_norm(X, X[0, :3]),
            ValueError,
            r"weight has shape \(3,\), and must .*\(8,\)",
        ),
        (lambda: dk.layer_norm(X, residual=X[:1]), ValueError, "residual has shape"),
        (lambda: dk.rms_norm(X, residual_out=X), ValueError, "needs a residual"),
        (lambda: dk.rms_norm(X, residual=X, residual_out=X, out=X), ValueError, "both are written"),
        (lambda: dk.rms_norm(X, X[0], out=X), ValueError, "out overlaps weight"),
        (lambda: dk.rms_norm(X, eps=-1), ValueError, "eps must be"),
        (lambda: dk.softmax(X.astype(int)), TypeError, "x must hold floats"),
        (lambda: dk.softmax(X[0, 0, ...]), ValueError, "at least one axis"),
        (lambda: dk.softmax(X, out=X[:2]), ValueError, "out has shape"),
        (lambda: dk.softmax(X, out=X, dtype=dk.mx.DType()), TypeError, "out must be an MXArray"),
        (lambda: dk.softmax(X, dtype=dk.mx.DType(rounding="stochastic")), ValueError, "stochastic"),
        (lambda: dk.swiglu(X, X[0]), ValueError, r"up has shape \(8,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert (X == 1).all()


@pytest.mark.gpu
def test_repeated_calls_on_new_arrays_and_into_old_ones(rng):
    out, sums = cuda.device_array((2, 70000, 24), np.float32)
    for _ in range(3):
        x, residual = hosts = rng.normal(size=(2, 70000, 24)).astype(np.float32)
        on_gpu = list(map(cuda.to_device, hosts))
        for _ in range(2):
            dk.layer_norm(on_gpu[0], residual=on_gpu[1], residual_out=sums, out=out)
        assert_allclose(out.copy_to_host(), layer_norm(wide(x + residual)), rtol=1e-5, atol=2e-6)
        assert_array_equal(sums.copy_to_host(), x + residual)
        assert_allclose(dk.softmax(on_gpu[1]).copy_to_host(), softmax(wide(residual)), rtol=1e-5)
