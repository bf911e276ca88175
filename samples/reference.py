"""Bias, GELU and MXFP8 in NumPy, to check the kernels against."""

import numpy as np
from ml_dtypes import float8_e4m3fn

LARGEST = 448
ELEMENTS_AT_A_TIME = 1 << 20


def _block_maxima(values):
    return np.maximum.reduceat(values, np.arange(0, values.shape[1], 32), axis=1)


def _scale_bytes(amax):
    return np.clip(np.ceil(np.log2(amax / LARGEST)), -127, 127) + 127


def _rounded(values):
    return np.clip(values, -LARGEST, LARGEST).astype(float8_e4m3fn).astype(np.float32)


def _mismatches(x, bias, codes, scales):
    z = x.astype(np.float32) + bias.astype(np.float32)
    y = np.maximum(z, -1e30) / (1 + np.exp(-1.5957691216 * (z + 0.044715 * z * z * z)))
    # The kernel's GELU is within this of NumPy's, so a value at a rounding edge may go either way.
    slack = 2e-6 + 1e-5 * np.abs(y)
    least, most = (
        _scale_bytes(_block_maxima(np.maximum(np.abs(y) + s, 0))) for s in (-slack, slack)
    )
    is_finite = np.isfinite(_block_maxima(np.abs(y)))
    scale_is_right = np.where(is_finite, (least <= scales) & (scales <= most), scales == 255)

    def per_element(blocks):
        return blocks.repeat(32, axis=1)[:, : x.shape[1]]

    exponents = per_element(127 - scales.astype(np.int32))
    low, high = (_rounded(np.ldexp(y + s, exponents)) for s in (-slack, slack))
    elements = codes.view(float8_e4m3fn).astype(np.float32)
    is_right = (low <= elements) & (elements <= high) | per_element(~is_finite)
    return np.count_nonzero(~(is_right & per_element(scale_is_right)))


def count_mismatches(x, bias, codes, scales):
    """Return how many elements have a code or a scale that the right GELU cannot give."""
    step = max(1, ELEMENTS_AT_A_TIME // x.shape[1])
    parts = (slice(first, first + step) for first in range(0, len(x), step))
    with np.errstate(all="ignore"):
        return sum(_mismatches(x[part], bias, codes[part], scales[part]) for part in parts)


def attention_in_float64(q, k, v, causal, change=None):
    """Return attention and each row's log-sum-exp. `change(scores, rows, columns)` is optional."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    rows, columns = np.ogrid[: q.shape[2], : k.shape[2]]
    scores = change(scores, rows, columns) if change else scores
    scores = np.where(causal & (columns > rows), -np.inf, scores)
    top = scores.max(-1, keepdims=True, initial=-1e30)
    total = (weights := np.exp(scores - top)).sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights @ v / np.where(total, total, 1), top + np.log(total)
