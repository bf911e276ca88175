"""Packed half precision: one instruction does two lanes, and a literal brings in no float64."""

import numpy as np
from numba import cuda

import devkit as dk

from .course import fetched, placed, report, rng, size

STEPS = 200


@cuda.jit
def logistic_map(pairs):
    x = pairs[cuda.grid(1)]  # a dk.half2
    for _ in range(STEPS):
        x = 3.5 * x * (1 - x)
    pairs[cuda.grid(1)] = x


@cuda.jit
def plain_logistic_map(values):
    x = np.float32(values[cuda.grid(1)])
    for _ in range(STEPS):
        x = np.float32(3.5) * x * (np.float32(1) - x)
    values[cuda.grid(1)] = x


n = size(1 << 23, 512)
start = rng.random(n).astype(np.float16)
(values,) = placed(start)
calls = {
    "devkit": lambda: dk.launch(logistic_map, n // 512, 256, dk.view(values, dk.half2)),
    "plain Numba, in float32": lambda: dk.launch(plain_logistic_map, n // 256, 256, values),
}
calls["devkit"]()

expected = start[:512]
for _ in range(STEPS):  # Each operation is correctly rounded, so NumPy gets the same bits.
    expected = np.float16(3.5) * expected * (np.float16(1) - expected)
assert np.array_equal(fetched(values)[:512], expected)
report(calls)
