import re

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from numba import cuda

import devkit as dk


@cuda.jit
def double(x):
    x[cuda.threadIdx.x, 1] *= 2


def test_a_view_shares_memory_and_each_element_is_one_access():
    base = np.ones((4, 16), np.float32)
    view = dk.view(base[::2, 4:12], dk.float32x4)
    dk.launch(double, 1, 2, view)
    assert view.shape == (2, 2) and (base[::2, 8:12] == 2).all() and base.sum() == 72
    ptx = dk.summary(double, view).ptx
    assert re.findall(r"\b(ld|st)\.(?!param)(?:global\.)?(\w+)", ptx) == [
        ("ld", "v4"),
        ("st", "v4"),
    ]


@pytest.mark.parametrize(
    "array, dtype, shape",
    [
        (np.zeros(3, dk.np_float16x4), dk.half2, (6,)),
        (np.zeros(3, dk.np_float16x2), dk.complex32_type, (3,)),
        (np.zeros(8, np.complex64)[::2], dk.float32x2, (4,)),
        (np.zeros((2, 32), np.uint8), dk.float8_e4m3fnx16, (2, 2)),
        (np.zeros(5, np.uint8), float8_e4m3fn, (5,)),
        (np.zeros((0, 4)), dk.complex128, (0, 2)),
    ],
)
def test_what_can_be_viewed(array, dtype, shape):
    assert dk.view(array, dtype).shape == shape


@pytest.mark.parametrize(
    "message, select",
    [
        ("aligned to 16 bytes, and it starts 4 bytes past", lambda x: x[0, 1:5]),
        (r"aligned to 16 bytes, and its strides are \(40, 16\)", lambda x: x[:, :4]),
        ("needs a contiguous last axis", lambda x: x[0, :8:2]),
        ("10 float32 is no whole number", lambda x: x),
        ("needs an array of float32 or of bytes, not int32", lambda x: x.view(np.int32)),
    ],
)
def test_a_refusal_gives_the_reason(message, select):
    with pytest.raises(ValueError, match=message):
        dk.view(select(np.zeros((3, 10), np.float32)), dk.float32x4)


def test_torchs_complex32_and_fp8_on_the_host(torch):
    z = torch.tensor([[1, 2j]]).to(torch.complex32)
    dk.launch(double, 1, 1, z)
    assert dk.apply(z, dk.bias(z[0].clone())).to(torch.complex64).tolist() == [[2, 8j]]
    fp8 = torch.ones(1, 8).to(torch.float8_e5m2)
    dk.launch(double, 1, 1, dk.view(fp8, dk.float8_e5m2x4))
    assert fp8.float().tolist() == [[1] * 4 + [2] * 4]


@pytest.mark.gpu
def test_each_kind_of_device_array_in_both_launches(torch, cupy):
    ones = np.ones((1, 16), np.float16)
    for x in (cuda.to_device(ones), cupy.asarray(ones), torch.tensor(ones).cuda(), ones):
        for _ in range(2):
            dk.launch(double, 1, 1, dk.view(x, dk.float16x8))
        double[1, 1](dk.view(x, dk.float16x8))
        assert cupy.asarray(x).tolist() == [[1] * 8 + [8] * 8]
    for dtype in (torch.complex32, torch.float8_e4m3fn):
        x = torch.ones(1, 2, device="cuda").to(dtype)
        double[1, 1](dk.view(x))
        dk.launch(double, 1, 1, x)
        assert x.to(torch.complex64).tolist() == [[1, 4]]
