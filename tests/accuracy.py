"""The error of each mathematical function on all 16-bit inputs: `python -m tests.accuracy`."""

import functools
import math

import ml_dtypes
import numpy as np
from ml_dtypes import bfloat16

import devkit as dk
from tests.lanewise import every_value, lanewise, rounded, wide

EXACT = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sqrt")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf),
    "pow": lambda x: np.power(x, 1.5),
    "hypot": lambda x: np.hypot(x, 1.5),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
}
APPROXIMATED = EXACT | {"tanh": np.tanh, "reciprocal": lambda x: 1 / x}
# Outside these, an approximation's error is absolute, and no count of ulps describes it.
ABSOLUTE = {
    "sin": (-math.pi, math.pi),
    "cos": (-math.pi, math.pi),
    "log": (0.5, 2),
    "log2": (0.5, 2),
}


@functools.cache
def on_vectors(function):
    return (lambda v: function(v, 1.5)) if function in (dk.pow, dk.hypot) else lambda v: function(v)


def inputs(dtype):
    if dtype in (np.float32, np.float64):
        with np.errstate(invalid="ignore"):
            return np.concatenate([every_value(t).astype(dtype) for t in (np.float16, bfloat16)])
    return every_value(dtype)


def largest_error(function, exact, x, in_ulps=True):
    """Infinite if a NaN, an infinity or a saturated value is wrong."""
    limits = ml_dtypes.finfo(x.dtype)
    with np.errstate(all="ignore"):
        result, expected = wide(lanewise(on_vectors(function), x)), exact(wide(x))
        nearest = wide(rounded(expected, x.dtype.type))
        is_special = ~(np.abs(expected) <= float(limits.max))
        exponent = np.where(expected, np.frexp(expected)[1] - 1, limits.minexp)
        ulp = np.ldexp(1.0, np.maximum(exponent, limits.minexp) - limits.nmant) if in_ulps else 1
        is_right = (result == nearest) | np.isnan(result) & np.isnan(nearest)
        errors = np.where(
            is_special, np.where(is_right, 0, np.inf), np.abs(result - expected) / ulp
        )
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()


def approximation_error(name):
    """In float32, where neither the input nor the result is subnormal."""
    x, exact, tiny = inputs(np.float32), APPROXIMATED[name], np.finfo(np.float32).tiny
    low, high = ABSOLUTE.get(name, (-np.inf, np.inf))
    with np.errstate(all="ignore"):
        x = x[(low <= x) & (x <= high) & (np.abs(x) >= tiny) & (np.abs(exact(wide(x))) >= 2 * tiny)]
    return largest_error(getattr(dk.approx, name), exact, x, in_ulps=name not in ABSOLUTE)


def main():
    print("| Function | float16 | bfloat16 | float32 |\n| --- | --- | --- | --- |")
    for name, exact in EXACT.items():
        errors = [
            largest_error(getattr(dk, name), exact, inputs(t))
            for t in (np.float16, bfloat16, np.float32)
        ]
        print(f"| `{name}` |", " | ".join(f"{error:.2f}" for error in errors), "|")
    print("\n| `dk.approx.` | Error in float32 |\n| --- | --- |")
    for name in dk.approx.__all__:
        unit = (
            "absolute, on [{:.3g}, {:.3g}]".format(*ABSOLUTE[name]) if name in ABSOLUTE else "ulp"
        )
        print(f"| `{name}` | {approximation_error(name):.3g} {unit} |")


if __name__ == "__main__":
    main()
