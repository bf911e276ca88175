"""Bias, GELU and MXFP8 as they are usually written in Numba: one element a thread."""

import math
import warnings

import numpy as np
from numba import cuda


@cuda.jit(device=True)
def e4m3_code(y):
    magnitude = min(abs(y), 448.0)
    exponent = max(math.frexp(magnitude)[1] - 1, -6) if magnitude else -6
    return (round(math.ldexp(magnitude, 3 - exponent)) + (exponent + 6) * 8) | (128 if y < 0 else 0)


@cuda.jit
def bias_gelu_mx(x, bias, codes, scales):
    column, first_row = cuda.grid(2)
    for row in range(first_row, x.shape[0], cuda.gridsize(2)[1]):
        y = 0.0
        if column < x.shape[1]:
            z = np.float32(x[row, column]) + np.float32(bias[column])
            y = 0.5 * z * (1 + math.tanh(0.7978845608028654 * (z + 0.044715 * z * z * z)))
        amax = abs(y)
        for step in (1, 2, 4, 8, 16):
            amax = max(amax, cuda.shfl_xor_sync(0xFFFFFFFF, amax, step))
        exponent = max(math.ceil(math.log2(amax / 448)), -127) if amax else -127
        if column < x.shape[1]:
            codes[row, column] = e4m3_code(math.ldexp(y, -int(exponent)))
            if column % 32 == 0:
                scales[row, column // 32] = exponent + 127


def launcher(x, bias, codes, scales):
    grid = -(-x.shape[1] // 256), min(x.shape[0], 65535)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Grid size")  # A small file is no fault of the user's.
        configured = bias_gelu_mx[grid, 256]
    return lambda: configured(x, bias, codes, scales)
