"""Complex functions of x + yi, with the branch cuts and special values of C99's Annex G.

A second operand is c + di. The inverse functions use W. Kahan's formulas, in which the sign of a
zero picks the side of a cut. Every case is computed and then selected, so that no warp diverges.
"""

import math

from .formulas import (
    Lanes,
    atan2,
    call,
    copysign,
    cos_and_sin,
    fma,
    hypot,
    is_finite,
    is_infinite,
    is_nan,
    maximum,
    where,
)

Parts = tuple[Lanes, Lanes]  # real, then imaginary
_LOG_2 = math.log(2)
_LARGE_EXPONENT = 80  # Beyond it, e^x is applied as two factors, since it may overflow alone.


def product(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    return fma(x, c, -(y * d)), fma(x, d, y * c)


def times_real(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    return x * c, y * c


def real_times(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    return x * c, x * d


def over_real(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    return x / c, y / c


def _scale_into_range(x: Lanes, y: Lanes) -> Lanes:
    """Return a power of four that takes the larger part away from both ends of the range."""
    size, boost = maximum(abs(x), abs(y)), 2.0 ** (2 * x.limits.nmant + 4)
    is_huge, is_tiny = size > float(x.limits.max) / 2, size < float(x.limits.tiny) * boost
    return where(is_huge, 0.25, where(is_tiny, boost, Lanes(x.like(1))))


def quotient(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    """Divide by Smith's method, on scaled operands."""
    above, below = _scale_into_range(x, y), _scale_into_range(c, d)
    # Multiplying both by -i makes the divisor's real part the larger.
    turn = abs(c) < abs(d)
    x, y = where(turn, y, x) * above, where(turn, -x, y) * above
    c, d = where(turn, d, c) * below, where(turn, -c, d) * below
    ratio = where(c.equals(0), d, d / c)
    size, undo = fma(d, ratio, c), below / above
    return fma(y, ratio, x) / size * undo, fma(-x, ratio, y) / size * undo


def magnitude(x: Lanes, y: Lanes) -> Lanes:
    return hypot(x, y)


def phase(x: Lanes, y: Lanes) -> Lanes:
    return atan2(y, x)


def polar(x: Lanes, y: Lanes) -> Parts:
    return hypot(x, y), atan2(y, x)


def isnan(x: Lanes, y: Lanes) -> Lanes:
    return is_nan(x) | is_nan(y)


def isinf(x: Lanes, y: Lanes) -> Lanes:
    return is_infinite(x) | is_infinite(y)


def isfinite(x: Lanes, y: Lanes) -> Lanes:
    return is_finite(x) & is_finite(y)


def rint(x: Lanes, y: Lanes) -> Parts:
    return call("rint", x), call("rint", y)


def sign(x: Lanes, y: Lanes) -> Parts:
    """Return z / |z|, or 0 for 0. One infinite part gives the direction of its axis."""
    scale, is_zero = _scale_into_range(x, y), x.equals(0) & y.equals(0)
    size = hypot(x * scale, y * scale)

    def part(own: Lanes, other: Lanes) -> Lanes:
        on_axis = where(is_infinite(own), copysign(1, own), 0)
        is_on_axis = is_zero | (is_infinite(own) ^ is_infinite(other))
        return where(is_on_axis, on_axis, where(is_infinite(own), math.nan, own * scale / size))

    return part(x, y), part(y, x)


def sqrt(x: Lanes, y: Lanes) -> Parts:
    scale = _scale_into_range(x, y)
    undo = where(scale < 1, 2, where(scale > 1, 2.0 ** -(x.limits.nmant + 2), scale))
    across = abs(x) * scale
    larger = call("sqrt", fma(across, 0.5, hypot(across, y * scale) * 0.5)) * undo
    smaller = where(larger.equals(0), 0, abs(y) / (larger + larger))
    larger, smaller = (where(is_infinite(y), math.inf, part) for part in (larger, smaller))
    return where(x < 0, smaller, larger), copysign(where(x < 0, larger, smaller), y)


def _log_of_magnitude(x: Lanes, y: Lanes) -> Lanes:
    """Return log |z| without forming |z|, which may overflow, or round to 1."""
    is_steep = abs(x) < abs(y)
    larger, smaller = abs(where(is_steep, y, x)), where(is_steep, x, y)
    ratio = where(smaller.equals(0), 0, smaller / larger)
    return where(isinf(x, y), math.inf, fma(call("log1p", ratio * ratio), 0.5, call("log", larger)))


def log(x: Lanes, y: Lanes) -> Parts:
    return _log_of_magnitude(x, y), atan2(y, x)


def log2(x: Lanes, y: Lanes) -> Parts:
    return _scaled(log(x, y), math.log2(math.e))


def log10(x: Lanes, y: Lanes) -> Parts:
    return _scaled(log(x, y), math.log10(math.e))


def _scaled(z: Parts, factor: float) -> Parts:
    return z[0] * factor, z[1] * factor


def log_in_base(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    return quotient(*log(x, y), *log(c, d))


def log1p(x: Lanes, y: Lanes) -> Parts:
    real, imaginary = log(x + 1, y)
    near_zero = call("log1p", fma(x, x + 2, y * y)) * 0.5
    return where((abs(x) < 0.5) & (abs(y) < 0.5), near_zero, real), imaginary


def _direction(y: Lanes, is_extreme: Lanes) -> Parts:
    """Return cos y and sin y. Beside a size of zero or infinity, a NaN cosine counts as 1."""
    cosine, sine = cos_and_sin(y)
    return where(is_extreme & ~is_finite(y), 1, cosine), sine


def _times(size: Lanes, factor: Lanes, is_zero: Lanes) -> Lanes:
    """Return a product, which where `is_zero` holds is a signed zero even beside inf or NaN."""
    return where(is_zero, copysign(0, size) * copysign(1, factor), size * factor)


def _exponential(function: str, x: Lanes, angle: Lanes) -> Parts:
    is_large = x > _LARGE_EXPONENT
    first = call(function, where(is_large, x * 0.5, x))
    second, (cosine, sine) = where(is_large, first, 1), _direction(angle, is_infinite(x))
    is_real = angle.equals(0) | x.equals(-math.inf)
    return first * cosine * second, where(is_real, copysign(0, sine), first * sine * second)


def exp(x: Lanes, y: Lanes) -> Parts:
    return _exponential("exp", x, y)


def exp2(x: Lanes, y: Lanes) -> Parts:
    return _exponential("exp2", x, y * _LOG_2)


def expm1(x: Lanes, y: Lanes) -> Parts:
    (real, imaginary), half = exp(x, y), call("sin", y * 0.5)
    below_one = half * half * -2  # This is cos y - 1.
    near_zero = fma(call("expm1", x), below_one + 1, below_one)
    return where(abs(x) < 0.5, near_zero, real - 1), imaginary


def rect(size: Lanes, angle: Lanes) -> Parts:
    cosine, sine = _direction(angle, size.equals(0) | is_infinite(size))
    return size * cosine, _times(size, sine, size.equals(0) | angle.equals(0))


def _sinh_and_decay(x: Lanes) -> Parts:
    """Return sinh x and e^-x, whose sum is cosh x, for an x that is not negative."""
    grown = call("expm1", x)
    decay = 1 / (grown + 1)
    return where(is_infinite(grown), grown, fma(grown, decay, grown) * 0.5), decay


def _hyperbolic(x: Lanes, y: Lanes, is_sinh: bool) -> Parts:
    is_large = abs(x) > _LARGE_EXPONENT
    odd, decay = _sinh_and_decay(where(is_large, abs(x) * 0.5, abs(x)))
    even, second = odd + decay, where(is_large, odd + odd, 1)
    odd, (cosine, sine) = copysign(odd, x), _direction(y, is_infinite(x))
    if is_sinh:
        real = _times(odd, cosine, x.equals(0)) * second
        return real, where(y.equals(0), y, even * sine * second)
    is_real = x.equals(0) | y.equals(0)
    imaginary = where(is_real, _times(x, sine, is_real), odd * sine * second)
    return even * cosine * second, imaginary


def sinh(x: Lanes, y: Lanes) -> Parts:
    return _hyperbolic(x, y, is_sinh=True)


def cosh(x: Lanes, y: Lanes) -> Parts:
    return _hyperbolic(x, y, is_sinh=False)


def tanh(x: Lanes, y: Lanes) -> Parts:
    (odd, decay), slope = _sinh_and_decay(abs(x)), call("tan", y)
    secant = fma(slope, slope, 1)  # This is its square.
    below = fma(secant * odd, odd, 1)
    is_flat = abs(x) > (x.limits.nmant + 4) * _LOG_2 / 2  # The real part rounds to 1 there.
    real = where(is_flat, where(is_nan(slope), slope, 1), secant * (odd + decay) * odd / below)
    imaginary = where(is_flat, slope / secant * 4 * decay * decay, slope / below)
    is_real = y.equals(0) | is_infinite(x)
    real = copysign(where(is_infinite(x), 1, where(x.equals(0), 0, real)), x)
    return real, where(is_real, copysign(0, slope), imaginary)


def _is_far(x: Lanes, y: Lanes) -> Lanes:
    """Return whether 1 is negligible beside z."""
    bound = 1 / float(x.limits.eps)
    return (abs(x) > bound) | (abs(y) > bound)


def _asinh_or_log(near: Lanes, x: Lanes, y: Lanes) -> Lanes:
    """Return asinh(near), or log(2 |z|) for a z that is far from the origin."""
    is_far = _is_far(x, y)
    result = call("asinh", where(is_far, hypot(x * 0.5, y * 0.5), near))
    return where(is_far, result + _LOG_2, result)


def asinh(x: Lanes, y: Lanes) -> Parts:
    (a, b), (c, d) = sqrt(1 + y, -x), sqrt(1 - y, x)
    angle = atan2(y, where(_is_far(x, y), abs(x), fma(a, c, -(b * d))))
    return copysign(_asinh_or_log(fma(a, d, -(b * c)), x, y), x), where(y.equals(0), y, angle)


def acos(x: Lanes, y: Lanes) -> Parts:
    (a, b), (c, d), is_far = sqrt(1 - x, -y), sqrt(1 + x, y), _is_far(x, y)
    angle = atan2(where(is_far, abs(y), a), where(is_far, x, c))
    angle = where(x.equals(0), math.pi / 2, where(is_far, angle, angle + angle))
    return angle, -copysign(_asinh_or_log(fma(c, b, -(d * a)), x, y), y)


def acosh(x: Lanes, y: Lanes) -> Parts:
    angle, size = acos(x, y)
    return abs(size), copysign(angle, y)


def atanh(x: Lanes, y: Lanes) -> Parts:
    across, is_far = abs(x), _is_far(x, y)
    short = 1 - across
    real = call("log1p", across * 4 / fma(short, short, y * y)) * 0.25
    is_at_pole = short.equals(0) & (abs(y) < 4 * math.sqrt(x.limits.tiny))
    real = where(is_at_pole, (_LOG_2 - call("log", abs(y))) * 0.5, real)
    half = hypot(x * 0.5, y * 0.5)
    real = where(is_far, across * 0.25 / half / half, real)
    angle = atan2(y + y, fma(short, 1 + across, -(y * y))) * 0.5
    is_upright = is_infinite(y) | (is_far & ~isnan(x, y))
    real = where(isinf(x, y) | x.equals(0), 0, real)
    return copysign(real, x), where(is_upright, copysign(math.pi / 2, y), angle)


def cos(x: Lanes, y: Lanes) -> Parts:
    return cosh(-y, x)


def _turned_back(z: Parts) -> Parts:
    """Return -iz. A circular function of z is -i times the hyperbolic one of iz."""
    return z[1], -z[0]


def sin(x: Lanes, y: Lanes) -> Parts:
    return _turned_back(sinh(-y, x))


def tan(x: Lanes, y: Lanes) -> Parts:
    return _turned_back(tanh(-y, x))


def asin(x: Lanes, y: Lanes) -> Parts:
    return _turned_back(asinh(-y, x))


def atan(x: Lanes, y: Lanes) -> Parts:
    return _turned_back(atanh(-y, x))


def _with_whole_powers(x: Lanes, y: Lanes, c: Lanes, power: Parts) -> Parts:
    """Replace a power where its exponent is 0 or 2, which Numba too computes with no logarithm."""
    real, imaginary = power
    for exponent, exact in ((0, (1, 0)), (2, product(x, y, x, y))):
        real = where(c.equals(exponent), exact[0], real)
        imaginary = where(c.equals(exponent), exact[1], imaginary)
    return real, imaginary


def real_power(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    real, imaginary = rect(call("pow", hypot(x, y), c), atan2(y, x) * c)
    return _with_whole_powers(x, y, c, (real, imaginary))


def power(x: Lanes, y: Lanes, c: Lanes, d: Lanes) -> Parts:
    size, angle = log(x, y)
    real, imaginary = exp(fma(c, size, -(d * angle)), fma(c, angle, d * size))
    is_zero = x.equals(0) & y.equals(0) & (c > 0)
    result = where(is_zero, 0, real), where(is_zero, 0, imaginary)
    return _with_whole_powers(x, y, where(d.equals(0), c, math.nan), result)
