"""NumPy's names on vectors, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.accuracy import evaluate, special_values
from tests.lanewise import assert_same, varied, wide


def calls(names):
    """Write a call for each name, and one for each result of a ufunc that has two."""
    for name in names.split():
        ufunc = getattr(np, name)
        call = f"np.{name}({', '.join('xy'[: ufunc.nin])})"
        yield from [call] if ufunc.nout == 1 else [f"{call}[0]", f"{call}[1]"]


def by_numpy(text, x, y):
    with np.errstate(all="ignore"):
        return eval(text, {"np": np, "x": x, "y": y})


OF_ALL = [
    *calls("add subtract multiply negative positive absolute square sign conjugate reciprocal"),
    *calls("floor_divide remainder divmod fmod less less_equal greater greater_equal equal"),
    *calls("not_equal logical_and logical_or logical_xor logical_not isnan isinf isfinite"),
    *("np.where(x < y, x, 1)", "np.real(x)", "np.imag(x)", "np.round(x)"),
]
EXTREMES = [
    *calls("maximum minimum fmax fmin"),
    *("np.clip(x, 1, 5)", "np.clip(x, None, y)", "np.clip(x, 2, None)"),
]
OF_FLOATS = [*calls("divide sqrt floor ceil trunc rint fabs modf"), "np.frexp(x)[0]"]
OF_INTEGERS = [*calls("bitwise_and bitwise_or bitwise_xor invert")]
OF_INTEGERS += ["np.left_shift(x, y & 7)", "np.right_shift(x, y & 7)", "np.power(x, y & 7)"]
ROUNDING = [
    *calls("exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan arcsin arccos arctan arctan2"),
    *calls("sinh cosh tanh arcsinh arccosh arctanh hypot power float_power logaddexp logaddexp2"),
    *calls("degrees radians deg2rad rad2deg copysign signbit nextafter"),
    *("np.ldexp(x, 3)", "np.angle(x)", "np.angle(x, deg=True)"),
]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_ufuncs_of_floats(rng, dtype):
    pairs = np.meshgrid(*[special_values(dtype)] * 2)
    x, y = (np.concatenate([a.ravel(), varied(dtype, rng)]) for a in pairs)
    x[np.isnan(x)], y[np.isnan(y)] = np.nan, np.nan  # NumPy's fmax minds a signalling NaN.
    for text, result in evaluate(OF_ALL + OF_FLOATS + EXTREMES, x, y).items():
        # NumPy does not say which of two zeros is the larger.
        compare = assert_array_equal if text in EXTREMES else assert_same
        compare(result, wide(by_numpy(text, x, y)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
def test_ufuncs_of_integers(rng, dtype):
    x, y = varied(dtype, rng), varied(dtype, rng)
    x[x == 0] = 1  # NumPy leaves the reciprocal of 0 to the host.
    for text, result in evaluate(OF_ALL + OF_INTEGERS + EXTREMES, x, y, np.int64).items():
        assert_array_equal(result, by_numpy(text, x, y), text)


@pytest.mark.slow
def test_each_other_name_means_what_it_does_in_numpy(rng):
    x, y = rng.normal(0, 1.5, (2, 256))
    for text, result in evaluate(ROUNDING, x, y).items():
        assert_allclose(result, by_numpy(text, x, y), rtol=1e-13, atol=1e-15, err_msg=text)
