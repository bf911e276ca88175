"""NVFP4 and block FP8, bit for bit against their definitions in NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

from .oracle import assert_is_float_scaled, float_scaled, tiled

SCHEMES = [("nvfp4", None), ("e4m3", (1, 128)), ("e4m3", (128, 128))]
each_scheme = pytest.mark.parametrize("format, block", SCHEMES)
ON_A_GPU = pytest.mark.gpu


def varied(rng, shape, dtype=np.float32):
    sizes = 2.0 ** rng.integers(-9, 9, (*shape[:-1], 1))
    return (rng.standard_normal(shape) * sizes).astype(dtype)


@each_scheme
def test_a_ragged_array(rng, format, block):
    x = varied(rng, (130, 201))
    x[3] = 0
    assert_is_float_scaled(dk.mx.quantize(x, format, block=block), x, format, block)


@pytest.mark.slow
@pytest.mark.parametrize(
    "format, block", [*SCHEMES, pytest.param("e5m2", (1, 128), marks=ON_A_GPU)]
)
@pytest.mark.parametrize(
    "shape, dtype, axis, view",
    [
        ((2, 128, 256), bfloat16, -1, ...),
        ((140, 70), np.float16, 0, ...),
        pytest.param((3, 300, 1001), bfloat16, -2, np.s_[::-1, 1:, ::2], marks=ON_A_GPU),
        pytest.param((1, 5), np.float64, -1, ..., marks=ON_A_GPU),
        pytest.param((2048, 4096), np.float32, -1, ..., marks=ON_A_GPU),
    ],
)
def test_other_types_axes_and_views(rng, format, block, shape, dtype, axis, view):
    x = varied(rng, shape, dtype)[view]
    assert_is_float_scaled(dk.mx.quantize(x, format, axis=axis, block=block), x, format, block)


@pytest.mark.slow
@each_scheme
def test_an_epilog_sees_each_element_once_and_none_outside(rng, format, block):
    x, bias = varied(rng, (130, 201)), varied(rng, (201,))
    out, sums = dk.mx.zeros_like(x, format, block=block), np.zeros(130, np.float32)
    count = (
        dk.stages.scale(0)
        | dk.bias(np.ones_like(bias))
        | dk.stages.row_sums(sums)
        | dk.stages.scale(x)
    )
    assert dk.mx.quantize(x, epilog=count | dk.bias(bias), out=out) is out
    assert_is_float_scaled(out, x + bias, format, block)
    assert (sums == 201).all()
    q = dk.mx.quantize(x, format, epilog=dk.epilog(lambda v, at: v + 1000), block=block)
    assert_is_float_scaled(q, x + np.float32(1000), format, block)


@each_scheme
def test_zeros_stay_zeros_and_what_is_not_finite_shows(format, block):
    x = np.zeros((130, 201), np.float32)
    assert not dk.mx.quantize(x, format, block=block).dequantize().any()
    for value in np.inf, np.nan:
        x[5, 130] = value
        assert np.isnan(dk.mx.quantize(x, format, block=block).dequantize()[5, 130])


@pytest.mark.slow
def test_nvfp4_with_tiled_scales(rng):
    x = varied(rng, (130, 201))
    q, expected = dk.mx.quantize(x, "nvfp4", layout="tiled"), float_scaled(x, "nvfp4")[1]
    assert_array_equal(q.scales.view(np.uint8), tiled(expected.view(np.uint8)))
    assert_array_equal(q.with_layout("rows").with_layout("tiled").scales, q.scales)
    assert_is_float_scaled(q, x, "nvfp4")


@pytest.mark.slow
@each_scheme
@pytest.mark.parametrize(
    "columns", [40, pytest.param(4096, marks=ON_A_GPU), pytest.param(50257, marks=ON_A_GPU)]
)
def test_as_the_result_of_a_row_operation(rng, format, block, columns):
    x = varied(rng, (9, columns))
    q = dk.rms_norm(x, dtype=dk.mx.DType(format, block=block))
    expected = float_scaled(dk.rms_norm(x), format, block)
    np.testing.assert_allclose(q.scales.astype(float), expected[1].astype(float), rtol=1e-5)
    assert np.isclose(q.dequantize(), expected[2], rtol=1e-5).mean() > 0.999


@pytest.mark.slow
@each_scheme
@pytest.mark.parametrize("lanes", [8, pytest.param(32, marks=ON_A_GPU)])
def test_a_kernel_stores_and_loads(rng, format, block, lanes):
    @cuda.jit(fastmath=True)
    def store(x, q):
        place = cuda.blockIdx.x, cuda.threadIdx.x * lanes
        dk.store(q, place, dk.load(x, place, lanes))

    @cuda.jit
    def load(q, y):
        row, column = cuda.blockIdx.x, cuda.threadIdx.x * lanes
        dk.store(y, (row, column), dk.load(q, (row, column + 3), lanes))

    x = varied(rng, (3, 201))
    model, q = dk.mx.quantize(x, format, block=block), dk.mx.zeros_like(x, format, block=block)
    given = "tensor_scale" if format == "nvfp4" else "scales" if block[0] > 1 else None
    if given:
        assert (getattr(q, given) == 1).all()
        getattr(q, given)[...] = getattr(model, given)
    dk.launch(store, 3, 32, x, q)
    assert_is_float_scaled(q, x, format, block)
    dk.launch(load, 3, 32, q, y := np.ones_like(x))
    assert_array_equal(y, np.pad(model.dequantize()[:, 3:], [(0, 0), (0, 3)]))


def test_square_blocks_follow_the_order_of_memory(rng):
    x = varied(rng, (130, 201))
    q = dk.mx.quantize(x.T, block=(128, 128))
    assert q.axis == -2
    assert_is_float_scaled(q.T, x, "e4m3", (128, 128))
    assert_is_float_scaled(dk.mx.quantize(x.T, block=(128, 1)).T, x, "e4m3", (1, 128))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"block": (64, 64)}, r"block must be \(1, 32\) or \(1, 128\) or \(128, 128\)"),
        ({"block": 128}, "two integers"),
        ({"format": "e2m1", "block": (1, 128)}, "for e2m1"),
        ({"block": (1, 128), "layout": "tiled"}, "always 'rows'"),
        ({"format": "nvfp4", "rounding": "floor"}, "only the MX formats"),
        ({"block": (128, 128), "axis": 0}, "last two axes"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ValueError, match=message):
        dk.mx.quantize(np.ones((2, 2, 32), np.float32), **options)
