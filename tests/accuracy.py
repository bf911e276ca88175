"""The error of each mathematical function, as the manual has it: `python -m tests.accuracy`."""

import cmath
import ctypes
import ctypes.util
import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
from ml_dtypes import bfloat16
from numba import cuda

import devkit as dk
from tests.lanewise import every_value, rounded
from tests.libdevice import libdevice_itself


class _LongDouble(ctypes.c_longdouble):
    """ctypes rounds its own long double to a Python float, and leaves a subclass alone."""


def from_libm(name):
    """Return the host's long double form of a function that NumPy lacks."""
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), f"{name}l")
    function.restype = _LongDouble

    def on_arrays(*arrays):
        function.argtypes = [ctypes.c_longdouble] * len(arrays)
        rows = zip(*(array.astype(float).tolist() for array in arrays), strict=True)
        return np.frombuffer(b"".join(bytes(function(*row)) for row in rows), np.longdouble)

    return on_arrays


def numpys(name):
    return getattr(np, re.sub("^a(?=sin|cos|tan)", "arc", name))


def spelled_here(text):
    """Name NumPy's function where `math` lacks one, as it lacks exp2 and cbrt in Python 3.10."""
    return re.sub(r"\bmath\.(\w+)", lambda m: m[0] if hasattr(math, m[1]) else f"np.{m[1]}", text)


# Each expression of the vectors x and y, with its value in long double.
_UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh "
_UNARY += "asinh acosh atanh degrees radians"
REAL = {
    **{spelled_here(f"math.{name}(x)"): numpys(name) for name in _UNARY.split()},
    **{f"math.{name}(x)": from_libm(name) for name in ("erf", "erfc", "lgamma")},
    "math.gamma(x)": from_libm("tgamma"),
    "dk.rsqrt(x)": lambda x: 1 / np.sqrt(x),
    "math.atan2(x, y)": np.arctan2,
    "math.hypot(x, y)": np.hypot,
    "math.pow(x, y)": np.power,
    "math.log(x, y)": lambda x, y: np.log(x) / np.log(y),
    "np.logaddexp(x, y)": np.logaddexp,
    "np.logaddexp2(x, y)": np.logaddexp2,
    "x // y": np.floor_divide,
    "x % y": np.remainder,
}
EXACT = {
    **{f"math.{name}(x)": numpys(name) for name in ("floor", "ceil", "trunc", "fabs")},
    "round(x)": np.rint,
    "np.sign(x)": np.sign,
    "math.modf(x)[0]": lambda x: np.modf(x)[0],
    "math.modf(x)[1]": lambda x: np.modf(x)[1],
    "math.frexp(x)[0]": lambda x: np.frexp(x)[0],
    "math.copysign(x, y)": np.copysign,
    "math.fmod(x, y)": np.fmod,
    "math.remainder(x, y)": from_libm("remainder"),
}
# These cancel near their zeros, so a result under 1 counts in the ulps of 1.
CANCELLING = "math.lgamma(x)", "np.logaddexp(x, y)", "np.logaddexp2(x, y)"
APPROXIMATED = {name: numpys(name) for name in dk.approx.__all__ if name != "rsqrt"}
APPROXIMATED["rsqrt"] = REAL["dk.rsqrt(x)"]
# Outside these, an approximation's error is absolute, and no count of ulps describes it.
ABSOLUTE = {
    "sin": (-math.pi, math.pi),
    "cos": (-math.pi, math.pi),
    "log": (0.5, 2),
    "log2": (0.5, 2),
}
DTYPES = np.float16, bfloat16, np.float32, np.float64


def kernel_of(expressions, lanes=2, **options):
    """Return a kernel of (xs, ys, out), which stores each expression of x and y in its own row."""
    lines = ["def kernel(xs, ys, out):", f"i = cuda.grid(1) * {lanes}"]
    lines += [f"x, y = dk.load(xs, i, {lanes}), dk.load(ys, i, {lanes})"]
    lines += [f"dk.store(out, ({row}, i), {text})" for row, text in enumerate(expressions)]
    names = {"cmath": cmath, "cuda": cuda, "dk": dk, "math": math, "np": np}
    exec("\n    ".join(lines), names)
    return cuda.jit(**options)(names["kernel"])


def evaluate(expressions, x, y=None, dtype=np.float64, **options):
    """Return a dict with the values of each expression."""
    out = np.zeros((len(expressions), x.shape[0]), dtype)
    kernel = kernel_of(expressions, **options)
    dk.launch(kernel, x.shape[0] // 64 + 1, 64, x, x if y is None else y, out)
    return dict(zip(expressions, out, strict=True))


def inputs(dtype):
    """Return every value of a narrow type, or else every float16 and bfloat16."""
    if dtype in (np.float32, np.float64):
        with np.errstate(invalid="ignore"):
            return np.concatenate([every_value(t).astype(dtype) for t in (np.float16, bfloat16)])
    return every_value(dtype)


def special_values(dtype):
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2, 3, limits.max, np.inf, np.nan]
    sizes = np.array(sizes, np.float64)
    return np.concatenate([sizes, -sizes]).astype(dtype)


def real_operands(dtype):
    """Return x and y: every pair of special values, then `inputs` beside random others."""
    rng, x = np.random.default_rng(0), inputs(dtype)
    if dtype in (np.float32, np.float64):
        with np.errstate(all="ignore"):  # Every other one gets random low bits.
            x[1::2] *= rng.uniform(1, 1 + 2**-7, len(x) // 2).astype(dtype)
    if dtype is np.float64:
        x = np.concatenate([x, rng.integers(0, 2**64, 2**14, np.uint64).view(dtype)])
    y = np.where(
        rng.random(len(x)) < 0.5, rng.permutation(x), rng.normal(0, 4, len(x)).astype(dtype)
    )
    pairs = np.meshgrid(*[special_values(dtype)] * 2)
    x, y = (np.concatenate([a.ravel(), b]) for a, b in zip(pairs, (x, y), strict=True))
    with np.errstate(invalid="ignore"):
        y[np.isnan(y)] = np.nan  # A narrow NaN does not keep its sign for copysign.
    return x, y


def ulp_of(size, dtype):
    limits = ml_dtypes.finfo(dtype)
    exponent = np.where(size, np.frexp(size)[1] - 1, limits.minexp)
    return np.ldexp(np.longdouble(1), np.maximum(exponent, limits.minexp) - limits.nmant)


def distances(result, expected, dtype):
    """Return how far each result is off.

    A wrong NaN, infinity or sign of zero is infinitely far, as is a result that `dtype` lacks.
    """
    limits, result = ml_dtypes.finfo(dtype), result.astype(np.longdouble)
    # Overflow counts as the next power of two, and FP8 saturates.
    top = limits.max.astype(float) if limits.bits == 8 else np.longdouble(2) ** limits.maxexp
    distance = abs(np.clip(result, -top, top) - np.clip(expected, -top, top))
    is_wrong = (expected == 0) & (result == 0) & (np.signbit(result) != np.signbit(expected))
    is_wrong |= np.isinf(expected) & np.isfinite(result) & (limits.bits > 8)
    is_wrong |= np.isnan(result) != np.isnan(expected)
    is_wrong |= abs(rounded(result, dtype).astype(np.longdouble) - result) > 0
    return np.where(is_wrong, np.inf, np.nan_to_num(distance))


def real_errors(dtype, functions=REAL):
    """Return the largest error of each expression, in ulps."""
    operands, errors = real_operands(dtype), {}
    with libdevice_itself():
        results = evaluate(list(functions), *operands)
    with np.errstate(all="ignore"):
        x, y = (a.astype(float).astype(np.longdouble) for a in operands)
        for text, exact in functions.items():
            expected = exact(x, y) if re.search(r"\by\b", text) else exact(x)
            size = np.maximum(abs(expected), text in CANCELLING)
            each = distances(results[text], expected, dtype) / ulp_of(size, dtype)
            errors[text] = float(each.max())
    return errors


def approximation_error(name):
    """In float32, where neither the input nor the result is subnormal."""
    x, exact, tiny = inputs(np.float32), APPROXIMATED[name], np.finfo(np.float32).tiny
    low, high = ABSOLUTE.get(name, (-np.inf, np.inf))
    with np.errstate(all="ignore"):
        x = x[
            (low <= x) & (x <= high) & (abs(x) >= tiny) & (abs(exact(x.astype(float))) >= 2 * tiny)
        ]
        (result,), expected = evaluate([f"dk.approx.{name}(x)"], x).values(), exact(x.astype(float))
        unit = 1 if name in ABSOLUTE else ulp_of(expected, np.float32)
        return (distances(result, expected, np.float32) / unit).max()


def documented(page, dtype):
    """Return the figures in a dtype's column of the table of errors on a page of the manual."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    table = re.search(r"\| Expression \|.*?\n\n", text[text.index("## Errors") :], re.S)[0]
    head, _, *rows = (
        [cell.strip(" `") for cell in row.split("|")] for row in table.strip().split("\n")
    )
    return {spelled_here(row[1]): float(row[head.index(dtype)]) for row in rows}


def exceeding(errors, figures):
    """Return the errors that are beyond the manual's figures.

    Those of complex functions are the emulator's, and a GPU's instructions are less accurate.
    """
    assert errors.keys() == figures.keys()
    slack = {
        text: 0.01 if figure <= 0.5 else 0.1 * figure + 4 * dk.uses_gpu()
        for text, figure in figures.items()
    }
    return {text: error for text, error in errors.items() if error > figures[text] + slack[text]}


def print_table(columns):
    print("| Expression |", " | ".join(columns), "|\n| ---" + " | ---" * len(columns), "|")
    for text in next(iter(columns.values())):
        print(
            f"| `{text}` |", " | ".join(f"{errors[text]:.2f}" for errors in columns.values()), "|"
        )


def main():
    print_table({np.dtype(dtype).name: real_errors(dtype) for dtype in DTYPES})
    print("\n| `dk.approx.` | Error in float32 |\n| --- | --- |")
    for name in dk.approx.__all__:
        unit = (
            "absolute, on [{:.3g}, {:.3g}]".format(*ABSOLUTE[name]) if name in ABSOLUTE else "ulp"
        )
        print(f"| `{name}` | {approximation_error(name):.3g} {unit} |")


if __name__ == "__main__":
    main()
