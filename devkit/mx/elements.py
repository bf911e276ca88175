"""Device code between float32 lanes and the elements of each format."""

import functools

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import FLOAT16, Format
from typing_ext.core.hints import Vector
from typing_ext.vectors.arithmetic import fma, maximum, minimum
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS

from .formats import Element

_MANTISSA_BITS, _BIAS, _EXPONENT = 23, 127, 0x7F800000
_ROUNDER = 2.0**_MANTISSA_BITS
_ROUNDED_SEVEN = np.float32(_ROUNDER + 7).view(np.int32)
copysign, floor = FUNCTIONS["copysign"], FUNCTIONS["floor"]


def _binade(element: Element) -> DeviceFunction:
    """Make the function that gives a saturated magnitude, and the bits of its power of two."""
    largest = float(element.limits.max)
    smallest_normal = (_BIAS + int(element.limits.minexp)) << _MANTISSA_BITS

    @inlined
    def binade(v: Vector) -> tuple[Vector, Vector]:
        magnitude = minimum(abs(v), largest)
        return magnitude, maximum(magnitude.view(np.uint32) & _EXPONENT, smallest_normal)

    return binade


@inlined
def _fp4_of_floats(v: Vector) -> Vector:
    """A code is the least of 2m, m + 2, m / 2 + 4 and 7, rounded, for the magnitude m.

    Adding a number whose last place is 1 does that rounding, and leaves the code in the low bits.
    """
    m = abs(v)
    steep, even = fma(m, 2.0, _ROUNDER).view(np.int32), (m + (_ROUNDER + 2)).view(np.int32)
    codes = minimum(steep, even, fma(m, 0.5, _ROUNDER + 4).view(np.int32), _ROUNDED_SEVEN).view(
        np.uint32
    )
    codes += (v.view(np.uint32) >> 31) * 8
    return (codes[::2] + codes[1::2] * 16).astype(np.uint8)


@functools.cache
def encoder(element: Element) -> DeviceFunction:
    """Make the function that rounds float32 lanes to elements, to nearest even, saturating."""
    dtype, limits, binade = element.stored.dtype, element.limits, _binade(element)
    if not element.is_coded:
        return inlined(lambda v: v.astype(dtype))
    dropped, sign_shift = _MANTISSA_BITS - int(limits.nmant), 32 - int(limits.bits)
    offset = (dropped << _MANTISSA_BITS) - ((_BIAS + int(limits.minexp)) << int(limits.nmant))
    sign = 1 << int(limits.bits) - 1

    @inlined
    def encode(v: Vector) -> Vector:
        # Adding a number whose last place is the element's rounds, and leaves a count of steps
        # in the low bits. Those start out as the code that the count is short of.
        magnitude, power = binade(v)
        total = magnitude + (power + (power >> dropped) + offset).view(np.float32)
        codes = total.view(np.uint32) | (v.view(np.uint32) >> sign_shift) & sign
        return codes.astype(np.uint8)

    return _fp4_of_floats if element.packing == 2 else encode


@functools.cache
def fp4_of_halves(format: Format, count: int) -> DeviceFunction:
    """Make `encode(v, factor)`, which gives FP4 for 16-bit lanes times a power of two, packed.

    It is `_fp4_of_floats`, on two lanes at once.
    """
    rounder, is_short_range = 2.0 ** int(format.limits.nmant), format is FLOAT16
    halves, step, one = vector(format.dtype, count), np.float32(2**14), np.float32(1)
    two, half, plus_0, plus_2, plus_4, plus_7 = map(
        halves, (2, 0.5, *rounder + np.array([0, 2, 4, 7]))
    )
    surplus = np.uint32(int(format.dtype.type(rounder).view(np.uint16)) * 0x10001 * 257 % 2**32)

    @inlined
    def encode(v: Vector, factor: np.float32) -> Vector:
        m, signs = abs(v), v.view(np.uint32)
        if is_short_range:  # No float16 holds the largest factors, so they come in two steps.
            m, factor = m * halves(min(factor, step)), min(max(factor / step, one), step)
        m *= halves(factor)
        low = minimum(fma(m, two, plus_0), m + plus_2)
        codes = minimum(minimum(low, fma(m, half, plus_4)), plus_7).view(np.uint32)
        # The bytes of each word get the lanes 0, 2, 1 and 3 of four.
        fours = codes[1::2] * 256 + codes[::2] - surplus
        fours = fours | signs[::2] >> 12 & 0x00080008 | signs[1::2] >> 4 & 0x08000800
        return (fours + (fours >> 12)).astype(np.uint16).view(np.uint8)

    return encode


@functools.cache
def stochastic_rounder(element: Element) -> DeviceFunction:
    """Make the function that picks one of the two nearest elements, by a `chance` in [0, 1)."""
    binade, finer = _binade(element), int(element.limits.nmant) << _MANTISSA_BITS

    @inlined
    def round_by_chance(v: Vector, chance: Vector) -> Vector:
        magnitude, power = binade(v)
        step = power - finer
        steps = magnitude * ((2 * _BIAS << _MANTISSA_BITS) - step).view(np.float32)
        below = floor(steps)
        return copysign((below + (chance < steps - below)) * step.view(np.float32), v)

    return round_by_chance


@functools.cache
def decoder(element: Element) -> DeviceFunction:
    """Make the function that turns stored elements into float32 lanes."""
    if not element.is_coded:
        return inlined(lambda elements: elements.astype(np.float32))
    limits, is_packed = element.limits, element.packing == 2
    sign, shift = 1 << int(limits.bits) - 1, _MANTISSA_BITS - int(limits.nmant)
    sign_shift, rebias = 32 - int(limits.bits), 2.0 ** (_BIAS - 1 + int(limits.minexp))

    @inlined
    def decode(elements: Vector) -> Vector:
        if is_packed:
            pairs = elements.astype(np.uint16)
            codes = (pairs | pairs << 4).view(np.uint8).astype(np.uint32)
        else:
            codes = elements.astype(np.uint32)
        # At the bottom of float32's range, its subnormals are the element's.
        return ((codes & sign - 1) << shift | (codes & sign) << sign_shift).view(
            np.float32
        ) * rebias

    return decode
