import cmath
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda, types
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.lanewise import run_once
from typing_ext.compat import Conversion, cuda_target
from typing_ext.compat.kernels import compiling

PARTS = [np.float16, np.float32, np.float64]


@cuda.jit
def in_runs(x, y, out):
    i = cuda.grid(1) * 4
    a, b = dk.load(x, i, 4), dk.load(y, i, 4)
    results = a + b, a - b, a * b, a / b, -a.conjugate(), dk.exp(a), 2 * a / 4 + 1
    for row in range(7):
        dk.store(out, (row, i), results[row])
    dk.store(out, (7, i), abs(a))
    dk.store(out, (8, i), a.dtype(b.imag, a.real))


@cuda.jit
def one_by_one(x, y, out):
    i = cuda.grid(1)
    if i < x.size:
        a, b = x[i], y[i]
        results = a + b, a - b, a * b, a / b, -a.conj(), cmath.exp(a), 2 * a / 4 + 1
        for row in range(7):
            out[row, i] = results[row]
        out[7, i], out[8, i] = abs(a), a.dtype(b.y, a.x)


def as_complex(parts):
    return parts[..., ::2].astype(np.longdouble) + 1j * parts[..., 1::2].astype(np.longdouble)


def results(kernel, x, y):
    out = np.zeros((9, len(x)), x.dtype)
    dk.launch(kernel, 1, 32, *(dk.view(a, dk.Complex(x.dtype)) for a in (x, y, out)))
    with np.errstate(invalid="ignore"):
        return as_complex(out)


@pytest.mark.parametrize("kernel", [in_runs, one_by_one])
@pytest.mark.parametrize("part", PARTS)
@given(
    st.lists(st.floats(-8, 8, width=16).filter(lambda x: abs(x) > 0.01), min_size=28, max_size=28)
)
def test_every_operator(kernel, part, numbers):
    x, y = np.array(numbers, part).reshape(2, 14)
    a, b = as_complex(x), as_complex(y)
    expected = [
        a + b,
        a - b,
        a * b,
        a / b,
        -a.conj(),
        np.exp(a),
        a / 2 + 1,
        abs(a),
        b.imag + 1j * a.real,
    ]
    limits = np.finfo(part)
    assert_allclose(results(kernel, x, y), expected, rtol=4 * limits.eps, atol=limits.tiny)


@pytest.mark.parametrize("part", PARTS)
def test_division_and_abs_at_the_ends_of_the_range(part):
    top, bottom = np.finfo(part).max, np.finfo(part).smallest_subnormal
    x = np.array([top, top, 3 * bottom, 4 * bottom, top * 0.3, top * 0.4, 1, 1], part)
    y = np.array([top, -top, 4 * bottom, -3 * bottom, 1, 1, 0, 0], part)
    out, eps = results(in_runs, x, y), np.finfo(part).eps
    assert_allclose(out[3, :3], as_complex(x)[:3] / as_complex(y)[:3], rtol=4 * eps)
    assert_allclose(out[7, 1:3], [5 * bottom, top / 2], rtol=2 * eps)
    assert np.isinf(out[3, 3].imag)


def test_exp_does_not_overflow_early():
    x = np.array([89, np.pi / 4, np.inf, 0], np.float32)
    out = results(in_runs, x, x)[5]
    assert_allclose(out[0], np.exp(as_complex(x)[0]), rtol=1e-6)
    assert out[1].imag == 0


def test_mixing_with_numbas_numbers():
    def kernel(z, out):
        h = dk.complex32(1, 2)
        h += 0.5
        out[0], out[1] = z[0] * h, np.complex128(h) * 1e-9j
        out[2], out[3] = h == 1.5 + 2j, dk.complex128(z[0]) ** 2
        v = dk.load(z, 0, 2)
        out[4], out[5] = (v * 1j).sum(), dk.dot(v, v) + v[1]

    z, out = np.array([1 + 2**-20, 2j], np.complex64), np.zeros(6, np.complex128)
    run_once(kernel, z, out)
    a, b = z.astype(np.complex128)
    expected = [a * (1.5 + 2j), 1e-9j * (1.5 + 2j), 1, a * a, (a + b) * 1j, a * a + b * b + b]
    assert_allclose(out, expected, rtol=2e-7)


PAIRS = {
    16: [dk.half2_type, dk.complex32_type],
    32: [dk.float32x2_type, dk.complex64_type, types.complex64],
    64: [dk.float64x2_type, dk.complex128_type, types.complex128],
}


@pytest.mark.parametrize("source", PAIRS)
@pytest.mark.parametrize("target", PAIRS)
def test_how_conversions_rank(source, target):
    ranks = [Conversion.exact, Conversion.safe, Conversion.unsafe]
    expected = ranks[np.sign(target - source)]
    for a, b in [(a, b) for a in PAIRS[source] for b in PAIRS[target]]:
        if not (isinstance(a, types.Complex) and isinstance(b, types.Complex)):
            assert cuda_target.typing_context.can_convert(a, b) == expected, (a, b)


def test_overloads_prefer_widening_and_the_very_same_type():
    halve = cuda.jit(["float32(complex64)", "float64(complex128)"], device=True)(
        lambda z: z.imag / 3
    )
    square = cuda.jit(device=True)(lambda x: x * x)

    def kernel(out):
        out[0], out[1] = halve(dk.float32x2(0, 1)), halve(dk.float64x2(0, 1))
        out[2], out[3] = square(dk.complex64(1, 2)), square(dk.float32x2(1, 2))

    out = np.zeros(4, np.complex128)
    run_once(kernel, out)
    assert out.tolist() == [np.float32(1 / 3), 1 / 3, -3 + 4j, 1 + 4j]


BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift"
OPERATORS = [getattr(operator, name) for name in BINARY.split()]
OPERATORS += [getattr(operator, f"i{name.rstrip('_')}") for name in BINARY.split()]
OPERATORS += [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")]
OPERATORS += [divmod, pow, min, max]
UNARY = [
    operator.neg,
    operator.pos,
    operator.invert,
    operator.not_,
    operator.truth,
    abs,
    round,
    bool,
]


@pytest.mark.parametrize("pair", [dk.half2_type, dk.float32x2_type, dk.float64x2_type], ids=str)
def test_no_operator_reads_two_lanes_as_a_complex_number(pair):
    context = cuda_target.typing_context
    others = [
        pair,
        types.float64,
        types.int32,
        types.complex64,
        types.complex128,
        dk.complex32_type,
    ]
    calls = [(f, args) for f in OPERATORS for t in others for args in ((pair, t), (t, pair))]
    accepted = 0
    for function, args in calls + [(f, (pair,)) for f in UNARY]:
        try:
            with compiling():
                callee = context.resolve_value_type(function)
                result = context.resolve_function_type(callee, args, {})
        except dk.KernelTypeError:
            continue
        assert result.return_type.count == 2, (function, args)
        is_real = "complex" not in str(args)
        assert not is_real or "complex" not in str(result), (function, args)
        accepted += is_real
    assert accepted == 24 * 6 + 4


def test_an_epilog_sees_complex32_as_complex64():
    x = np.array([2048, 1, 3, 4], np.float16)
    b, c = np.array([1 + 0j, 1j], np.complex64), np.array([1.0, 0], np.float32)
    result = dk.apply(dk.view(x, dk.complex32), dk.bias(b) | dk.bias(c))
    assert result.dtype == dk.np_float16x2
    assert_array_equal(result.view(np.float16), [2050, 1, 3, 5])
    assert dk.apply(c, dk.bias(b)).tolist() == [2, 1j]


@pytest.mark.parametrize("number", [dk.complex32, dk.complex64, dk.complex128], ids=repr)
def test_an_element_is_one_access(number):
    @cuda.jit
    def kernel(x):
        x[0] = x[1] * x[2]

    ptx = dk.summary(kernel, dk.view(np.zeros(6, number.real_dtype), number)).ptx
    assert (ptx.count("ld.global"), ptx.count("st.global")) == (2, 1)
