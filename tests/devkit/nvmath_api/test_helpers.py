import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.nvmath_api.helpers import matmul as helpers


@pytest.mark.parametrize("axis", [-1, -2])
def test_mxfp8_scales_agree_with_devkits_own_layouts(torch, axis):
    x = torch.randn(2, 128, 256) * 2.0 ** torch.randint(-9, 9, (2, 128, 1))
    rows = dk.mx.quantize(x, axis=axis)
    tiled = rows.with_layout("tiled")
    assert torch.equal(helpers.to_block_scale(rows.scales, tiled.data, "MXFP8"), tiled.scales)
    expanded = helpers.expand_block_scale(tiled.scales, tuple(x.shape), "MXFP8", axis=axis)
    assert torch.equal(expanded, rows.scales.repeat_interleave(32, axis))
    offset = helpers.get_block_scale_offset((1, 3, 2), tiled.data, helpers.BlockScalingFormat.MXFP8)
    assert tiled.scales[offset] == rows.scales[1, 3, 2]
    values = helpers.apply_mxfp8_scale(tiled.data, tiled.scales, torch.float32)
    assert torch.equal(values, rows.dequantize())


def test_nvfp4_scales_cover_sixteen_elements_of_a_packed_operand(torch):
    operand = helpers.quantize_to_fp4(torch.zeros(256, 128), -1)
    scales = torch.rand(256, 8).to(torch.float8_e4m3fn)
    out = scales.new_empty(2048)
    assert helpers.to_block_scale(scales, operand, "NVFP4", out=out) is out
    assert helpers.get_block_scale_offset((128 + 33, 5), operand, "NVFP4") == 3 * 512 + 16 + 4 + 1
    expanded = helpers.expand_block_scale(out, operand, "NVFP4", output_dtype=torch.float32)
    assert torch.equal(expanded, scales.float().repeat_interleave(16, -1))


@pytest.mark.parametrize("exponent, name", [(15, "float16"), (-15, "float32"), (-127, "float64")])
def test_the_smallest_dtype_holds_every_value(torch, exponent, name):
    x = torch.ones(128, 128).to(torch.float8_e4m3fn)
    scales = helpers.create_mxfp8_scale(x, exponent)
    values = helpers.apply_mxfp8_scale(x, scales)
    assert values.dtype == getattr(torch, name) and (values == 2.0**exponent).all()
    if name != "float16":
        with pytest.raises(ValueError, match=f"need {name}"):
            helpers.apply_mxfp8_scale(x, scales, torch.float16)


@pytest.mark.parametrize("axis", [-1, -2])
def test_fp4_rounds_as_ml_dtypes_does(torch, rng, axis):
    x = rng.uniform(-8, 8, (3, 6, 10)).astype(np.float32)
    packed = helpers.quantize_to_fp4(torch.from_numpy(x), axis)
    values = helpers.unpack_fp4(packed, axis)
    assert packed.stride(axis) == values.stride(axis) == 1
    assert_array_equal(values, x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32))


def test_fp4_ties_go_towards_zero_and_the_earlier_element_lies_low(torch):
    packed = helpers.quantize_to_fp4(torch.tensor([0.75, -3.5]), -1)
    assert packed.view(torch.uint8).tolist() == [0xD1]


def test_refusals(torch):
    scales, x = torch.zeros(512, dtype=torch.uint8), torch.zeros(128, 128).to(torch.float8_e5m2)
    for error, message, call in [
        (TypeError, "torch.Tensor", lambda: helpers.unpack_fp4(np.zeros(4), -1)),
        (ValueError, "even extent", lambda: helpers.quantize_to_fp4(torch.zeros(3), -1)),
        (ValueError, "multiple of 128", lambda: helpers.apply_mxfp8_scale(x[1:], scales)),
        (ValueError, "512 elements", lambda: helpers.apply_mxfp8_scale(x, scales[1:])),
        (TypeError, "dtype uint8", lambda: helpers.apply_mxfp8_scale(x, scales.char())),
        (ValueError, "cannot have", lambda: helpers.expand_block_scale(scales, x, "NVFP4")),
        (ValueError, "axis must", lambda: helpers.to_block_scale(scales, (128, 128), "MXFP8")),
    ]:
        with pytest.raises(error, match=message):
            call()
