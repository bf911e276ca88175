"""`reduce_into`, in every operation that takes an epilog. Whole numbers make each order exact."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk


@dk.epilog
def statistics(v, at, row_sums, column_maxima, least):
    dk.reduce_into(row_sums, at, v, axis=-1)
    dk.reduce_into(column_maxima, at, v, "max", -2)
    dk.reduce_into(least, at, v, "min")
    return v


class Totals:
    """The operands of `statistics`, and of column sums, for a result of some shape."""

    def __init__(self, shape, dtype=np.float32):
        columns = shape[:-2] + shape[-1:]
        self.rows, self.columns = np.ones(shape[:-1] or 1, dtype), np.ones(columns, np.float64)
        self.maxima, self.least = np.full(columns, -1e4, dtype), np.full(1, 1e4, dtype)
        own = statistics(self.rows, self.maxima, self.least)
        self.epilog = own | dk.stages.column_sums(self.columns)

    def check(self, y, compare=assert_array_equal):
        y = np.atleast_2d(y).astype(np.float64)
        compare(self.rows, y.sum(-1) + 1)
        compare(self.columns, y.sum(-2) + 1)
        compare(self.maxima, y.max(-2))
        compare(self.least, [y.min()])


def whole(rng, shape, dtype=np.float16, low=-9, high=9):
    return rng.integers(low, high, shape).astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes",
    [
        *([(9, 1001), (3, 5)], [(72, 64)], [(3, 5, 21)], [(77,)]),
        pytest.param([(70, 1001), (1, 9001), (700, 17)], marks=pytest.mark.gpu),
        pytest.param([(520, 64), (9, 2048)], marks=pytest.mark.gpu),
    ],
)
def test_totals_of_any_shape(rng, shapes):
    for shape in shapes:
        for low, high in (-9, -1), (1, 9):  # Lanes outside would win in one of these.
            x, totals = whole(rng, shape, low=low, high=high), Totals(shape)
            assert_array_equal(dk.apply(x, totals.epilog), x)
            totals.check(x)


@pytest.mark.parametrize("shape", [(3, 40001), (300, 1100), (40, 3, 7)])
def test_rows_and_everything_without_columns(rng, shape):
    x, sums, largest = whole(rng, shape), np.zeros(shape[:-1], np.float32), np.zeros(1, np.float32)
    x.flat[-1] = -50
    dk.apply(x, dk.stages.row_sums(sums))
    dk.apply(x, dk.stages.amax(largest))
    assert_array_equal(sums, x.sum(-1, dtype=np.float32))
    assert largest == 50


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0)])
def test_totals_of_a_transposed_view(rng, order):
    x = whole(rng, (9, 70, 67)).transpose(order)
    dk.apply(x, (totals := Totals(x.shape)).epilog)
    totals.check(x)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_other_types_of_totals(rng, dtype):
    x = whole(rng, (33, 40), np.int8)
    dk.apply(x, (totals := Totals(x.shape, dtype)).epilog)
    totals.check(x)


@pytest.mark.slow
def test_nan_wins_whatever_its_sign(rng):
    for nan in np.nan, -np.nan:
        x, totals = whole(rng, (40, 33)), Totals((40, 33))
        x[7, 5] = nan
        dk.apply(x, totals.epilog)
        totals.check(x)


@pytest.mark.parametrize(
    "m, n, k, dtype, result",
    [
        (70, 130, 64, np.float16, np.float32),
        (130, 264, 64, np.float16, np.float16),
        (130, 256, 64, np.float16, np.int8),
        (130, 256, 64, np.float16, dk.mx.DType()),
        (9, 70, 256, np.float16, np.float32),
        (20, 40, 4096, np.float16, np.float32),
        (70, 130, 20, np.float32, np.float32),
    ],
    ids=str,
)
def test_totals_behind_a_product(rng, m, n, k, dtype, result):
    a, b = whole(rng, (m, k), dtype, -2, 3), whole(rng, (n, k), dtype, -2, 3).T
    dk.matmul(a, b, (totals := Totals((m, n))).epilog, dtype=result)
    totals.check(a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("result", [np.float32, dk.mx.DType()], ids=str)
def test_totals_behind_a_gate(rng, result):
    a, b = whole(rng, (40, 32), low=-1, high=2), whole(rng, (32, 192), low=-1, high=2)
    dk.matmul(a, b, (totals := Totals((40, 96))).epilog, gate=dk.relu, dtype=result)
    z = a.astype(np.float32) @ b.astype(np.float32)
    totals.check(np.maximum(z[:, :96], 0) * z[:, 96:])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"layout": "tiled"}, {"axis": 0}], ids=str)
def test_totals_in_front_of_quantize(rng, options):
    for x in whole(rng, (70, 100)), whole(rng, (70, 100)).T:
        q = dk.mx.quantize(x, epilog=(totals := Totals(x.shape)).epilog, **options)
        totals.check(x)
        plain = dk.mx.quantize(x.copy(), **options)
        assert_array_equal(q.dequantize(), x)
        assert_array_equal(q.scales, plain.scales)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, dtype", [((9, 70), None), ((3, 3000), dk.mx.DType()), ((1, 40000), None)], ids=str
)
def test_totals_behind_a_row_operation(rng, shape, dtype):
    x, totals = whole(rng, shape, np.float32), Totals(shape)
    dk.rms_norm(x, epilog=totals.epilog, dtype=dtype)
    totals.check(dk.rms_norm(x), lambda got, wanted: assert_allclose(got, wanted, 1e-4, 1e-3))


@pytest.mark.slow
def test_in_a_users_own_kernel(rng):
    @cuda.jit
    def kernel(x, epilog):
        index = cuda.blockIdx.x, cuda.threadIdx.x * 4
        epilog(dk.load(x, index, 4), index, x.shape)

    x, totals = whole(rng, (5, 30), low=1), Totals((5, 30))
    dk.launch(kernel, 5, 32, x, totals.epilog)
    totals.check(x)


@pytest.mark.parametrize(
    "totals, operation, axis, message",
    [
        (np.zeros(5, np.float32), "sum", -1, r"has shape \(5,\); a result of shape \(4, 6\) needs"),
        (np.zeros((4, 1), np.float32), "sum", -1, "totals of a 2-D result are 1-D, not 2-D"),
        (np.zeros(4, np.float16), "sum", -1, "32 bits or more"),
        (np.zeros(4, np.int32), "sum", -1, "cannot put float32x. into an array of int32"),
        (np.zeros(4, np.complex64), "max", -1, "complex numbers have no max"),
        (np.zeros(4, np.float32), "mean", -1, "operation must be 'sum' or"),
        (np.zeros(4, np.float32), "sum", 0, "axis must be -1, -2 or None, not 0"),
    ],
)
def test_mistakes_are_named(totals, operation, axis, message):
    @dk.epilog
    def stage(v, at, totals):
        dk.reduce_into(totals, at, v, operation, axis)
        return v

    with pytest.raises((TypeError, ValueError), match=message):
        dk.apply(np.ones((4, 6), np.float32), stage(totals))
    assert not totals.any()
