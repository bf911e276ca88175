"""Vectors of indices, and masks, on every kind of access."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk


@cuda.jit
def gather(table, rows, columns, out):
    i = cuda.grid(1) * 3
    row, column = dk.load(rows, i, 3), dk.load(columns, i, 3)
    dk.store(out, (0, i), dk.load(table, (row, column), fill=9))
    dk.store(out, (1, i), dk.load(table, (row, 2), mode="wrap", mask=column != 1))
    dk.store(out, (2, i), dk.load(table, (-1, column), 3, mode="symmetric"))


@pytest.mark.parametrize("dtype, integers", [("f2", "i1"), ("c8", "i8"), ("u1", "u4")])
def test_gathers(rng, dtype, integers):
    table = rng.integers(10, 99, (8, 5)).astype(dtype).T
    rows, columns = rng.integers(-3 if "i" in integers else 0, 11, (2, 96)).astype(integers)
    dk.launch(gather, 1, 32, table, rows, columns, out := np.empty((3, 96), dtype))
    assert_array_equal(out[0], np.pad(table, 9, constant_values=9)[rows + 9, columns + 9])
    assert_array_equal(out[1], np.where(columns != 1, table[rows % 5, 2], 0))
    assert_array_equal(out[2], np.pad(table, 9, "symmetric")[8, columns + 9])


def test_scatters():
    @cuda.jit
    def scatter(out):
        places = dk.int64x4(3, -1, 0, 3)
        dk.store(out, (0, places), dk.float32x4(1, 2, 300, 4.5))
        dk.store(out, (1, places), 5, mask=places < 3)
        dk.store(out, (cuda.int32x2(2, 2**31 - 1), 1), 6)
        dk.store(out, (2, dk.uint64x2(2**63, 2)), 7)

    dk.launch(scatter, 1, 1, out := np.zeros((3, 4), np.uint8))
    assert_array_equal(out, [[255, 0, 0, 4], [5, 0, 0, 0], [0, 6, 7, 0]])


@pytest.mark.parametrize("dtype", ["f4", "i4", "f2", "u1", "c8"])
def test_atomics(rng, dtype):
    @cuda.jit
    def add(places, weights, sums, old):
        i = cuda.grid(1) * 4
        place, weight = dk.load(places, i, 4), dk.load(weights, i, 4)
        dk.atomic_add(sums, (0, place), weight, mask=place != 2)
        cuda.atomic.add(sums, (1, place), 1)
        dk.atomic_add(sums, (2, 4), weight, mask=place > 0)
        dk.store(old, i, dk.atomic_add(weights, dk.int64x4(0, 1, 2, 3) + i, 1, mask=place > 3))

    places, weights = rng.integers(-1, 10, 128), rng.integers(0, 4, 128)
    sums, old, raised = np.zeros((3, 8), dtype), np.empty(128, dtype), weights.astype(dtype)
    dk.launch(add, 1, 32, places, raised, sums, old)
    matches = places == np.arange(8)[:, None]
    assert_array_equal(sums[0], matches @ (weights * (places != 2)))
    assert_array_equal(sums[1], matches.sum(1))
    assert_array_equal(sums[2, 4:], (weights * (places > 0)).reshape(-1, 4).sum(0))
    assert_array_equal([old, raised], [weights * (places > 3), weights + (places > 3)])


def test_masks_on_runs(rng):
    @cuda.jit
    def masked(x, keep, out):
        i = cuda.grid(1) * 8
        mask = dk.load(keep, i, 8)
        dk.store(out, (0, i), dk.load(x, i, 8, -1, mask=mask))
        dk.store(out, (1, i), dk.load(x, i - 1, 8, -1, "wrap", mask))
        dk.store(out, (2, i), dk.load(x, i, 8), mask=mask)
        dk.store(out, (3, i), 2, mask=mask)
        dk.store(out, (4, i), dk.load(x, i, 8, mask=True), mask=i % 16 == 0)

    x, keep = np.arange(256, dtype=np.float16), rng.random(256) < 0.85
    dk.launch(masked, 1, 32, x, keep, out := np.full((5, 256), -1, np.float16))
    kept = [np.where(keep, values, -1) for values in (x, np.roll(x, 1), x, 2)]
    assert_array_equal(out, [*kept, np.where(x % 16 < 8, x, -1)])


def test_a_masked_lane_is_not_touched():
    @cuda.jit
    def own_lane(out):
        shared, mine = cuda.shared.array(4, np.int32), dk.int32x4(0, 1, 2, 3) == cuda.threadIdx.x
        dk.store(shared, 0, cuda.threadIdx.x + 1, mask=mine)
        out[cuda.threadIdx.x] = dk.load(shared, 0, 4, mask=mine).sum()

    dk.launch(own_lane, 1, 4, out := np.zeros(4, np.int32))
    assert_array_equal(out, [1, 2, 3, 4])


def test_in_a_stage(rng):
    @dk.epilog
    def remap(v, at, table, side, counts):
        dk.store(side, at, v, mask=v > 4)
        dk.atomic_add(counts, v, 1, mask=at.inside)
        return dk.load(table, v) + dk.load(table, at, mask=v > 4)

    x, table = rng.integers(0, 11, (5, 11), np.int32), np.arange(11, dtype=np.int32) * 10
    side, counts = np.zeros_like(x), np.zeros(11, np.int32)
    assert_array_equal(dk.apply(x, remap(table, side, counts)), table[x] + table * (x > 4))
    assert_array_equal(side, x * (x > 4))
    assert_array_equal(counts, np.bincount(x.ravel(), minlength=11))


@pytest.mark.slow
def test_a_mask_on_an_mx_array():
    @cuda.jit
    def positive(q, x, out):
        dk.store(out, (0, 0), dk.load(q, (0, 0), 8, mask=dk.load(x, (0, 0), 8) > 0))

    x = np.resize(np.float32([1, -2, 4]), (1, 32))
    dk.launch(positive, 1, 1, dk.mx.quantize(x), x, out := np.zeros((1, 8), np.float32))
    assert_array_equal(out, np.maximum(x[:, :8], 0))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: dk.load(x, (0, dk.float32x2(0))), "must hold integers, not float32x2"),
        (lambda x: dk.load(x, (0, dk.int32x2(0) > 0)), "give a mask as mask="),
        (lambda x: dk.load(x, (dk.int32x4(0), dk.int32x2(0))), "equal lane counts"),
        (lambda x: dk.load(x, dk.int32x2(0)), "needs 2 indices for this array, not 1"),
        (lambda x: dk.load(x, (0, dk.int32x2(0)), 4), "reads its 2 lanes"),
        (lambda x: dk.store(x, (0, dk.int32x2(0)), dk.int32x4(0)), "equal lane counts"),
        (lambda x: dk.load(x, (0, 0), 4, mask=dk.int32x4(1)), "result of a comparison"),
        (lambda x: dk.load(x, (0, 0), 4, mask=dk.int32x2(1) > 0), "4 lanes, and its mask has 2"),
        (lambda x: dk.atomic_add(x, (0, 0), 1, mask=1.0), "result of a comparison"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(cuda.jit(function), 1, 1, np.zeros((4, 4), np.float32))
