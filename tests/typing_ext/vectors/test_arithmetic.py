from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numba import cuda
from numpy.testing import assert_array_equal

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
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.promotion import promote

ARITHMETIC = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
}
INTEGER_ONLY = {
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "bits": lambda a, b: (a & b) + (a | ~b) - (a ^ b),
    "shifts": lambda a, b: (a << b) ^ (a >> b),
    "ring": lambda a, b: abs(a) * b - a + -b,
}


def pairs(dtype, rng):
    if dtype in FP8:
        return every_value(dtype).repeat(256), np.tile(every_value(dtype), 256)
    if dtype in HALVES:
        return every_value(dtype), rng.permutation(every_value(dtype))
    return varied(dtype, rng), varied(dtype, rng)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_float_arithmetic_is_correctly_rounded(rng, dtype, name):
    a, b = pairs(dtype, rng)
    with np.errstate(all="ignore"):
        expected = rounded(ARITHMETIC[name](wide(a), wide(b)), dtype)
    assert_same(lanewise(ARITHMETIC[name], a, b), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", INTEGER_ONLY)
def test_integer_arithmetic_is_numpys(rng, dtype, name):
    a, b = pairs(dtype, rng)
    with np.errstate(all="ignore"):
        assert_same(lanewise(INTEGER_ONLY[name], a, b), INTEGER_ONLY[name](a, b))


def comparisons(a, b):
    return (a < b) * 1 + (a <= b) * 2 + (a > b) * 4 + (a >= b) * 8 + (a == b) * 16 + (a != b) * 32


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint16, np.int32, np.uint64])
def test_comparisons(rng, dtype):
    a, b = varied(dtype, rng), varied(dtype, rng)
    expected = comparisons(wide(a), wide(b)) if dtype in FLOATS else comparisons(a, b)
    assert_array_equal(lanewise(comparisons, a, b, dtype=np.int64), expected)


def test_integers_compare_exactly_across_types():
    a, b = np.array([2**63, 2**53 + 1, 5, 0], np.uint64), np.array([-1, 2**53, 5, 1], np.int64)
    assert lanewise(comparisons, a, b).tolist() == [44, 44, 26, 35]
    assert lanewise(lambda a: a < 300, np.array([0, 44, 45, 255], np.uint8)).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_min_and_max_keep_nan_and_order_zeros(rng, dtype):
    a, b = varied(dtype, rng), varied(dtype, rng)
    x, y = wide(a), wide(b)
    a_is_lower = (x < y) | (x == y) & np.signbit(x) | np.isnan(x) & ~np.isnan(y)
    for function, choose_a in (
        (lambda a, b: min(a, b), a_is_lower),
        (lambda a, b: max(a, b), ~a_is_lower),
    ):
        expected = np.where(np.isnan(x) | np.isnan(y), np.nan, np.where(choose_a, x, y))
        assert_same(lanewise(function, a, b), expected.astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_abs_negation_and_where(rng, dtype):
    a, b = varied(dtype, rng), varied(dtype, rng)
    expected = np.where(wide(a) > wide(b), -wide(a), np.abs(wide(b))).astype(dtype)
    assert_same(lanewise(lambda a, b: dk.where(a > b, -a, abs(+b)), a, b), expected)


def exact_fma(a, b, c):
    """In float64, with the last bit standing for all that is lost."""
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    nearest = float(exact)
    if nearest != exact and not np.float64(nearest).view(np.uint64) & np.uint64(1):
        return np.nextafter(nearest, np.inf if exact > nearest else -np.inf)
    return nearest if exact else a * b + c


@pytest.mark.parametrize("dtype", [*FP8, *HALVES, np.float32])
def test_fma_rounds_once(rng, dtype):
    a, b, c = (np.nan_to_num(wide(varied(dtype, rng)), posinf=1, neginf=-1) for _ in range(3))
    expected = rounded(np.array(list(map(exact_fma, a, b, c))), dtype)
    result = lanewise(lambda a, b, c: dk.fma(a, b, c), *(x.astype(dtype) for x in (a, b, c)))
    assert_same(result, expected)


def test_fma_is_not_rounded_twice_at_a_tie():
    a, b, c = (np.full(4, x, bfloat16) for x in (1.5, 1 + 2**-7, -(2.0**-100)))
    assert (lanewise(lambda a, b, c: dk.fma(a, b, c), a, b, c) == 1.5 + 2**-7).all()


@pytest.mark.parametrize("dtype", [*HALVES, np.float32, np.float64])
def test_only_fma_fuses(rng, dtype):
    a, b, c = rng.normal(size=(3, 1024)).astype(dtype)
    assert_same(lanewise(lambda a, b, c: a * b + c, a, b, c), a * b + c)


def test_in_place_operators(rng):
    def steps(a, b):
        a += b
        a *= 3
        a -= 0.25
        a /= b
        return a

    a, b = rng.normal(size=(2, 64)).astype(np.float16)
    assert_same(lanewise(steps, a, b), steps(a.copy(), b))


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
def test_a_scalar_takes_the_lane_type(rng, dtype):
    @cuda.jit
    def kernel(x, scalar, out):
        dk.store(out, 0, 0.1 - dk.load(x, 0, 32) * scalar + 3)

    x, out = rng.normal(size=32).astype(dtype), np.zeros(32)
    dk.launch(kernel, 1, 1, x, 1 / 3, out)
    assert_array_equal(out, wide(dtype(0.1) - x * dtype(1 / 3) + dtype(3)))


def test_mixed_kinds():
    small = np.array([100, -100, 3, 0], np.int8)
    assert lanewise(lambda a: a + 100, small, dtype=np.int64).tolist() == [-56, 0, 103, 100]
    assert_array_equal(lanewise(lambda a: a * 0.1, small, dtype=float), small * np.float32(0.1))
    assert_array_equal(
        lanewise(lambda a, b: a / b, small, small | 7, dtype=float), small / (small | 7)
    )


@pytest.mark.parametrize(
    "a, b, expected",
    [
        (np.float16, bfloat16, np.float32),
        (float8_e4m3fn, float8_e5m2, np.float16),
        (float8_e5m2, bfloat16, bfloat16),
        (np.uint8, bfloat16, bfloat16),
        (np.int8, float8_e4m3fn, np.float16),
        *(
            (a, b, np.promote_types(a, b))
            for a in (*INTEGERS, bool)
            for b in (np.float16, np.float32)
        ),
    ],
)
def test_promotion(a, b, expected):
    a, b = format_of_dtype(a), format_of_dtype(b)
    assert promote(a, b).dtype == promote(b, a).dtype == expected


def test_two_vectors_promote_in_a_kernel():
    a, b = np.full(4, 1 + 2**-10, np.float16), np.full(4, 256, bfloat16)
    assert (lanewise(lambda a, b: a + b, a, b, dtype=float) == 257 + 2**-10).all()


def test_an_accumulator_may_start_as_zero():
    def kernel(x, out):
        total = 0
        for row in range(3):
            total += dk.load(x, (row, 0), 4)
        dk.store(out, 0, total)

    x, out = np.arange(12, dtype=np.float16).reshape(3, 4), np.zeros(4)
    run_once(kernel, x, out)
    assert_array_equal(out, x.sum(0))


def test_where_and_fma_take_scalars():
    def kernel(x, out):
        v = dk.load(x, 0, 4)
        dk.store(out, 0, dk.where((v > 0) & ~(v == 2), 0.1, -1))
        dk.store(out, 4, dk.where(x[1] > 0, v, 9))
        out[8] = dk.fma(x[1], x[2], x[3])

    out = np.zeros(9)
    run_once(kernel, np.arange(4, dtype=np.float32), out)
    assert_array_equal(out, [-1, np.float32(0.1), -1, np.float32(0.1), 0, 1, 2, 3, 5])


EVERY_OPERATOR = [
    *ARITHMETIC.values(),
    *INTEGER_ONLY.values(),
    comparisons,
    lambda a, b: a ** (b & 7),
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
@given(st.data())
def test_every_integer_operator_on_any_values(dtype, data):
    a, b = data.draw(hnp.arrays(dtype, (2, 8)))
    with np.errstate(all="ignore"):
        for function in EVERY_OPERATOR:
            expected = function(a, b)
            assert_same(lanewise(function, a, b, dtype=expected.dtype), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@given(st.data())
def test_every_float_operator_on_any_bits(dtype, data):
    a, b = data.draw(hnp.arrays(f"u{np.dtype(dtype).itemsize}", (2, 8))).view(dtype)
    with np.errstate(all="ignore"):
        assert_array_equal(
            lanewise(comparisons, a, b, dtype=np.int64), comparisons(wide(a), wide(b))
        )
        for function in ARITHMETIC.values():
            expected = (
                rounded(function(wide(a), wide(b)), dtype) if dtype in FP8 else function(a, b)
            )
            assert_same(lanewise(function, a, b), expected)
