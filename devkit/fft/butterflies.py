"""Transforms of the lanes of one thread.

Every product is an explicit `fma` or one of devkit's complex products, which fastmath leaves alone.
"""

import cmath
import math

from typing_ext.codegen.define import DeviceFunction, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.types import Vector
from typing_ext.language.unroll import unroll
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.rearrange import concat


@specialised
def dft(v: Vector) -> DeviceFunction:
    """Return the forward transform of a vector's lanes, in natural order."""
    if v.count == 2:
        return lambda v: concat(v[0] + v[1], v[0] - v[1])
    real, half = v.format.real.dtype.type, v.count // 2
    # With the root written as cos * (1 - i tan), a butterfly takes six fused operations.
    angles = [math.pi * k / half for k in range(half)]
    cosines = tuple(real(1 if 2 * k == half else math.cos(a)) for k, a in enumerate(angles))
    tangents = tuple(real(math.tan(angle)) for angle in angles)

    def from_halves(v: hints.Vector) -> hints.Vector:
        evens, odds = dft(v[::2]), dft(v[1::2])
        for k in unroll(half):
            a, b, cos, tan = evens[k], odds[k], cosines[k], tangents[k]
            x, y = b.real, b.imag
            if 2 * k == half:
                x, y = y, -x
            elif k > 0:
                x, y = fma(tan, y, x), fma(-tan, x, y)
            v = v.replace(k, a.dtype(fma(cos, x, a.real), fma(cos, y, a.imag)))
            v = v.replace(k + half, a.dtype(fma(-cos, x, a.real), fma(-cos, y, a.imag)))
        return v

    return from_halves


@specialised
def half_of_dft(low: Vector, high: Vector, is_odd: types.Type) -> DeviceFunction:
    """Return the even or the odd frequencies of the transform of `low` followed by `high`."""
    real, count = low.format.real.dtype.type, low.count
    roots = [cmath.exp(-1j * math.pi * k / count) for k in range(count)]
    parts = tuple((real(z.real), real(z.imag)) for z in roots)

    def half(low: hints.Vector, high: hints.Vector, is_odd: int) -> hints.Vector:
        sign = real(-1) if is_odd else real(1)
        v = low.dtype(fma(sign, high.real, low.real), fma(sign, high.imag, low.imag))
        if is_odd:
            for k in unroll(1, count):
                z, (x, y) = v[k], parts[k]
                v = v.replace(k, z.dtype(z.imag, -z.real) if 2 * k == count else z * z.dtype(x, y))
        return dft(v)

    return half
