"""One thread, eight elements: 128-bit loads and stores that need no bounds check."""

import numpy as np
from numba import cuda

import devkit as dk

from .course import fetched, normal, placed, report, size


@cuda.jit
def add(x, y, out):
    i = cuda.grid(1) * 8
    # Lanes past the end read as 0 and are not stored, so any length works.
    dk.store(out, i, dk.load(x, i, 8) + dk.load(y, i, 8))


@cuda.jit
def plain_add(x, y, out):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = x[i] + y[i]


n = size(50_000_003, 1003)
x, y = normal((2, n), np.float16)
arrays = placed(x, y, np.empty_like(x))
calls = {
    "devkit": lambda: dk.launch(add, n // (8 * 256) + 1, 256, *arrays),
    "plain Numba": lambda: dk.launch(plain_add, n // 256 + 1, 256, *arrays),
}
calls["devkit"]()
assert np.array_equal(fetched(arrays[2]), x + y)
report(calls)
