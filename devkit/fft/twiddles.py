"""Roots of unity, computed where they are needed: a table would compete for shared memory's port.

A *phase* is an angle in units of 2 ** -32 of a turn, so it wraps exactly. Its root is
exp(-2 pi i phase / 2 ** 32).
"""

import math

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.core import hints
from typing_ext.core.formats import FLOAT32
from typing_ext.core.types import Complex
from typing_ext.language.unroll import unroll
from typing_ext.vectors.arithmetic import fma

TURN = 1 << 32
_HALF_PI_REST = 6.123233995736766e-17  # what math.pi / 2 lacks of the true value


@specialised
def root(like: Complex, phase: int) -> DeviceFunction:
    """Return the root of a phase in the type of `like`, to about a unit in the last place."""
    real, terms = like.format.real.dtype.type, 5 if like.format.real is FLOAT32 else 9
    # These are the Taylor series of cos(x pi / 2) and sin(x pi / 2), for |x| <= 1/2. The sine's
    # first coefficient is split in two, as its rounding would bias every angle alike.
    series = [(-1) ** (n // 2) * (math.pi / 2) ** n / math.factorial(n) for n in range(2 * terms + 1)]
    slope, unit, zero = real(series[1]), real(2.0**-32), real(-0.0)
    series[1] = series[1] - float(slope) + _HALF_PI_REST
    cosines, sines = (tuple(map(real, series[first::2][::-1])) for first in (0, 1))

    def evaluate(like: complex, phase: int) -> complex:
        x = fma(real(np.int32(phase << 2)), unit, zero)  # from the nearest quarter turn
        square = fma(x, x, zero)
        cos, sin = fma(cosines[0], square, cosines[1]), sines[0]
        for n in unroll(1, terms):
            cos, sin = fma(cos, square, cosines[n + 1]), fma(sin, square, sines[n])
        sin = fma(x, slope, fma(x, sin, zero))
        quarters = np.uint32(phase + TURN // 8) >> 30
        z = like.dtype(-sin, -cos) if quarters & 1 else like.dtype(cos, -sin)
        return -z if quarters & 2 else z

    return evaluate


@inlined
def twiddled(v: hints.Vector, first: int, step: int, starts_at_zero: bool) -> hints.Vector:
    """Multiply lane k by the root of `first + k * step`. The flag promises that `first` is 0.

    Every fourth root is computed afresh, since the error of a power grows with its exponent.
    """
    once = root(v[0], step)
    twice = once * once
    powers, coarse = (once, twice, twice * once), once
    for k in unroll(len(v)):
        if k & 3 == 0:
            factor = coarse = root(once, first + k * step)
        elif starts_at_zero and k < 4:
            factor = powers[k - 1]
        else:
            factor = coarse * powers[(k & 3) - 1]
        if k > 0 or not starts_at_zero:
            v = v.replace(k, v[k] * factor)
    return v
