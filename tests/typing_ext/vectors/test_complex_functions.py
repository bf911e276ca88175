"""`cmath` and NumPy's ufuncs on complex vectors, and on one loaded complex number."""

import cmath

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.accuracy import documented, evaluate, exceeding
from tests.complex_accuracy import (
    EVERYWHERE,
    PARTS,
    complex_errors,
    joined,
    on_device,
    special_pairs,
)
from tests.libdevice import IS_CUDA_12

# These errors of complex64 are larger with CUDA 12's libdevice than the manual's table says.
WITH_CUDA_12 = {
    "cmath.log(x)": 1.82,
    "cmath.atan(x)": 2.28,
    "cmath.phase(x)": 1.82,
    "cmath.log(x, y)": 3.80,
}


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_every_function_has_its_documented_error(part):
    """This covers both sides of each cut, the poles, and the ends of the range."""
    figures = documented("complex.md", f"complex{2 * np.finfo(part).bits}")
    if IS_CUDA_12 and part is np.float32:
        figures |= WITH_CUDA_12
    assert not exceeding(complex_errors(part), figures)


@pytest.mark.slow
@pytest.mark.parametrize("part", [np.float32, np.float16, np.float64])
def test_infinities_and_nans_give_what_c_defines(part):
    pairs = special_pairs(part)
    pairs = pairs[~np.isfinite(pairs).all(1)]
    functions = {
        text: f for text, f in EVERYWHERE.items() if "sign" not in text and "rect" not in text
    }
    functions |= {f"cmath.{name}(x)": getattr(np, name) for name in ("isnan", "isinf", "isfinite")}
    for text, result in on_device(functions, pairs).items():
        with np.errstate(all="ignore"):
            expected = functions[text](joined(*pairs.T)).astype(complex)
        # C leaves open some signs of zeros and infinities, beside a NaN or of an infinite angle.
        has_signs = ~np.isnan(expected) & np.isfinite(pairs).any(1)
        for ours, theirs in ((result.real, expected.real), (result.imag, expected.imag)):
            assert_allclose(abs(ours), abs(theirs), rtol=np.finfo(part).eps, err_msg=text)
            assert_array_equal(np.signbit(ours[has_signs]), np.signbit(theirs[has_signs]), text)


def test_special_values_of_the_other_functions():
    inf, nan = np.inf, np.nan
    x = joined(*np.array([[0, 0], [inf, 0], [-inf, 2], [0, inf], [1, 1]]).T).astype(np.complex64)
    expected = {
        "x ** 0": [1] * 5,
        "x ** 0.0": [1] * 5,
        "x ** dk.complex64(0, 0)": [1] * 5,
        "np.sign(x)": [0, 1, -1, 1j, x[4] / abs(x[4])],
        "cmath.rect(x.real, x.imag)": [0, inf, complex(inf, -inf), 0, cmath.rect(1, 1)],
        "np.expm1(x)": [0, inf, -1, complex(nan, nan), np.expm1(x[4])],
    }
    for text, result in evaluate(expected, x, dtype=complex).items():
        assert_allclose(
            result.view(float), np.array(expected[text], complex).view(float), 3e-7, err_msg=text
        )
    exact = evaluate(
        ["x ** 2.0", "x ** 4", "x ** -2", "x ** (y + 2)"], x[[0, 4]], x[[0, 0]], complex
    )
    assert [row[1] for row in exact.values()] == [2j, -4, -0.5j, 2j]
    assert exact["x ** (y + 2)"][0] == 0
    assert not evaluate(["x ** -600"], x[4:], dtype=complex)["x ** -600"].any()


@pytest.mark.parametrize("exponent", [np.int32(-3), np.uint8(200), np.int64(0)], ids=repr)
def test_a_whole_power_that_is_known_only_at_run_time(exponent):
    @cuda.jit
    def kernel(z, n):
        dk.store(z, 0, dk.load(z, 0, 2) ** n)

    z = np.array([1 + 1j, 0.5j])
    expected = [complex(w) ** int(exponent) for w in z]
    dk.launch(kernel, 1, 1, z, exponent)
    assert_allclose(z, expected, rtol=1e-13, atol=0)


@pytest.mark.slow
def test_ufuncs_and_real_vectors(rng):
    x, y = rng.normal(size=(2, 128)).view(complex)
    unary = "arccos arctanh sqrt exp log10 square reciprocal conjugate negative rint real imag abs"
    texts = [f"np.{name}(x)" for name in f"{unary} angle isfinite logical_not".split()]
    binary = "add multiply divide power float_power equal logical_and"
    texts += [f"np.{name}(x, y)" for name in binary.split()]
    texts += ["np.where(x.real > 0, x, y)", "np.round(x)", "2 ** x", "x ** y.imag", "x.real ** y"]
    expected = {text: eval(text, {"np": np, "x": x, "y": y}) for text in texts}
    expected |= {
        "cmath.polar(x)[0]": abs(x),
        "cmath.polar(x)[1]": np.angle(x),
        "cmath.sqrt(dk.concat(x.real, y.real))[:2]": np.sqrt(x.real + 0j),  # A pair is one number.
        "cmath.rect(2, x.real)": 2 * np.exp(1j * x.real),
        "complex(x.imag, 1)": x.imag + 1j,
        "dk.log2(x) + dk.sin(y)": np.log2(x) + np.sin(y),
    }
    for text, result in evaluate(expected, x, y, complex).items():
        assert_allclose(result, expected[text], rtol=1e-12, err_msg=text)


_CMATH = [name for name in dir(cmath) if callable(getattr(cmath, name)) and name[0] != "_"]
AS_NUMBAS = {
    "builtins": "complex(z); bool(z); not z; z and w; z or w; abs(z); pow(z, 3); z ** -2; z ** n; "
    "n ** z; z ** w; z ** 0.5; z == 1; z != w; z * True; sum((z, w)); type(z)(2); z.item(); "
    "isinstance(z, np.complex64); isinstance(z, float); z in (w, z); z in x; z is None",
    "cmath": "; ".join(f"cmath.{n}(z)" for n in _CMATH if n not in ("isclose", "polar", "rect"))
    + "; cmath.polar(z)[0]; cmath.polar(z)[1]; cmath.log(z, w); cmath.log(z, 2)",
    "numpy": "np.conj(z); np.real(z); np.imag(z); np.angle(z); np.angle(z, deg=True); "
    "np.arcsinh(z); np.maximum(z, w); np.less(z, w); np.logical_xor(z, w); np.sinc(z); "
    "np.bool_(z); np.complex128(z); np.isscalar(z); "
    "np.array_equal(z, w); np.count_nonzero(z); np.finfo(z).bits; np.any(z); np.sin(z, spare)[0]",
}


@pytest.mark.slow
@pytest.mark.parametrize("group", AS_NUMBAS)
def test_a_loaded_number_does_what_numbas_own_does(group):
    texts, x = AS_NUMBAS[group].split("; "), np.complex64([1.5 + 2j, -3 + 0.5j])

    def results(source):
        lines = ["def kernel(x, n, spare, out):", f"z, w = {source}"]
        lines += [f"out[{row}] = {text}" for row, text in enumerate(texts)]
        names = {"cmath": cmath, "dk": dk, "np": np}
        exec("\n    ".join(lines), names)
        out = np.full(len(texts), np.nan, complex)
        dk.launch(cuda.jit(names["kernel"]), 1, 1, x, 3, np.zeros(1, np.complex64), out)
        return out

    differing = ~np.isclose(results("dk.load(x, 0, 2)"), results("x[0], x[1]"), rtol=3e-6)
    assert not list(np.array(texts)[differing])


@pytest.mark.slow
@pytest.mark.parametrize("part", [np.float32, np.float16])
def test_single_precision_brings_in_no_float64(part):
    @cuda.jit
    def kernel(x):
        z = dk.load(x, 0, 2)
        dk.store(x, 0, cmath.sqrt(z) / cmath.log(z) + cmath.asin(z) * cmath.atanh(z) + z**-3)

    summary = dk.summary(kernel, dk.view(np.ones(4, part), dk.Complex(part)))
    assert ".f64" not in summary.ptx and summary.local_bytes == 0


def test_cmath_takes_a_pair_as_one_number_and_widens_one_complex32():
    def kernel(out):
        out[0], out[1] = cmath.sqrt(dk.float32x2(-3, 4)), cmath.sqrt(dk.complex32(0, 4))

    dk.launch(cuda.jit(kernel), 1, 1, out := np.zeros(2, np.complex64))
    np.testing.assert_allclose(out, [1 + 2j, 2**0.5 * (1 + 1j)], 1e-6)
