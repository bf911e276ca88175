"""Vectors as points and directions."""

import math

import numpy as np

from typing_ext.codegen.define import DeviceFunction, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.errors import refuse
from typing_ext.core.formats import FLOAT32
from typing_ext.core.promotion import promote
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector, describe
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS

from . import signatures

_dot = FUNCTIONS["dot"]


@called_as(signatures.cross)
@specialised
def cross(a: types.Type, b: types.Type) -> DeviceFunction:
    """Return the cross product of two vectors of three lanes, rounded as `np.cross` rounds it.

    Raises:
        KernelTypeError: An argument is not a vector of three lanes.

    Example:
        normal = dk.cross(b - a, c - a)
    """
    for v in (a, b):
        if not isinstance(v, Vector) or v.count != 3:
            raise refuse(f"cross() takes two vectors of three lanes, not {describe(v)}")
    return lambda a, b: a.yzx * b.zxy - a.zxy * b.yzx


@called_as(signatures.norm)
@specialised
def norm(v: types.Type) -> DeviceFunction:
    """Return a vector's Euclidean length, with no overflow or underflow on the way.

    The result is a float32, or a float64 for lanes that float32 cannot hold.

    Raises:
        KernelTypeError: `v` is not a vector.

    Example:
        direction = d / dk.norm(d)
    """
    if not isinstance(v, Vector):
        raise refuse(f"norm() takes a vector, not {describe(v)}")
    if v.format.part:
        return lambda v: math.hypot(norm(v.real), norm(v.imag))
    real = promote(v.format, FLOAT32).dtype
    wide, limits = vector(real, v.count), np.finfo(real)
    least, most = limits.tiny / limits.eps, limits.max
    up = real.type(2.0 ** (limits.maxexp * 3 // 4))
    down = real.type(1 / up)

    def length(v: hints.Vector) -> float:
        x = wide(v)
        square = _dot(x, x)
        if least <= square <= most:
            return math.sqrt(square)
        scale, back = (up, down) if square < least else (down, up)
        x = x * scale
        return math.sqrt(_dot(x, x)) * back

    return length
