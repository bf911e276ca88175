import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

from . import oracle


@pytest.mark.parametrize("format", oracle.ELEMENTS)
def test_ml_dtypes_both_ways_without_a_copy(rng, format):
    q = dk.mx.quantize(rng.normal(size=(40, 6)), format, axis=0)
    data, scales = q.to_numpy()
    assert scales.dtype == ml_dtypes.float8_e8m0fnu
    if format != "e2m1":
        assert_array_equal(data.astype("f") * scales.astype("f").repeat(32, 0)[:40], q.dequantize())
    back = dk.mx.MXArray(data, scales, format, axis=0)
    assert np.shares_memory(back.data, q.data) and np.shares_memory(back.scales, q.scales)
    assert back.scales.dtype == np.uint8
    assert_array_equal(back.dequantize(), q.dequantize())


@pytest.mark.parametrize("format", ["e5m2", "e2m1", "e3m2"])
def test_torch_both_ways_without_a_copy(rng, torch, format):
    x = rng.normal(size=(64, 6)).astype(np.float32)
    expected = dk.mx.quantize(x, format, axis=0).dequantize()
    for place in (np.asarray, torch.tensor, *[cuda.to_device] * dk.uses_gpu()):
        q = dk.mx.quantize(place(x), format, axis=0)
        data, scales = q.to_torch()
        assert scales.dtype == torch.float8_e8m0fnu
        assert str(data.dtype)[6:] == {"e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn_x2"}.get(
            format, "uint8"
        )
        assert_array_equal(dk.mx.MXArray(data, scales, format, axis=0).dequantize().cpu(), expected)
        for part in (data, scales):
            part.view(torch.uint8).zero_()
        assert not any(part.view(np.uint8).any() for part in q.to_numpy())


@pytest.mark.parametrize("format", oracle.ELEMENTS)
@pytest.mark.parametrize(
    "shape, axis, layout",
    [
        ((5, 64), -1, "rows"),
        ((96, 130), 0, "tiled"),
        ((2, 128, 64), -1, "tiled"),
        ((64, 3), 0, "rows"),
    ],
)
def test_torchao_both_ways_without_a_copy(torch, format, shape, axis, layout):
    pytest.importorskip("torchao")
    x = torch.randn(shape, device="cuda" if dk.uses_gpu() else "cpu")
    q = dk.mx.quantize(x, format, layout=layout, axis=axis)
    theirs = q.to_torchao(torch.float32)
    assert theirs.shape == shape and torch.equal(theirs.dequantize(), q.dequantize())
    back = dk.mx.MXArray.from_torchao(theirs)
    assert (
        back.data.data_ptr() == q.data.data_ptr() and back.scales.data_ptr() == q.scales.data_ptr()
    )
    assert torch.equal(back.dequantize(), q.dequantize())
    made = type(theirs).to_mx(
        x.movedim(axis, -1).contiguous(), theirs.elem_dtype, is_swizzled_scales=layout == "tiled"
    )
    assert torch.equal(dk.mx.MXArray.from_torchao(made).dequantize(), made.dequantize())


def test_what_torchao_cannot_hold(torch):
    pytest.importorskip("torchao")
    with pytest.raises(ValueError, match="needs whole blocks"):
        dk.mx.quantize(torch.ones(2, 33)).to_torchao()
    with pytest.raises(ValueError, match="with_layout"):
        dk.mx.quantize(torch.ones(2, 3, 32), layout="tiled").to_torchao()
    with pytest.raises(TypeError, match="must be a torchao MXTensor"):
        dk.mx.MXArray.from_torchao(torch.ones(2))
