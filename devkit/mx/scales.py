"""Device functions for scale bytes. Byte b means 2^(b - 127), and 255 means NaN."""

from typing import Any

import numpy as np

from typing_ext.codegen.define import inlined, specialised
from typing_ext.core.types import option
from typing_ext.threads.combining import cast_like
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import bitcast

from .formats import ELEMENTS, ROUNDINGS

NAN_BYTE = 255
_MANTISSA_BITS = 23
_INFINITY, _NAN = 0x7F800000, 0x7FFFFFFF
_SMALLEST_SCALE = 0x00400000  # 2^-127, a subnormal float32


@specialised
def encode_scale(amax: Any, format: Any = "e4m3", rounding: Any = "rceil") -> Any:
    """The scale byte, a uint8, of a block whose largest magnitude is `amax`."""
    element = ELEMENTS[option("format", format, ELEMENTS)]
    top_exponent, inverse = element.largest_exponent, np.float32(1 / float(element.limits.max))

    def floor(amax: Any) -> Any:
        bits = bitcast(np.float32(amax), np.uint32) & _NAN
        byte = max((bits >> _MANTISSA_BITS) - top_exponent, 0)
        return np.uint8(NAN_BYTE if bits >= _INFINITY else byte)

    def rceil(amax: Any) -> Any:
        # fma, as a plain product would flush a subnormal quotient in a fastmath kernel.
        bits = bitcast(fma(np.float32(amax), inverse, np.float32(0)), np.uint32) & _NAN
        byte = (
            min(np.int32(bits), np.int32(_INFINITY)) + (1 << _MANTISSA_BITS) - 1
        ) >> _MANTISSA_BITS
        return np.uint8(0 if bits <= _SMALLEST_SCALE else byte)

    return floor if option("rounding", rounding, ROUNDINGS) == "floor" else rceil


@inlined
def decode_scale(byte: Any) -> Any:
    """The float32 that a scale byte means."""
    bits: Any = max(np.int64(byte) << _MANTISSA_BITS, _SMALLEST_SCALE)
    return bitcast(np.uint32(_NAN if byte == NAN_BYTE else bits), np.float32)


@inlined
def invert_scale(byte: Any) -> Any:
    """The byte, or the uint8 lanes, for 1 / scale. NaN stays NaN."""
    return where(byte == NAN_BYTE, byte, cast_like(254 - byte, byte))


@inlined
def reciprocal_scale(byte: Any) -> Any:
    """1 / scale. Not for byte 254, which `encode_scale` never gives."""
    return bitcast(
        np.uint32(_NAN if byte == NAN_BYTE else 254 - byte << _MANTISSA_BITS), np.float32
    )
