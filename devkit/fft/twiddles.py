"""Roots of unity, computed where they are needed: a table would compete for shared memory's port.

A *phase* is an angle in units of 2 ** -32 of a turn, so it wraps exactly. Its root is
exp(-2 pi i phase / 2 ** 32).
"""

import math

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.core import hints
from typing_ext.core.formats import FLOAT32
from typing_ext.core.types import Complex, Vector
from typing_ext.language.unroll import unroll
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat, map_lanes

TURN = 1 << 32
_HALF_PI_REST = 6.123233995736766e-17  # what math.pi / 2 lacks of the true value


@specialised
def root(like: Complex, phase: int) -> DeviceFunction:
    """Return the root of a phase in the type of `like`, to about a unit in the last place."""
    real, terms = like.format.real.dtype.type, 5 if like.format.real is FLOAT32 else 9
    # These are the Taylor series of cos(x pi / 2) and sin(x pi / 2), for |x| <= 1/2. The sine's
    # first coefficient is split in two, as its rounding would bias every angle alike.
    series = [
        (-1) ** (n // 2) * (math.pi / 2) ** n / math.factorial(n) for n in range(2 * terms + 1)
    ]
    slope, unit, zero = real(series[1]), real(2.0**-32), real(-0.0)
    series[1] = series[1] - float(slope) + _HALF_PI_REST
    cosines, sines = (tuple(map(real, series[first::2][::-1])) for first in (0, 1))

    def evaluate(like: hints.Vector, phase: int) -> hints.Vector:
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
def _times_roots(
    z: complex, lane: int, roots: tuple[hints.Vector, hints.Vector], starts_at_zero: bool
) -> complex:
    fine, coarse = roots
    if lane & 3:
        z *= fine[lane & 3]
    return z if starts_at_zero and lane < 4 else z * coarse[lane >> 2]


@specialised
def twiddled(v: Vector, first: int, step: int, starts_at_zero: bool) -> DeviceFunction:
    """Multiply lane k by the root of `first + k * step`. The flag promises that `first` is 0.

    Every fourth root is computed afresh, since the error of a power grows with its exponent.
    """
    lanes = vector(np.int32, v.count)(*range(v.count))
    fourths = vector(np.int64, max(v.count // 4, 2))(*range(0, max(v.count, 8), 4))

    def multiply(v: hints.Vector, first: int, step: int, starts_at_zero: bool) -> hints.Vector:
        once = root(v[0], step)
        twice = once * once
        fine = concat(once.dtype(1), once, twice, twice * once)
        coarse = map_lanes(root, once, fourths * step + first)
        return map_lanes(_times_roots, v, lanes, (fine, coarse), starts_at_zero)

    return multiply
