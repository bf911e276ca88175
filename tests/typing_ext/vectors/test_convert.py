import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda

import devkit as dk
from tests.lanewise import (
    FLOATS,
    FP8,
    HALVES,
    INTEGERS,
    assert_same,
    every_value,
    lanewise,
    rounded,
    run_once,
    varied,
    wide,
)

ALL = FLOATS + INTEGERS


@cuda.jit
def convert(x, stored, cast):
    i = cuda.grid(1) * 2
    v = dk.load(x, i, 2)
    dk.store(stored, i, v)
    dk.store(cast, i, v.astype(cast.dtype))


def clamped(values, dtype):
    limits = np.iinfo(dtype)
    bounded = np.clip(np.nan_to_num(values), limits.min, limits.max)
    return np.array([int(x) for x in bounded], dtype)


def expectations(x, dtype):
    """What a store gives, and what astype gives."""
    with np.errstate(all="ignore"):
        exact = (wide(x) if x.dtype.type in FLOATS else x).astype(np.longdouble)
        if x.dtype == dtype:
            return x, x
        if dtype in FLOATS:
            return (rounded(exact, dtype),) * 2
        cast = clamped(np.trunc(exact), dtype) if x.dtype.type in FLOATS else x.astype(dtype)
        return clamped(np.rint(exact), dtype), cast


@pytest.mark.parametrize("source", ALL)
@pytest.mark.parametrize("target", ALL)
def test_every_pair_of_formats(rng, source, target):
    x = varied(source, rng, 1024)
    stored, cast = np.zeros((2, len(x)), target)
    dk.launch(convert, 4, 128, x, stored, cast)
    for result, expected in zip((stored, cast), expectations(x, target), strict=True):
        assert_same(result, expected)


def unchanged(v):
    return v


@pytest.mark.parametrize("dtype", FP8 + HALVES)
def test_every_narrow_value_widens_exactly(dtype):
    assert_same(lanewise(unchanged, every_value(dtype), dtype=np.float64), wide(every_value(dtype)))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", FP8 + HALVES)
def test_every_tie_and_its_neighbours(source, dtype):
    values = np.unique(wide(every_value(dtype)))
    values = values[np.isfinite(values)]
    ties = ((values[1:] + values[:-1]) / 2).astype(source)
    x = np.concatenate(
        [ties, np.nextafter(ties, source(np.inf)), np.nextafter(ties, source(-np.inf))]
    )
    assert_same(lanewise(unchanged, x, dtype=dtype, lanes=8), rounded(wide(x), dtype))


def test_a_large_integer_rounds_once_into_bfloat16():
    x = np.array([2**40 + 2**32 + 1, -(2**40) - 2**32 - 1, 2**40 + 2**32, 0])
    expected = [2**40 + 2**33, -(2**40) - 2**33, 2**40, 0]
    assert lanewise(unchanged, x, dtype=bfloat16).astype(np.int64).tolist() == expected


@pytest.mark.parametrize("source", [float8_e4m3fn, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("target", [np.uint8, bfloat16, np.int32, np.float64])
def test_view_keeps_the_bits(rng, source, target):
    def kernel(x, out):
        dk.store(out, 0, dk.load(x, 0, lanes).view(out.dtype))

    lanes = 16 // np.dtype(source).itemsize
    x = rng.integers(0, 120, 16, np.uint8)
    out = np.zeros_like(x)
    run_once(kernel, x.view(source), out.view(target))
    assert (out == x).all()


def test_bitcast_between_scalars_and_vectors():
    def kernel(out):
        out[0] = dk.bitcast(np.float32(1), np.uint32)
        out[1] = dk.bitcast(dk.half2(1, -2), np.uint32)
        out[2] = dk.bitcast(np.uint32(0x04030201), np.uint8).z

    out = np.zeros(3, np.uint32)
    run_once(kernel, out)
    assert out.tolist() == [0x3F800000, 0xC0003C00, 3]


def test_fp8_elements_read_and_write_as_scalars():
    def kernel(x):
        x[1] = np.float32(x[0]) + x[0] * 1.0
        x[2] = 1000.0

    x = np.array([1.5, 0, 0], float8_e4m3fn)
    run_once(kernel, x)
    assert wide(x).tolist() == [1.5, 3, 448]
