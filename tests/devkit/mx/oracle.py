"""The MX rules in NumPy."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

from tests.lanewise import assert_same, rounded, wide

ELEMENTS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def scale_bytes(amax, format, rounding):
    largest = np.float32(ml_dtypes.finfo(ELEMENTS[format]).max)
    with np.errstate(all="ignore"):
        if rounding == "floor":
            exponent = np.frexp(amax)[1] - np.frexp(largest)[1]
            exponent[amax == 0] = -127
        else:
            exponent = np.ceil(np.log2((amax / largest).astype(np.float64)))
        return np.where(np.isfinite(amax), np.clip(exponent, -127, 127) + 127, 255).astype(np.uint8)


def quantized(x, format="e4m3", rounding="rceil"):
    """The elements and the scales by rows."""
    with np.errstate(all="ignore"):
        x = x.astype(np.float32)
        amax = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], 32), axis=-1)
        scales = scale_bytes(amax, format, rounding)
        largest = float(ml_dtypes.finfo(ELEMENTS[format]).max)
        scaled = np.clip(x / per_element(scales, x.shape[-1]), -largest, largest)
        if format not in ("e4m3", "e5m2"):  # which have no NaN
            scaled = np.nan_to_num(scaled)
        return rounded(scaled, ELEMENTS[format]), scales


def per_element(scales, columns):
    values = np.where(scales == 255, np.nan, 2.0 ** (scales.astype(int) - 127))
    return values.repeat(32, -1)[..., :columns]


def tiled(scales):
    matrices = scales.reshape(-1, *np.atleast_2d(scales).shape[-2:])
    _, rows, blocks = matrices.shape
    padded = np.pad(matrices, [(0, 0), (0, -rows % 128), (0, -blocks % 4)])
    return padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel()


def packed(elements):
    codes = np.pad(
        elements.view(np.uint8), [(0, 0)] * (elements.ndim - 1) + [(0, elements.shape[-1] % 2)]
    )
    return codes[..., ::2] | codes[..., 1::2] << 4


def assert_is_mx_of(q, x, rounding="rceil"):
    """Elements, scales and values, bit for bit."""
    assert q.shape == x.shape and (q.data.strides[q.axis] == 1 or q.data.shape[q.axis] < 2)

    def last(array):
        return np.moveaxis(array, q.axis, -1)

    elements, scales = quantized(last(x), q.format, rounding)
    if q.layout == "tiled":
        assert_array_equal(q.scales, tiled(scales), strict=True)
    else:
        assert_array_equal(last(q.scales), scales, strict=True)
    if q.format == "e2m1":
        assert_array_equal(last(q.data), packed(elements), strict=True)
    else:
        assert_same(last(q.data).view(elements.dtype), elements)
    with np.errstate(over="ignore"):
        values = (wide(elements) * per_element(scales, q.length)).astype(np.float32)
    assert_same(last(q.dequantize()), values)


def block_amax(x, block):
    """The amax of each block of the last two axes, and a function that spreads such an array."""
    amax = np.abs(x)
    for axis, size in zip((-2, -1), block, strict=True):
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], size), axis=axis)
    rows, columns = x.shape[-2:]
    return amax, lambda a: a.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns]


def float_scaled(x, format, block=None):
    """NVFP4 or block FP8: the data as bytes, the scales, and the values."""
    x, f32 = x.astype(np.float32), np.float32
    amax, spread = block_amax(x, block or (1, 16))
    if block:
        scales = amax / f32(ml_dtypes.finfo(ELEMENTS[format]).max)
        elements = rounded(x / spread(np.where(scales > 0, scales, f32(1))), ELEMENTS[format])
        return elements.view(np.uint8), scales, elements.astype(f32) * spread(scales)
    t = amax.max() / f32(2688)
    scales = np.clip(amax / f32(6) / t, f32(2**-6), f32(448)).astype(ELEMENTS["e4m3"])
    s = spread(scales.astype(f32))
    elements = np.clip(x * (f32(1) / t / s), -6, 6).astype(ELEMENTS["e2m1"])
    return packed(elements), scales, elements.astype(f32) * (t * s)


def assert_is_float_scaled(q, x, format, block=None):
    data, scales, values = float_scaled(np.moveaxis(x, q.axis, -1), format, block)
    found = q.with_layout("rows").with_axis(-1).to_numpy()
    assert (q.format, q.block, q.shape) == (format, block, x.shape)
    assert_array_equal(found[1].astype(np.float32), scales.astype(np.float32))
    assert_array_equal(found[0].view(np.uint8), data)
    assert_array_equal(np.moveaxis(q.dequantize(), q.axis, -1), values)
