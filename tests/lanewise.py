"""Running a function of vectors over arrays, and comparing the results exactly."""

import functools
import inspect

import ml_dtypes
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

FP8 = [float8_e4m3fn, float8_e5m2]
HALVES = [np.float16, bfloat16]
FLOATS = [*FP8, *HALVES, np.float32, np.float64]
INTEGERS = [np.dtype(f"{kind}{size}").type for kind in "iu" for size in (1, 2, 4, 8)]


@functools.cache
def lanewise_kernel(function, lanes=4):
    """Takes (a, b, c, out), and gives `function` as many of the three as it has parameters."""
    arity, body = len(inspect.signature(function).parameters), cuda.jit(device=True)(function)
    chosen = [lambda a, b, c: body(a), lambda a, b, c: body(a, b), lambda a, b, c: body(a, b, c)]
    call = cuda.jit(device=True)(chosen[arity - 1])

    @cuda.jit
    def kernel(a, b, c, out):
        i = cuda.grid(1) * lanes
        dk.store(out, i, call(dk.load(a, i, lanes), dk.load(b, i, lanes), dk.load(c, i, lanes)))

    return kernel


def lanewise(function, *inputs, dtype=None, lanes=4):
    out = np.zeros(len(inputs[0]), dtype or inputs[0].dtype)
    blocks = -(-len(out) // (64 * lanes))
    dk.launch(lanewise_kernel(function, lanes), blocks, 64, *(inputs * 3)[:3], out)
    return out


def run_once(function, *args):
    dk.launch(cuda.jit(function), 1, 1, *args)


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def varied(dtype, rng, count=4096):
    """Edge values, values near one another, and random bits."""
    if dtype in FLOATS:
        limits = ml_dtypes.finfo(dtype)
        edges = [
            0,
            1,
            0.5,
            1.5,
            2.5,
            limits.max,
            limits.tiny,
            limits.smallest_subnormal,
            np.inf,
            np.nan,
        ]
        edges = np.array(edges + [-e for e in edges], np.float64)
    else:
        limits = np.iinfo(dtype)
        edges = np.array(
            [0, 1, 2, 7, limits.max, limits.min, limits.max - 1, -1 if limits.min else 3], dtype
        )
    with np.errstate(all="ignore"):
        small = (rng.normal(size=count // 4) * 20).astype(dtype if dtype in FLOATS else np.int64)
        parts = [rng.choice(edges, count // 4).astype(dtype), small.astype(dtype)]
    random_bits = rng.integers(0, 256, count // 2 * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    return rng.permutation(np.concatenate([*parts, random_bits]))


def wide(values):
    with np.errstate(all="ignore"):
        return values.astype(np.float64)


def rounded(exact, dtype):
    """Correctly rounded from float64 or longdouble. FP8 saturates."""
    limits = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        exponent = np.maximum(np.frexp(exact)[1] - 1, limits.minexp) - limits.nmant
        result = np.ldexp(np.rint(np.ldexp(exact, -exponent)), exponent).astype(np.float64)
        if dtype in FP8:
            result = np.clip(result, float(limits.min), float(limits.max))
        return result.astype(dtype)


def assert_same(actual, expected):
    """Bit for bit, except that any NaN equals any other."""
    assert actual.dtype == expected.dtype
    if actual.dtype.type in FLOATS:
        actual, expected = wide(actual), wide(expected)
        numbers = ~np.isnan(expected)
        assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
    assert_array_equal(actual, expected)
