"""The functions of floats that libdevice lacks, as Python and NumPy define them."""

import math

from .formulas import Lanes, call, copysign, is_finite, is_nan, where


def degrees(x: Lanes) -> Lanes:
    return x * (180 / math.pi)


def radians(x: Lanes) -> Lanes:
    return x * (math.pi / 180)


def sign(x: Lanes) -> Lanes:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def signbit(x: Lanes) -> Lanes:
    return copysign(1, x) < 0


def modf(x: Lanes) -> tuple[Lanes, Lanes]:
    whole = call("trunc", x)
    return copysign(where(whole.equals(x), 0, x - whole), x), whole


def log_in_base(x: Lanes, base: Lanes) -> Lanes:
    return call("log2", x) / call("log2", base)


def signed_power(x: Lanes, y: Lanes) -> Lanes:
    """Return x ** y from |x| ** y, since the hardware's power goes through a logarithm."""
    size, half = where(y.equals(0) | abs(x).equals(1), 1, call("pow", abs(x), y)), y * 0.5
    is_whole, is_even = call("rint", y).equals(y), call("rint", half).equals(half)
    of_a_fraction = where(is_finite(x) & (x < 0), math.nan, size)
    return where(is_whole, where(is_even, size, copysign(size, x)), of_a_fraction)


def logaddexp(x: Lanes, y: Lanes) -> Lanes:
    return where(x > y, x, y) + call("log1p", call("exp", _below_the_larger(x, y)))


def logaddexp2(x: Lanes, y: Lanes) -> Lanes:
    rest = call("log1p", call("exp2", _below_the_larger(x, y)))
    return where(x > y, x, y) + rest * math.log2(math.e)


def _below_the_larger(x: Lanes, y: Lanes) -> Lanes:
    return where(x.equals(y), 0, -abs(x - y))  # Equal infinities have no difference.


def floored_division(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Return the quotient rounded down, and the remainder, which has the divisor's sign."""
    rest = call("fmod", x, y)
    is_opposite = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    # The quotient toward zero is a whole number but for its rounding error.
    quotient = (x - rest) / y
    quotient = where(is_opposite, quotient - 1, quotient)
    below = call("floor", quotient)
    quotient = where(is_finite(below) & (quotient - below > 0.5), below + 1, below)
    plain = x / y
    quotient = where(y.equals(0), plain, where(is_nan(rest), rest, copysign(quotient, plain)))
    return quotient, copysign(where(is_opposite, rest + y, rest), y)


def floordiv(x: Lanes, y: Lanes) -> Lanes:
    return floored_division(x, y)[0]


def mod(x: Lanes, y: Lanes) -> Lanes:
    return floored_division(x, y)[1]
