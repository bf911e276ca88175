import functools
import mmap
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk


@functools.cache
def exchange_kernel(lanes):
    @cuda.jit
    def exchange(x, row, column, read):
        dk.store(read, 0, dk.load(x, (row, column), lanes, fill=77))
        dk.store(x, (row, column), dk.vector(np.int32, lanes)(99))

    return exchange


@pytest.mark.parametrize(
    "dtype, lanes", [(np.uint8, 32), (bfloat16, 8), (np.float32, 2), (np.int64, 4)]
)
@given(
    start=st.integers(0, 17),
    stop=st.integers(0, 64),
    step=st.sampled_from([1, 1, 1, 2, -1]),
    transposed=st.booleans(),
    row=st.sampled_from([0, 1, 5, -1, 64, 2**62]),
    column=st.one_of(st.integers(-35, 66), st.sampled_from([0, 16, -(2**63), 2**63 - 2, 2**32])),
)
def test_any_run_of_any_view(dtype, lanes, start, stop, step, transposed, row, column):
    def view(array):
        return (array.T if transposed else array)[:, start:stop][:, ::step]

    base = (np.arange(64 * 64).reshape(64, 64) % 61).astype(dtype)
    expected_base, expected, read = base.copy(), np.full(lanes, 77), np.zeros(lanes, np.int64)
    rows, columns = view(base).shape
    for lane in range(lanes):
        if 0 <= row < rows and 0 <= column + lane < columns:
            expected[lane] = view(base)[row, column + lane]
            view(expected_base)[row, column + lane] = 99
    dk.launch(exchange_kernel(lanes), 1, 1, view(base), row, column, read)
    assert_array_equal(read, expected)
    assert_array_equal(base, expected_base)


@cuda.jit
def through_shared(x, out):
    cuda.shared.array(1, np.uint8)[0] = 1
    tile = cuda.shared.array((32, 8), np.float16)
    t = cuda.threadIdx.x
    dk.store(tile, (t, 0), dk.load(x, t * 8, 8))
    cuda.syncthreads()
    dk.store(out, t * 8, dk.load(tile, (31 - t, 0), 8))


def test_shared_arrays_take_wide_accesses():
    x, out = np.arange(256, dtype=np.float16), np.zeros(256, np.float16)
    dk.launch(through_shared, 1, 32, x, out)
    assert_array_equal(out.reshape(32, 8), x.reshape(32, 8)[::-1])
    ptx = dk.summary(through_shared, x, out).ptx
    wide = re.findall(r"((?:ld|st)\.(?:shared|global))\.(?:v4\.[ub]32|v2\.[ub]64)", ptx)
    assert set(wide) == {"ld.shared", "st.shared", "ld.global", "st.global"}


def test_masks_load_and_store_as_bool():
    @cuda.jit
    def kernel(x, keep):
        dk.store(x, 0, dk.where(dk.load(keep, 0, 4), dk.load(x, 0, 4), -1))
        dk.store(keep, 0, dk.load(x, 0, 4) < 0)

    x, keep = np.arange(4.0), np.array([True, False, False, True])
    dk.launch(kernel, 1, 1, x, keep)
    assert x.tolist() == [0, -1, -1, 3] and keep.tolist() == [False, True, True, False]


@cuda.jit
def far_out(x, grid):
    dk.store(x, 2**32 + 16, dk.load(x, 2**31 + 16, 16) + 1)
    dk.store(grid, (2**16 - 1, 3), dk.load(x, x.size - 2, 4, fill=5))


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.emulator), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_past_two_to_the_31_elements(device):
    size = 2**32 + 32
    if device == "cpu":  # Only the pages that are touched exist.
        x = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    else:
        x = pytest.importorskip("cupy").zeros(size, np.uint8)
    x[2**31 + 16 : 2**31 + 32] = 7
    grid = x[: 2**32].reshape(2**16, 2**16)
    dk.launch(far_out, 1, 1, x, grid)
    assert x[-17:].tolist() == [0] + [8] * 16 and grid[-1, 2:8].tolist() == [0, 8, 8, 5, 5, 0]
