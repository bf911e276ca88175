"""Flash attention from `dk.tile`, whose scores an ordinary epilog may change.

The kernels are in `samples/attention.py`: a short one for any card, and a fast one for Hopper.
"""

import functools
import math

import numpy as np
from numba import cuda

import devkit as dk

from .attention import attention
from .course import ON_GPU, fetched, normal, placed, report, size
from .reference import attention_in_float64


@dk.epilog
def soft_cap(v, at, cap):
    return dk.approx.tanh(v * (np.float32(1) / cap)) * cap


@dk.epilog
def alibi(v, at, slopes):
    return v - slopes[at.batch[1]] * abs(at.row - at.columns).astype(np.float32)


@dk.epilog
def sliding_window(v, at, width):
    return dk.where(at.columns > at.row - width, v, -math.inf)


@cuda.jit
def plain_attention(q, k, v, out):
    row, head, d = cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x
    own, total, value = head // 2, 0.0, 0.0
    for key in range(min(row + 1, k.shape[2])):
        score = np.float32(0)
        for i in range(q.shape[3]):
            score += np.float32(q[0, head, row, i]) * np.float32(k[0, own, key, i])
        weight = math.exp(score / math.sqrt(q.shape[3]))
        total, value = total + weight, value + weight * np.float32(v[0, own, key, d])
    out[0, head, row, d] = value / total


device = cuda.get_current_device() if ON_GPU else None
is_hopper = not ON_GPU or device.compute_capability == (9, 0)
count = device.MULTIPROCESSOR_COUNT if ON_GPU else 1
heads, queries, keys = size((16, 1500, 1500), (2, 70, 40))
q, k, v = (
    normal((1, n, m, 64), np.float16) for n, m in [(heads, queries), *[(heads // 2, keys)] * 2]
)
slopes = 2 ** -np.linspace(1, 8, heads, dtype=np.float32)
*arrays, on_device = placed(
    q, k, v, np.empty_like(q), np.empty((1, heads, queries, 1), np.float32), slopes
)


def changed(scores, rows, columns):
    scores = 5 * np.tanh(scores / 5) - slopes[:, None, None] * abs(rows - columns)
    return np.where(columns > rows - 20, scores, -np.inf)


# The last rows on the emulator have no key in their window, and must give 0.
change = soft_cap(5.0) | alibi(on_device) | sliding_window(20)
expected, log_sums = attention_in_float64(q, k, v, True, changed)
for multiprocessors in [0, count][: 1 + is_hopper]:
    attention(*arrays, True, change, multiprocessors)
    np.testing.assert_allclose(fetched(arrays[3]), expected, atol=1e-2)
    np.testing.assert_allclose(fetched(arrays[4]), log_sums, atol=1e-2)

causal = functools.partial(attention, *arrays, True)
calls = {"devkit, for Hopper": lambda: causal(multiprocessors=count)} if is_hopper else {}
calls["devkit, for any card"] = causal
calls["plain Numba"] = lambda: dk.launch(plain_attention, (queries, heads), 64, *arrays[:4])
report(calls)
