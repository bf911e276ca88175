"""Reductions across a block, with any function: a softmax that reads its row once."""

import math
import operator

import numpy as np
from numba import cuda

import devkit as dk

from .course import fetched, normal, placed, report, size

THREADS = 128


@cuda.jit
def softmax(x, out):
    index = cuda.blockIdx.x, cuda.threadIdx.x * 8
    v = dk.load(x, index, 8, fill=-math.inf)
    powers = dk.exp(v - dk.block_reduce(v.max(), max))
    dk.store(out, index, powers * (1 / dk.block_reduce(powers.sum(), operator.add)))


@cuda.jit
def plain_softmax(x, out):
    row, totals = cuda.blockIdx.x, cuda.shared.array(2, np.float32)
    totals[0], totals[1] = -math.inf, 0
    cuda.syncthreads()
    for column in range(cuda.threadIdx.x, x.shape[1], THREADS):
        cuda.atomic.max(totals, 0, x[row, column])
    cuda.syncthreads()
    for column in range(cuda.threadIdx.x, x.shape[1], THREADS):
        cuda.atomic.add(totals, 1, math.exp(x[row, column] - totals[0]))
    cuda.syncthreads()
    for column in range(cuda.threadIdx.x, x.shape[1], THREADS):
        out[row, column] = math.exp(x[row, column] - totals[0]) / totals[1]


x = normal((size(16384, 4), 1000))
arrays = placed(x, np.empty_like(x))
calls = {
    "devkit": lambda: dk.launch(softmax, len(x), THREADS, *arrays),
    "dk.softmax, for any length": lambda: dk.softmax(arrays[0], out=arrays[1]),
    "plain Numba": lambda: dk.launch(plain_softmax, len(x), THREADS, *arrays),
}
calls["devkit"]()
np.testing.assert_allclose(fetched(arrays[1]), np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)
report(calls)
