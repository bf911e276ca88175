"""The arithmetic of devkit's own stages, which is at least as wide as what they write to.

Such a stage finds the least format that it must compute in as the `floor` of its position's type.
With no floor, these functions are the plain operators.
"""

import numpy as np

from ..codegen.define import DeviceFunction, specialised
from ..compat import types
from ..core import hints
from ..core.formats import FLOAT64, INT64, Format
from ..core.promotion import promote
from ..core.types import Vector, meet
from ..memory.position import Position
from ..vectors.arithmetic import fma

_LOW_HALF = 0xFFFFFFFF


def _raised(format: Format, floor: Format | None) -> Format:
    """Return the format in which an operation runs that would have run in `format`."""
    wide = promote(format, floor) if floor else format
    if floor and floor.is_integer and format.is_integer and not wide.is_integer:
        return format if format.bits == 64 else INT64  # No integer holds both uint64 and a sign.
    return wide


def _left_format(a: Vector, natural: Format, wide: Format) -> Format:
    """Return the format to give a left operand, so that the operation runs in `wide`."""
    if wide is natural:
        return a.format
    return wide if a.format.part else wide.real


@specialised
def plus(a: Vector, b: Vector, at: Position) -> DeviceFunction:
    """Return a + b, computed in the position's floor or wider."""
    natural = meet("+", a, b)[0]
    wide = _raised(natural, at.floor)
    whole, left = natural.dtype, _left_format(a, natural, wide).dtype

    def by_halves(a: hints.Vector, b: hints.Vector) -> hints.Vector:
        # Converting first would round away a small difference, and adding first could wrap.
        x, y = a.astype(whole), b.astype(whole)
        high, low = (x >> 32) + (y >> 32), (x & _LOW_HALF) + (y & _LOW_HALF)
        return fma(high.astype(np.float64), 2.0**32, low.astype(np.float64))

    if natural.is_integer and natural.bits == 64 and wide.is_float:
        return by_halves
    return lambda a, b: a.astype(left) + b


@specialised
def times(a: Vector, b: types.Type, at: Position) -> DeviceFunction:
    """Return a * b for a vector or a scalar `b`, computed in the position's floor or wider."""
    natural = meet("*", a, b)[0]
    left = _left_format(a, natural, _raised(natural, at.floor)).dtype
    return lambda a, b: a.astype(left) * b


@specialised
def precise(x: Vector, at: Position) -> DeviceFunction:
    """Return the argument of a mathematical function, as float64 if the floor calls for that."""
    wide = (promote(x.format, FLOAT64) if at.floor is FLOAT64 else x.format).dtype
    return lambda x: x.astype(wide)
