import cmath
import contextlib
import inspect
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numba.core.errors import NumbaError
from numba.cuda import types
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.accuracy import (
    ABSOLUTE,
    DTYPES,
    EXACT,
    REAL,
    approximation_error,
    documented,
    evaluate,
    exceeding,
    real_errors,
    real_operands,
)
from tests.lanewise import FP8, assert_same, lanewise, rounded, run_once, varied, wide
from typing_ext.compat import cuda_target
from typing_ext.compat.kernels import compiling


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FP8, *DTYPES])
def test_every_function_has_its_documented_error(dtype):
    """No result of a special value is wrong either, since that counts as an infinite error."""
    column = np.dtype(dtype).name if dtype in DTYPES else "float16"
    figures = documented("math.md", column) | dict.fromkeys(EXACT, 0)
    assert not exceeding(real_errors(dtype, REAL | EXACT), figures)


@pytest.mark.slow
@pytest.mark.parametrize("module", [math, cmath], ids=["math", "cmath"])
def test_whatever_numba_has_for_scalars_takes_vectors(module):
    context, found = cuda_target.typing_context, set()
    lanes = {types.float32: dk.float32x4_type, types.int32: dk.int32x4_type}
    lanes[types.complex64] = dk.complex64x4_type

    def result(function, args):
        with compiling(), contextlib.suppress(ValueError, NumbaError):
            return context.resolve_function_type(context.resolve_value_type(function), args, {})

    first = types.float32 if module is math else types.complex64
    for name, function in inspect.getmembers(module, inspect.isbuiltin):
        seconds = {"ldexp": types.int32}
        for args in [(first,), (types.float32, seconds.get(name, types.float32))]:
            if result(function, args):
                found.add(name)
                assert "x4" in str(result(function, tuple(map(lanes.get, args))).return_type), name
    assert {"atanh", "isfinite", "frexp" if module is math else "polar"} <= found


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, *FP8, bfloat16, np.float32, np.float64])
def test_the_functions_of_a_floats_bits(dtype):
    x, y = real_operands(dtype)
    texts = "math.nextafter(x, y)", "math.frexp(x)[1]", "math.ldexp(x, y.astype(np.int32))"
    following, exponents, scaled = evaluate(texts, x, y).values()
    is_finite = np.isfinite(wide(x))
    with np.errstate(all="ignore"):
        assert_same(following, wide(np.where(x == y, y, np.nextafter(x, y))))
        assert_array_equal(exponents[is_finite], np.frexp(wide(x))[1][is_finite])
        shifts = np.clip(np.nan_to_num(wide(y)), -5000, 5000).astype(int)
        assert_same(scaled, wide(rounded(np.ldexp(wide(x).astype(np.longdouble), shifts), dtype)))


@pytest.mark.slow
def test_devkits_names_mean_the_same():
    unary = "exp exp2 log log2 sqrt sin cos floor ceil trunc round"
    calls = {f"dk.{name}(x)": f"np.{name}(x)" for name in unary.split()}
    calls |= {
        "dk.erf(x)": "math.erf(x)",
        "dk.hypot(x, y)": "np.hypot(x, y)",
        "dk.pow(x, y)": "x**y",
    }
    x = np.float32([0.3, 2.5, -7.6, 0])
    results = evaluate([*calls, *calls.values()], x, x[::-1].copy())
    for ours, theirs in calls.items():
        assert_same(results[ours], results[theirs])


def test_a_scalar_may_stand_beside_a_vector():
    x = np.float32([-7.5, -0.25, 1.5, 6])
    expected = {
        "math.atan2(1, x)": np.arctan2(1, x),
        "math.log(abs(x), 2)": np.log2(abs(x)),
        "math.ldexp(x, -1)": x / 2,
        "math.ldexp(0.5, x.astype(np.int8))": np.ldexp(0.5, x.astype(int)),
        "divmod(x, 2)[0]": x // 2,
        "divmod(7, x)[1]": 7 % x,
        "divmod(x.astype(np.int32), 4)[1]": x.astype(int) % 4,
    }
    assert_allclose([*evaluate(expected, x).values()], [*expected.values()], rtol=4e-7)


@pytest.mark.parametrize("name", dk.approx.__all__)
def test_the_approximations(name):
    bound = 2**-20 if name in ABSOLUTE else {"exp": 128, "tanh": 2**13}.get(name, 3)
    assert approximation_error(name) <= bound


@pytest.mark.parametrize("dtype", [float8_e4m3fn, bfloat16, np.float32, np.float64])
def test_clamp_copysign_and_classes(rng, dtype):
    a, b = varied(dtype, rng), rng.normal(size=4096).astype(dtype)
    clamped = lanewise(lambda a, b: dk.copysign(dk.clamp(a, 0.5, 6), b), a, b)
    assert_same(clamped, np.copysign(np.clip(wide(a), 0.5, 6), wide(b)).astype(dtype))
    kinds = lanewise(
        lambda a: dk.isnan(a) * 1 + math.isinf(a) * 2 + dk.isfinite(a) * 4, a, dtype=int
    )
    assert_array_equal(kinds, np.isnan(wide(a)) + 2 * np.isinf(wide(a)) + 4 * np.isfinite(wide(a)))


def test_pythons_own_spellings():
    def kernel(out):
        v = dk.float32x2(0.5, 2.5)
        results = math.exp(v), math.log2(v), math.floor(v), round(v), v**3, pow(2, v), math.tanh(v)
        for row, result in enumerate(results):
            dk.store(out, (row, 0), result)

    out, v = np.zeros((7, 2)), np.array([0.5, 2.5])
    run_once(kernel, out)
    assert_allclose(out, [np.exp(v), np.log2(v), [0, 2], [0, 2], v**3, 2**v, np.tanh(v)], rtol=1e-6)


@pytest.mark.parametrize(
    "dtype", [float8_e5m2, np.float16, bfloat16, np.float32, np.float64, np.int32]
)
def test_scalars(dtype):
    def kernel(x, out):
        out[0], out[1], out[2] = dk.sqrt(x[0]), dk.clamp(x[0], x[1], x[1]), dk.floor(x[0])
        out[3] = dk.pow(x[0], x[1])

    out = np.zeros(4)
    run_once(kernel, np.array([2, 3]).astype(dtype), out)
    assert_allclose(out, [math.sqrt(2), 3, 2, 8], rtol=1e-15 if dtype is np.float64 else 2e-7)


def test_integer_vectors():
    x = np.array([4, 9, 2**31 - 1, 0], np.int32)
    assert_array_equal(lanewise(lambda v: dk.floor(v), x), x)
    assert_array_equal(lanewise(lambda v: dk.sqrt(v), x, dtype=float), np.sqrt(x.astype("f")))
