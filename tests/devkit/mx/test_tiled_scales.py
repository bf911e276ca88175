import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

from . import oracle

E4M3 = oracle.ELEMENTS["e4m3"]


def varied_blocks(rng, shape):
    return (rng.normal(size=shape) * 2.0 ** rng.integers(-20, 20, shape)).astype(np.float32)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("shape", [(130, 70), (2, 3, 33, 129), (1, 40), (40, 1), (1, 1)])
def test_offsets_find_each_elements_scale_at_any_extent(rng, shape, axis):
    x = varied_blocks(rng, shape)
    q = dk.mx.quantize(x, layout="tiled", axis=axis)
    offsets = dk.mx.get_mxfp8_scale_offset(q.data, np.indices(shape, np.uint8, sparse=True))
    by_rows = q.with_layout("rows").scales.repeat(32, axis).take(range(shape[axis]), axis)
    assert_array_equal(q.scales[offsets], by_rows)
    last = tuple(n - 1 for n in shape)
    assert type(found := dk.mx.get_mxfp8_scale_offset(q.data, last)) is int
    assert found == offsets[last]
    assert dk.mx.create_mxfp8_scale(q.data, 0).shape == q.scales.shape
    assert_array_equal(dk.mx.apply_mxfp8_scale(q.data, q.scales), q.dequantize(), strict=True)


@pytest.mark.parametrize("format", oracle.ELEMENTS)
def test_apply_is_dequantize_in_every_format(rng, format):
    q = dk.mx.quantize(varied_blocks(rng, (3, 45)), format, layout="tiled")
    assert_array_equal(dk.mx.apply_mxfp8_scale(q.data, q.scales), q.dequantize())
    if format != "e2m1":
        codes, (typed, scales) = q.data.view(np.uint8).copy(), q.to_numpy()
        assert_array_equal(dk.mx.apply_mxfp8_scale(codes, q.scales, format), q.dequantize())
        assert_array_equal(dk.mx.apply_mxfp8_scale(typed, scales), q.dequantize())


def test_a_permuted_batch_goes_in_memorys_order(rng):
    q = dk.mx.quantize(varied_blocks(rng, (2, 3, 4, 2, 32)), layout="tiled")
    order = 2, 0, 1, 3, 4
    x = q.data.transpose(order)
    assert dk.mx.get_mxfp8_scale_offset(x, (3, 1, 0, 0, 0)) == (1 * 12 + 3) * 512
    assert_array_equal(dk.mx.apply_mxfp8_scale(x, q.scales), q.dequantize().transpose(order))


@pytest.mark.parametrize("exponent", [-127, 0, 127, 128])
def test_one_scale_for_all_of_any_float_array(exponent):
    x = np.full((2, 5, 40), 1.5, np.float16)
    x.flags.writeable = False
    scale = dk.mx.create_mxfp8_scale(x, exponent)
    expected = np.nan if exponent == 128 else 1.5 * 2.0**exponent
    assert_array_equal(dk.mx.apply_mxfp8_scale(x, scale), np.full(x.shape, expected))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_inverting_leaves_its_input_alone(dtype):
    scale = np.uint8([[0, 1, 127], [200, 254, 255]]).view(dtype)
    inverse = dk.mx.invert_mxfp8_scale(scale)
    assert inverse.dtype == dtype and inverse.view("B").tolist() == [[254, 253, 127], [54, 0, 255]]
    assert scale.view("B")[1, 2] == 255


X, SCALE = np.zeros((2, 40), E4M3), np.zeros(512, np.uint8)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: dk.mx.create_mxfp8_scale(X, -128), ValueError, r"in \[-127, 128\], not -128"),
        (lambda: dk.mx.create_mxfp8_scale(X, 1.5), ValueError, "must be an integer"),
        (lambda: dk.mx.apply_mxfp8_scale(X, SCALE[:3]), ValueError, r"\(3,\).* needs \(512,\)"),
        (lambda: dk.mx.apply_mxfp8_scale(X, SCALE.astype("f")), TypeError, "must be uint8"),
        (lambda: dk.mx.apply_mxfp8_scale(X.view("b"), SCALE), TypeError, "floats or uint8"),
        (lambda: dk.mx.apply_mxfp8_scale(X, SCALE, "e5m2"), ValueError, "format is 'e5m2'"),
        (lambda: dk.mx.invert_mxfp8_scale(X), TypeError, "must be uint8"),
        (lambda: dk.mx.get_mxfp8_scale_offset(X, (1,)), ValueError, "1 entries, and x has 2"),
        (lambda: dk.mx.get_mxfp8_scale_offset(X, (0, [3, 40])), IndexError, "40 is outside axis 1"),
        (lambda: dk.mx.get_mxfp8_scale_offset(X, (-1, 0)), IndexError, "-1 is outside axis 0"),
        (lambda: dk.mx.get_mxfp8_scale_offset(X, (0.5, 0)), TypeError, "must hold integers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_it_agrees_with_nvmath(torch):
    theirs = pytest.importorskip("nvmath.linalg.advanced.helpers.matmul")
    if not hasattr(theirs, "get_mxfp8_scale_offset"):
        pytest.skip("needs nvmath-python 0.5")
    device = "cuda" if dk.uses_gpu() else "cpu"
    whole = torch.randn(2, 3, 128, 256, device=device).to(torch.float8_e4m3fn)
    for x in (whole, whole.mT, whole.transpose(0, 1), whole[0, 0]):
        index = torch.meshgrid(*(torch.arange(n) for n in x.shape), indexing="ij")
        scale = torch.randint(100, 150, (x.numel() // 32,), dtype=torch.uint8, device=device)
        for name, args in [
            ("create_mxfp8_scale", (x, -3)),
            ("invert_mxfp8_scale", (scale,)),
            ("get_mxfp8_scale_offset", (x, index)),
            ("apply_mxfp8_scale", (x, scale)),
        ]:
            assert torch.equal(getattr(dk.mx, name)(*args), getattr(theirs, name)(*args)), name


@pytest.mark.gpu
def test_each_kind_of_device_array(torch, cupy):
    stream, rows = cupy.cuda.Stream(non_blocking=True), np.arange(130)
    for place in (cuda.to_device, cupy.asarray, lambda a: torch.tensor(a).cuda()):
        x = place(np.full((130, 40), 0x38, np.uint8))
        scale = dk.mx.invert_mxfp8_scale(dk.mx.create_mxfp8_scale(x, 3, stream))
        values = dk.mx.apply_mxfp8_scale(x, scale)
        offsets = dk.mx.get_mxfp8_scale_offset(x, (place(rows), 33))
        assert type(scale) is type(values) is type(offsets) is type(x)
        assert (cupy.asarray(values) == 1 / 8).all()
        assert_array_equal(cupy.asarray(offsets).get(), dk.mx.tiled_offset(rows, 33, 40))
