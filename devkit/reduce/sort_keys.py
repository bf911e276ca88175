"""Keys of every real format as unsigned *codes*, whose order is the order of the sort."""

import functools
from typing import NamedTuple

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import INTEGERS, Format
from typing_ext.core.hints import Vector
from typing_ext.vectors.masks import where


class Coding(NamedTuple):
    """Device functions on a vector of keys' bits, in the lanes of `word_format`.

    `encode(bits, descending)` gives equal keys equal codes, and NaN the last. `decode(codes,
    descending)` undoes that, unless `loses_bits(bits)`, as it does for -0.0 and NaN.
    """

    encode: DeviceFunction
    decode: DeviceFunction
    loses_bits: DeviceFunction


def bits_format(format: Format) -> Format:
    """Return the unsigned format of the same size."""
    return INTEGERS["uint", 8 * format.dtype.itemsize]


def word_format(format: Format) -> Format:
    """Return the unsigned format in which the sort holds a key's bits."""
    return INTEGERS["uint", max(32, format.bits)]


def _integer_coding(format: Format) -> Coding:
    word, ones = word_format(format).dtype.type, 2**format.bits - 1
    sign = 2 ** (format.bits - 1) if format.kind == "int" else 0
    upward, downward = word(sign), word(sign ^ ones)

    @inlined
    def flip(bits: Vector, descending: bool) -> Vector:
        return bits ^ (downward if descending else upward)

    return Coding(flip, flip, inlined(lambda bits: False))


def _float_coding(format: Format) -> Coding:
    word, top = word_format(format).dtype.type, np.inf if format.has_infinity else format.limits.max
    sign, magnitudes = word(2 ** (format.bits - 1)), word(2 ** (format.bits - 1) - 1)
    largest = word(np.array(top, format.dtype).view(bits_format(format).dtype))
    last = sign | magnitudes

    @inlined
    def encode(bits: Vector, descending: bool) -> Vector:
        magnitude, is_low = bits & magnitudes, (bits ^ sign if descending else bits) >= sign
        return where(magnitude > largest, last, where(is_low, -magnitude, magnitude) + sign)

    @inlined
    def decode(codes: Vector, descending: bool) -> Vector:
        signed = codes - sign if not descending else sign - codes
        return where(codes > sign if descending else codes < sign, -signed | sign, signed)

    @inlined
    def loses_bits(bits: Vector) -> bool:
        return (((bits & magnitudes) > largest) | (bits == sign)).any()

    return Coding(encode, decode, loses_bits)


@functools.cache
def coding_of(format: Format) -> Coding:
    return _float_coding(format) if format.is_float else _integer_coding(format)
