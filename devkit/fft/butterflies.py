"""Transforms of the lanes of one thread.

A function over lanes is given each lane's number as a constant, so its branches cost nothing.
"""

import cmath
import math

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.types import Vector
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat, map_lanes


@inlined
def _sheared(z: hints.Vector, tangent: float, lane: int, count: int) -> hints.Vector:
    """Return z * (1 - i tangent), or -iz in the middle lane, where the tangent is infinite."""
    if lane == 0:
        return z
    if 2 * lane == count:
        return z.dtype(z.imag, -z.real)
    return z.dtype(fma(tangent, z.imag, z.real), fma(-tangent, z.real, z.imag))


@specialised
def dft(v: Vector) -> DeviceFunction:
    """Return the forward transform of a vector's lanes, in natural order."""
    if v.count == 2:
        return lambda v: concat(v[0] + v[1], v[0] - v[1])
    half = v.count // 2
    reals, lanes = vector(v.format.real.dtype, half), vector(np.int32, half)(*range(half))
    # With the root written as cos * (1 - i tan), a butterfly takes six fused operations.
    angles = [math.pi * k / half for k in range(half)]
    cosines = reals(*(1 if 2 * k == half else math.cos(a) for k, a in enumerate(angles)))
    tangents = reals(*map(math.tan, angles))

    def from_halves(v: hints.Vector) -> hints.Vector:
        a, b = dft(v[::2]), map_lanes(_sheared, dft(v[1::2]), tangents, lanes, half)
        low = a.dtype(fma(cosines, b.real, a.real), fma(cosines, b.imag, a.imag))
        return concat(low, a.dtype(fma(-cosines, b.real, a.real), fma(-cosines, b.imag, a.imag)))

    return from_halves


@inlined
def _turned(z: hints.Vector, root: hints.Vector, lane: int, count: int) -> hints.Vector:
    """Return z * root, with no product in the lanes where the root is 1 or -i."""
    if lane == 0:
        return z
    return z.dtype(z.imag, -z.real) if 2 * lane == count else z * root


@specialised
def half_of_dft(low: Vector, high: Vector, is_odd: types.Type) -> DeviceFunction:
    """Return the even or the odd frequencies of the transform of `low` followed by `high`."""
    real, count = low.format.real.dtype.type, low.count
    lanes = vector(np.int32, count)(*range(count))
    roots = vector(low.format.dtype, count)(
        *(cmath.exp(-1j * math.pi * k / count) for k in range(count))
    )

    def half(low: hints.Vector, high: hints.Vector, is_odd: int) -> hints.Vector:
        sign = real(-1) if is_odd else real(1)
        v = low.dtype(fma(sign, high.real, low.real), fma(sign, high.imag, low.imag))
        return dft(map_lanes(_turned, v, roots, lanes, count) if is_odd else v)

    return half
