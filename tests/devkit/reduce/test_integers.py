"""Sums and products of integers do not wrap, and other operations keep the value's type."""

import operator

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

BLOCKS, THREADS = 3, 70


def collectives(operation):
    @cuda.jit
    def kernel(x, workspace, out):
        i = cuda.grid(1)
        out[0, i], out[1, i] = dk.warp_reduce(x[i], operation), dk.block_reduce(x[i], operation)
        out[2, i], out[3, i] = dk.warp_scan(x[i], operation), dk.block_scan(x[i], operation)
        out[4, i] = dk.warp_scan(x[i], operation, -(2**33))
        out[5, i] = dk.block_scan(x[i], operation, -(2**33))
        is_last, total = dk.grid_reduce(x[i], operation, workspace)
        if is_last:
            out[6, cuda.threadIdx.x] = total

    return kernel


def check(operation, ufunc, x, words):
    out = np.zeros((7, len(x)), np.int64)
    workspace = np.zeros(1 + BLOCKS * words, np.uint32)
    dk.launch(collectives(operation), BLOCKS, THREADS, x, workspace, out)
    assert out[6, 0] == ufunc.reduce(x.astype(np.int64))
    for row, group in enumerate((slice(32, 64), slice(THREADS, 2 * THREADS))):
        running = ufunc.accumulate(x[group].astype(np.int64))
        assert_array_equal(out[row, group], running[-1])
        assert_array_equal(out[2 + row, group], running)
        assert_array_equal(out[4 + row, group], [-(2**33), *ufunc(running[:-1], -(2**33))])


@pytest.mark.parametrize(
    "value", [np.True_, np.uint8(200), np.int16(-32768), np.int32(2**31 - 1)], ids=repr
)
def test_sums(value):
    check(operator.add, np.add, np.full(BLOCKS * THREADS, value), 1 + (value.itemsize == 4))


@pytest.mark.parametrize("words", [1, 2])
def test_products(words):
    x = np.ones(BLOCKS * THREADS, np.int8)
    x[::18] = -19
    check(operator.mul, np.multiply, x, words)


@cuda.jit
def grid_sum(x, workspace, out):
    is_last, total = dk.grid_reduce(x[cuda.grid(1)], operator.add, workspace)
    if is_last:
        out[0] = total


def sum_in_one_word_a_block(x):
    out = np.zeros(1, np.int64)
    dk.launch(grid_sum, 4, len(x) // 4, x, np.zeros(1 + 4, np.uint32), out)
    return out[0]


def test_a_workspace_sized_for_the_value_serves_while_each_blocks_total_fits():
    assert sum_in_one_word_a_block(np.full(128, -(2**25), np.int32)) == -(2**32)
    checksummed = np.full(128, 0xDEADBEEF, np.uint32)
    assert sum_in_one_word_a_block(checksummed) % 2**32 == 128 * 0xDEADBEEF % 2**32


@pytest.mark.emulator
def test_a_blocks_total_that_does_not_fit_stops_the_kernel():
    with pytest.raises(dk.EmulatorError, match="trap"):
        sum_in_one_word_a_block(np.full(128, 2**30, np.int32))


def test_vectors_and_masks():
    @cuda.jit
    def kernel(x, workspace, out):
        v = dk.load(x, cuda.grid(1) * 4, 4)
        is_last, total = dk.grid_reduce(v, operator.add, workspace)
        counts = dk.block_scan(v > 100, operator.add, 1)
        if is_last and cuda.threadIdx.x == 63:
            dk.store(out, 0, dk.concat(total, counts))

    out = np.zeros(8, np.int64)
    dk.launch(kernel, 2, 64, np.uint8([200, 255, 0, 1] * 128), np.zeros(9, np.uint32), out)
    assert_array_equal(out, [25600, 32640, 0, 128, 64, 64, 1, 1])


def test_other_operations_keep_the_type():
    @cuda.jit
    def kernel(x, out):
        v = x[cuda.threadIdx.x]
        out[0] = dk.block_reduce(v, lambda a, b: a + b)
        out[1] = dk.bitcast(dk.warp_reduce(v, max), np.int8)

    out = np.zeros(2, np.int64)
    dk.launch(kernel, 1, 33, np.full(33, 200, np.uint8), out)
    assert_array_equal(out, [33 * 200 % 256, -56])


def test_lane_sums_and_dot_products():
    @cuda.jit
    def kernel(x, out):
        v = dk.load(x, 0, 32)
        out[0], out[1], out[2] = v.sum(), dk.dot(v, v), (v < 0).sum()

    out = np.zeros(3, np.int64)
    dk.launch(kernel, 1, 1, np.full(32, -32768, np.int16), out)
    assert_array_equal(out, [-(2**20), 2**35, 32])
