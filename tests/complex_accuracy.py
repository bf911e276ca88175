"""The error of each complex function, as the manual has it: `python -m tests.complex_accuracy`."""

import numpy as np

import devkit as dk
from tests.accuracy import distances, evaluate, numpys, print_table, special_values, ulp_of
from tests.libdevice import libdevice_itself

PARTS = np.float16, np.float32, np.float64
_IN_CMATH = "sqrt exp log log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
# Each expression of the vectors x and y, with its value in long double.
EVERYWHERE = {
    **{f"cmath.{name}(x)": numpys(name) for name in _IN_CMATH.split()},
    "np.log2(x)": np.log2,
    "np.sign(x)": lambda x: np.where(x == 0, 0, joined(x.real / abs(x), x.imag / abs(x))),
    "abs(x)": abs,
    "cmath.phase(x)": np.angle,
    "cmath.rect(x.real, x.imag)": lambda x: joined(
        x.real * np.cos(x.imag), x.real * np.sin(x.imag)
    ),
}
# These lose accuracy as their operands grow, or have no special values that C defines.
MODERATE = {
    "x * y": np.multiply,
    "x / y": np.divide,
    "x ** 3": lambda x: x * x * x,
    "x ** y.real": lambda x, y: np.exp(y.real * np.log(x)),
    "x ** y": lambda x, y: np.exp(y * np.log(x)),
    "cmath.log(x, y)": lambda x, y: np.log(x) / np.log(y),
    "np.exp2(x)": lambda x: np.exp(x * np.log(np.longdouble(2))),
    "np.expm1(x)": np.expm1,
    "np.log1p(x)": lambda x: 2 * np.arctanh(x / (2 + x)),
}


def joined(real, imaginary):
    """Return complex long doubles, without the product that would turn an infinity into NaN."""
    return np.stack([real, imaginary], -1).astype(np.longdouble).view(np.clongdouble)[..., 0]


def on_device(expressions, *operands):
    """Evaluate expressions of operands that are given as arrays of (real, imaginary) rows."""
    views = [dk.view(z.reshape(-1), dk.Complex(z.dtype)) for z in operands]
    with libdevice_itself():
        return evaluate(list(expressions), *views, dtype=np.complex128)


def special_pairs(part):
    return np.stack(np.meshgrid(*[special_values(part)] * 2), -1).reshape(-1, 2)


def finite_operands(part, rng, count=4096):
    """Return numbers of every size, and others near 0, the unit circle, the poles and the cuts."""
    limits, shape = np.finfo(part), (count, 2)

    def sized(low, high):
        return rng.choice([-1, 1], shape) * np.exp2(rng.uniform(low, high, shape))

    angles, pairs = rng.uniform(-4, 4, count), special_pairs(part)
    sets = [
        pairs[np.isfinite(pairs).all(1)],
        sized(limits.minexp - limits.nmant, limits.maxexp - 0.01),
        sized(-30, min(30, limits.maxexp - 1)),
        rng.normal(0, 2, shape),
        rng.uniform(-1, 1, shape) * [1.1 * np.log(float(limits.max)), 4],
        rng.uniform(-1, 1, shape) * [4, 1.1 * np.log(float(limits.max))],
        np.stack([np.cos(angles), np.sin(angles)], -1),
        rng.choice([-1, 0, 1], shape) + sized(-2 * limits.nmant, 0),
        rng.normal(0, 2, shape) * rng.integers(0, 2, shape),
    ]
    return np.concatenate(sets).astype(part)


def moderate_operands(part, rng, count=16384):
    """Return numbers whose magnitudes lie between 2^-10 and 4."""
    angles, sizes = rng.uniform(-np.pi, np.pi, count), 4 * rng.uniform(2**-6, 1, count) ** 2
    return (np.stack([np.cos(angles), np.sin(angles)], -1) * sizes[:, None]).astype(part)


def _largest_errors(functions, part, *operands):
    results, errors = on_device(functions, *operands), {}
    with np.errstate(all="ignore"):
        numbers = [joined(*z.T) for z in operands]
        for text, exact in functions.items():
            expected = exact(*numbers[: 1 + ("y" in text)]).astype(np.clongdouble)
            # The magnitude and the phase of a complex32 are float32.
            dtype = np.result_type(part, "f") if text in ("abs(x)", "cmath.phase(x)") else part
            sizes = abs(np.stack([expected.real, expected.imag]))
            sizes[~(np.log2(sizes) < np.finfo(dtype).maxexp)] = 0  # One part may overflow alone.
            ulp = ulp_of(sizes.max(0), dtype)
            apart = [distances(f(results[text]), f(expected), dtype) for f in (np.real, np.imag)]
            errors[text] = float((np.maximum(*apart) / ulp).max())
    return errors


def complex_errors(part):
    """Return the largest error of each expression, in ulps of the result's larger part."""
    rng = np.random.default_rng(0)
    x, y = (moderate_operands(part, rng) for _ in range(2))
    everywhere = _largest_errors(EVERYWHERE, part, finite_operands(part, rng))
    return everywhere | _largest_errors(MODERATE, part, x, y)


if __name__ == "__main__":
    print_table({f"complex{2 * np.finfo(part).bits}": complex_errors(part) for part in PARTS})
