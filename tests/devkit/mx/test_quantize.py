import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.runtime import arrays
from tests.lanewise import assert_same, varied, wide

from . import oracle


def assert_is_mx_of(q, x, rounding="rceil"):
    elements, scales = oracle.quantized(x, q.format, rounding)
    assert_array_equal(q.scales, oracle.tiled(scales) if q.layout == "tiled" else scales)
    assert_same(q.data, elements)
    with np.errstate(over="ignore"):
        values = (wide(elements) * oracle.per_element(scales, x.shape[-1])).astype(np.float32)
    assert_same(q.dequantize(), values)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_blocks_of_every_magnitude(rng, format, rounding):
    amax = np.ldexp(np.float32([[1], [1.75], [1.171875]]), np.arange(-149, 128)).ravel()
    amax = np.concatenate(
        [amax, np.nextafter(amax, np.inf), np.nextafter(amax, 0), [0, np.inf, np.nan]]
    )
    x = rng.uniform(-1, 1, (len(amax), 64)).astype(np.float32)
    x[np.arange(len(amax)), rng.integers(0, 32, len(amax))] = 1
    x[:, :32] *= amax.astype(np.float32)[:, None]
    assert_is_mx_of(dk.mx.quantize(x, format, rounding), x, rounding)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64, oracle.ELEMENTS["e5m2"]])
def test_each_input_dtype(rng, dtype):
    x = np.concatenate(
        [varied(dtype, rng).reshape(-1, 128), rng.normal(size=(9, 128)).astype(dtype)]
    )
    assert_is_mx_of(dk.mx.quantize(x), x)


@pytest.mark.parametrize("layout", ["rows", "tiled"])
@given(
    batch=st.sampled_from([(), (1,), (3,), (129,), (2, 5), (3, 2, 3)]),
    columns=st.sampled_from([1, 15, 17, 32, 33, 48, 128, 129, 200]),
    start=st.integers(0, 1),
)
def test_any_shape(layout, batch, columns, start):
    x = np.random.default_rng(columns).normal(size=(*batch, columns + start)).astype(np.float16)
    assert_is_mx_of(dk.mx.quantize(x[..., start:], layout=layout), x[..., start:])


def test_padding_is_written_into_a_dirty_buffer(rng, monkeypatch):
    def dirty(like, shape, format):
        return arrays.require("", np.full(shape, 0x55, np.uint8).view(format.dtype))

    x = rng.normal(size=(2, 3, 2880)).astype(np.float32)
    monkeypatch.setattr(arrays, "empty_beside", dirty)
    q = dk.mx.quantize(x, layout="tiled", epilog=dk.bias(np.ones(2880, "f")) | dk.sigmoid)
    assert np.count_nonzero(q.scales) == 2 * 3 * 90 and q.scales.size == 2 * 128 * 92
    assert 0x55 not in q.scales


@pytest.mark.parametrize("shape, scales", [((0, 64), (0, 2)), ((3, 0), (3, 0)), ((0,), (0,))])
def test_empty_arrays(shape, scales):
    for layout, expected in (("rows", scales), ("tiled", (0,))):
        q = dk.mx.quantize(np.zeros(shape, np.float32), layout=layout)
        assert (q.shape, q.scales.shape, q.dequantize().shape) == (shape, expected, shape)


def test_an_epilog_is_fused_without_rounding(rng):
    x, b = rng.normal(size=(5, 70)).astype(bfloat16), rng.normal(size=70).astype(bfloat16)
    epilog = dk.bias(b) | dk.gelu
    assert_is_mx_of(dk.mx.quantize(x, epilog=epilog), dk.apply(x, epilog, dtype=np.float32))


@pytest.mark.parametrize("lanes", [2, 8, 32])
def test_a_users_kernel_writes_the_same(rng, lanes):
    @cuda.jit
    def kernel(x, data, scales):
        row, column = cuda.blockIdx.y, cuda.grid(1) * lanes
        elements, byte = dk.mx.quantize_block(
            dk.load(x, (row, column), lanes), "e5m2", rounding="floor"
        )
        dk.store(data, (row, column), elements)
        if column % 32 == 0 and column < x.shape[1]:
            scales[dk.mx.tiled_offset(row, column, x.shape[1])] = byte

    x = rng.normal(size=(3, 150)).astype(bfloat16)
    data, scales = (
        np.zeros(x.shape, oracle.ELEMENTS["e5m2"]),
        np.zeros(dk.mx.tiled_size(x.shape), "B"),
    )
    dk.launch(kernel, (3, 3), 32, x, data, scales)
    assert_is_mx_of(dk.mx.MXArray(data, scales, "e5m2", "tiled"), x, "floor")


def test_scale_bytes_decode():
    @cuda.jit
    def kernel(out):
        out[cuda.grid(1)] = dk.mx.decode_scale(np.uint8(cuda.grid(1)))

    out = np.zeros(256, np.float32)
    dk.launch(kernel, 1, 256, out)
    assert_array_equal(out, [*(2.0 ** np.arange(-127, 128)), np.nan])


def test_offsets_on_the_host(rng):
    scales = rng.integers(0, 255, (130, 5), np.uint8)
    rows, blocks = np.indices(scales.shape)
    assert_array_equal(oracle.tiled(scales)[dk.mx.tiled_offset(rows, blocks * 32, 150)], scales)


def test_bad_input():
    x = np.ones((2, 32), np.float32)
    with pytest.raises(ValueError, match="axis must be the last"):
        dk.mx.quantize(x, axis=0)
    with pytest.raises(TypeError, match="must hold floats, and its values are int32"):
        dk.mx.quantize(x.astype(np.int32))
    with pytest.raises(ValueError, match="at least one axis"):
        dk.mx.quantize(np.array(1.0))
    with pytest.raises(ValueError, match="bias has 5"):
        dk.mx.quantize(x, epilog=dk.bias(np.ones(5)))
    with pytest.raises(ValueError, match=r"layout 'tiled' needs \(512,\)"):
        dk.mx.MXArray(np.zeros((2, 32), "B"), np.zeros(2, "B"), layout="tiled")


@pytest.mark.gpu
def test_each_kind_of_device_array(rng, torch, cupy):
    x = rng.normal(size=(130, 256)).astype(np.float16)
    expected = dk.mx.quantize(x, layout="tiled")
    kinds = [
        (cuda.to_device, np.uint8),
        (cupy.asarray, np.uint8),
        (lambda a: torch.tensor(a).cuda(), torch.float8_e4m3fn),
    ]
    for place, dtype in kinds:
        q = dk.mx.quantize(place(x), layout="tiled")
        assert q.data.dtype == dtype and type(q.scales) is type(place(x))
        assert_array_equal(cupy.asarray(q.scales).get(), expected.scales)
        assert_array_equal(cupy.asarray(q.dequantize()).get(), expected.dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**32 + 4096,), (2**17 + 1, 2**15)])
def test_more_than_two_to_the_32_elements(torch, shape):
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x.view(-1)[-32:] = 448
    dk.apply(x, dk.relu6, out=x)
    q = dk.mx.quantize(x)
    assert q.scales.view(-1)[-2:].tolist() == [0, 121] and q.scales.count_nonzero() == 1
    assert q.data.view(-1)[-33:].float().tolist() == [0] + [384] * 32
