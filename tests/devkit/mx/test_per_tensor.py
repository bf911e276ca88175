import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import devkit as dk
from tests.lanewise import assert_same, rounded, wide

from . import oracle
from .test_quantize import by_place


def assert_is_fp8_of(q, x, scale):
    assert q.amax.tolist() == [abs(x).max(initial=0)] and q.scale.tolist() == [scale]
    assert_same(q.data, rounded(wide(x / np.float32(scale)), oracle.ELEMENTS[q.format]))
    assert_same(q.dequantize(), q.data.astype(np.float32) * np.float32(scale))


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("shape", [(70, 96), (3, 5, 37)])
def test_the_scale_maps_amax_to_the_largest_element(rng, format, shape):
    x = rng.normal(size=shape).astype(np.float16)
    largest = np.float32(ml_dtypes.finfo(oracle.ELEMENTS[format]).max)
    q = dk.mx.quantize_per_tensor(x, format)
    assert_is_fp8_of(q, x.astype(np.float32), np.float32(abs(x).max()) / largest)


@pytest.mark.parametrize("scale", [None, 0.0625, np.float32([[0.0625]])])
def test_behind_an_epilog_that_sees_each_element_once(rng, scale):
    x, seen = rng.normal(size=(9, 50)).astype(np.float32), np.zeros((9, 50), np.float32)
    q = dk.mx.quantize_per_tensor(x, scale=scale, epilog=by_place(seen))
    assert (seen == 1).all()
    values = dk.apply(x, by_place(seen))
    assert_is_fp8_of(q, values, abs(values).max() / np.float32(448) if scale is None else 0.0625)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_quotients_beside_every_tie_round_as_a_division_does(rng, format):
    values = np.unique(np.arange(126, dtype=np.uint8).view(oracle.ELEMENTS[format]).astype(float))
    ties = (values[:-3] + values[1:-2]) / 2
    mantissas = [1, 1.0625, 2 - 2.0**-23, 1.5 + 2.0**-23, *rng.uniform(1, 2, 8)]
    for scale in np.outer(mantissas, [1, 2.0**-59, 2.0**-90, 2.0**70]).astype(np.float32).flat:
        near = np.float32(ties * scale).view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]
        x = np.float32([*near.view(np.float32).flat, 0, -0.0, -1e-45]) * np.float32([[1], [-1]])
        assert_is_fp8_of(dk.mx.quantize_per_tensor(x, format, float(scale)), x, scale)


@pytest.mark.parametrize("x, scale", [([0, 0], 1), ([], 1), ([1e-44, 0], 2.0**-126)])
def test_nothing_divides_by_zero(x, scale):
    assert_is_fp8_of(dk.mx.quantize_per_tensor(np.float32(x)), np.float32(x), scale)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows(bad):
    q = dk.mx.quantize_per_tensor(np.float32([1, -bad, 2]))
    assert_same(q.amax, np.float32([bad]))
    assert np.isnan(q.dequantize()).all()


@pytest.mark.parametrize("options", [{"format": "e2m1"}, {"scale": 0}, {"scale": np.ones(2, "f")}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        dk.mx.quantize_per_tensor(np.ones(3), **options)


@pytest.mark.gpu
def test_on_the_device():
    q = dk.mx.quantize_per_tensor(cuda.to_device(np.float32([[-896, 7]] * 5000)))
    assert q.amax[0] == 896 and q.scale[0] == 2 and q.data.dtype == np.uint8
    for top in (8, 4, 2):  # The later calls are replayed.
        assert dk.mx.quantize_per_tensor(cuda.to_device(np.float32([top, 1]))).amax[0] == top
    again = dk.mx.quantize_per_tensor(q.dequantize(), scale=q.scale)
    assert (again.dequantize().copy_to_host() == [-896, 7]).all()
