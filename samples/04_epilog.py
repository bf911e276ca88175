"""An epilog is a plain function. The same one runs over an array and behind a matmul."""

import math

import numpy as np
from numba import cuda

import devkit as dk

from .course import fetched, normal, placed, report, size


@dk.epilog
def residual(v, at, skip, weight):  # v: float32 lanes of one row; at: where they lie
    return v + weight * dk.load(skip, at)


@cuda.jit
def plain(x, bias, skip, out):
    row, column = cuda.blockIdx.y, cuda.grid(1)
    v = np.float32(x[row, column]) + np.float32(bias[column])
    out[row, column] = v / (1 + math.exp(-v)) + 0.5 * np.float32(skip[row, column])


rows, columns = size((16384, 1024), (16, 128))
x, skip = normal((2, rows, columns), np.float16)
bias = normal(columns, np.float16)
arrays = placed(x, bias, skip, np.empty_like(x))
tail = dk.bias(arrays[1]) | dk.silu | residual(arrays[2], 0.5)

z = x.astype(np.float32) + bias
expected = z / (1 + np.exp(-z)) + 0.5 * skip
(identity,) = placed(np.eye(columns, dtype=np.float16))
for result in (dk.apply(arrays[0], tail), dk.matmul(arrays[0], identity, tail)):
    np.testing.assert_allclose(fetched(result), expected, rtol=1e-3, atol=1e-5)
report(
    {
        "devkit": lambda: dk.apply(arrays[0], tail, out=arrays[3]),
        "plain Numba": lambda: dk.launch(plain, (columns // 128, rows), 128, *arrays),
    }
)
