"""The MX rules in NumPy."""

import ml_dtypes
import numpy as np

from tests.lanewise import rounded

ELEMENTS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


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
        return rounded(x / per_element(scales, x.shape[-1]), ELEMENTS[format]), scales


def per_element(scales, columns):
    values = np.where(scales == 255, np.nan, 2.0 ** (scales.astype(int) - 127))
    return values.repeat(32, -1)[..., :columns]


def tiled(scales):
    matrices = scales.reshape(-1, *np.atleast_2d(scales).shape[-2:])
    _, rows, blocks = matrices.shape
    padded = np.pad(matrices, [(0, 0), (0, -rows % 128), (0, -blocks % 4)])
    return padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(0, 3, 2, 1, 4).ravel()
