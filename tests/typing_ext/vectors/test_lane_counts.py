"""Every part of the language, on lane counts that are not powers of two."""

import operator
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk

CASES = [("f2", 3), ("f2", 6), ("u1", 1), ("u1", 7), ("i1", 12), ("i2", 5), ("f4", 31), ("f8", 3)]
CASES += [(bfloat16, 1), (bfloat16, 10), (float8_e4m3fn, 3), (float8_e4m3fn, 6), ("i8", 24)]


@pytest.mark.parametrize("dtype, lanes", CASES)
def test_operations(rng, dtype, lanes):
    @cuda.jit
    def several(x, y, out, scalars):
        i = cuda.threadIdx.x
        a, b = dk.load(x, i * lanes, lanes), dk.load(y, i * lanes, lanes)
        dk.store(out, (0, i, 0), a * b + 1 - a)
        dk.store(out, (1, i, 0), dk.where(a < b, max(a, 2), abs(b)))
        dk.store(out, (2, i, 0), dk.shuffle_xor(a, 1)[::-1])
        dk.store(out, (3, i, 0), a.astype(np.float16).astype(np.int8).astype(np.float64))
        dk.store(out, (4, i, 0), dk.concat(a, 0)[:lanes])
        dk.store(out, (5, i, 0), dk.block_reduce(a, max))
        dk.store(out, (6, i, 0), dk.relu(dk.fma(a, b, a)).replace(lanes - 1, 2))
        dk.store(out, (7, i, 0), dk.convert(a, np.float32, "zero"))
        dk.atomic_add(out, (8, 0, 0), dk.where(i == 3, a, 0))
        scalars[0, i], scalars[1, i], scalars[2, i] = a.sum(), a.min(), dk.dot(a, b)
        scalars[3, i], scalars[4, i] = (a > 0).all(), a[i % lanes]

    x, y = rng.integers(0, 4, (2, 32, lanes))
    out, scalars = np.zeros((9, 32, lanes), dtype), np.zeros((5, 32))
    dk.launch(several, 1, 32, x.ravel().astype(dtype), y.ravel().astype(dtype), out, scalars)
    changed = np.concatenate([(x * y + x)[:, :-1], np.full((32, 1), 2)], 1)
    expected = [x * y + 1 - x, np.where(x < y, np.maximum(x, 2), y), x[np.arange(32) ^ 1, ::-1]]
    expected += [x, x, np.broadcast_to(x.max(0), x.shape), changed, x]
    assert_array_equal(out[:8].astype("f8"), np.array(expected).astype(dtype).astype("f8"))
    assert_array_equal(out[8, 0].astype("f8"), x[3])
    own = x[np.arange(32), np.arange(32) % lanes]
    assert_array_equal(scalars, [x.sum(1), x.min(1), (x * y).sum(1), (x > 0).all(1), own])


@pytest.mark.parametrize(
    "dtype, lanes, other",
    [("u1", 12, "f4"), ("f2", 3, "u1"), ("u1", 6, "f2"), ("f8", 3, "i2"), ("c8", 3, "f4")],
)
def test_bits(rng, dtype, lanes, other):
    @cuda.jit
    def viewed(x, out):
        dk.store(out, 0, dk.load(x, 0, lanes).view(out.dtype))

    x = rng.integers(1, 60, lanes).astype(dtype)
    dk.launch(viewed, 1, 1, x, out := np.zeros_like(x.view(other)))
    assert out.tobytes() == x.tobytes()


@pytest.mark.parametrize("lanes", [3, 1, 6])
def test_complex_lanes(rng, lanes):
    @cuda.jit
    def turned(z, out):
        v = dk.load(z, 0, lanes)
        dk.store(out, (0, 0), v * v.conjugate() + 1j * v.real + abs(v))
        dk.store(out, (1, 0), dk.warp_reduce(dk.vector(dk.complex32.dtype, lanes)(v), operator.add))

    z = (rng.integers(1, 9, lanes) * (3 + 4j)).astype("c8")
    dk.launch(turned, 1, 32, z, out := np.zeros((2, lanes), "c8"))
    assert_allclose(out, [z * z.conj() + 1j * z.real + abs(z), 32 * z], 1e-6)


@pytest.mark.parametrize("lanes", [3, 1, 6, 9])
def test_epilogs_and_random_numbers_do_not_depend_on_the_count(rng, lanes):
    @cuda.jit
    def staged(x, epilog, out):
        index = cuda.blockIdx.x, cuda.threadIdx.x * lanes
        dk.store(out, index, epilog(dk.load(x, index, lanes), index, x.shape))

    x, sums = rng.standard_normal((3, 29), np.float32), np.zeros(29, np.float32)
    chain = dk.bias(x[0].copy()) | dk.gelu | dk.dropout(0.5, 7)
    dk.launch(staged, 3, 32, x, chain | dk.stages.column_sums(sums), out := np.empty_like(x))
    assert_array_equal(out, dk.apply(x, chain))
    assert_allclose(sums, out.sum(0), atol=1e-6)


@pytest.mark.parametrize(
    "name, size, alignment",
    [("float32x3", 12, 4), ("uint8x3", 3, 1), ("float16x6", 12, 4), ("float64x1", 8, 8)],
)
def test_arrays_and_arguments(name, size, alignment):
    kind = getattr(dk, name)

    @cuda.jit
    def reversed_plus(x, step):
        shared, i = cuda.shared.array(4, kind), cuda.threadIdx.x
        shared[3 - i] = x[i] + step
        cuda.syncthreads()
        x[i] = shared[i]

    assert (kind.dtype.itemsize, kind.numba_type.alignment) == (size, alignment)
    x = np.arange(8 * kind.size).astype(kind.real_dtype)
    rows = x[alignment // x.itemsize :][: 4 * kind.size].reshape(4, -1)
    expected = rows[::-1] + np.arange(kind.size)
    dk.launch(reversed_plus, 1, 4, dk.view(rows.ravel(), kind), kind(*range(kind.size)))
    assert_array_equal(rows, expected)


def test_numbas_own_vectors_convert():
    @cuda.jit
    def mixed(out):
        dk.store(out, 0, dk.float32x3(cuda.int32x3(1, 2, 3)) + cuda.float32x3(1, 1, 1))
        dk.store(out, 3, dk.concat(cuda.float32x1(5), dk.float32x1(6) * 2))

    dk.launch(mixed, 1, 1, out := np.zeros(5, np.float32))
    assert_array_equal(out, [2, 3, 4, 5, 12])


@pytest.mark.parametrize("dtype, lanes, widest", [("f4", 6, 64), ("f2", 24, 128), ("u1", 12, 32)])
def test_accesses_are_as_wide_as_the_size_allows(dtype, lanes, widest):
    @cuda.jit
    def copy(x, out):
        dk.store(out, cuda.grid(1) * lanes, dk.load(x, cuda.grid(1) * lanes, lanes))

    x = np.zeros(lanes, dtype)
    accesses = re.findall(r"(?:ld|st)\.global(?:\.v(\d))?\.[a-z](\d+)", dk.summary(copy, x, x).ptx)
    bits = [int(count or 1) * int(width) for count, width in accesses]
    assert bits.count(widest) == 2 * x.nbytes * 8 // widest


def test_names():
    assert dk.int16x17 is dk.vector(np.int16, 17) and dk.complex64x5_type.count == 5
    assert not any(
        hasattr(dk, name) for name in ("float32x0", "float32x33", "float32x03", "boolx3")
    )
