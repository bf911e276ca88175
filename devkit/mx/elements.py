"""Device code between float32 lanes and the elements of each format."""

import functools

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.hints import Vector
from typing_ext.vectors.arithmetic import maximum, minimum
from typing_ext.vectors.functions import FUNCTIONS

from .formats import Element

_MANTISSA_BITS, _BIAS, _EXPONENT = 23, 127, 0x7F800000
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


@functools.cache
def encoder(element: Element) -> DeviceFunction:
    """Make the function that rounds float32 lanes to elements, to nearest even, saturating."""
    dtype, limits, binade = element.stored.dtype, element.limits, _binade(element)
    if not element.is_coded:
        return inlined(lambda v: v.astype(dtype))
    dropped, sign_shift = _MANTISSA_BITS - int(limits.nmant), 32 - int(limits.bits)
    offset = (dropped << _MANTISSA_BITS) - ((_BIAS + int(limits.minexp)) << int(limits.nmant))
    sign, is_packed = 1 << int(limits.bits) - 1, element.packing == 2

    @inlined
    def encode(v: Vector) -> Vector:
        # Adding a number whose last place is the element's rounds, and leaves a count of steps
        # in the low bits. Those start out as the code that the count is short of.
        magnitude, power = binade(v)
        total = magnitude + (power + (power >> dropped) + offset).view(np.float32)
        codes = total.view(np.uint32) | (v.view(np.uint32) >> sign_shift) & sign
        if is_packed:
            return ((codes[::2] & 15) + codes[1::2] * 16).astype(np.uint8)
        return codes.astype(np.uint8)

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
