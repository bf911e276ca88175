"""Device functions for scale bytes. Byte b means 2^(b - 127), and 255 means NaN."""

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.hints import Vector
from typing_ext.core.signatures import called_as
from typing_ext.core.types import option
from typing_ext.threads.combining import cast_like
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import bitcast

from .. import signatures
from .formats import ELEMENTS, ROUNDINGS

NAN_BYTE = 255
_MANTISSA_BITS = 23
_INFINITY, _NAN = 0x7F800000, 0x7FFFFFFF
_SMALLEST_SCALE = 0x00400000  # 2^-127, a subnormal float32


@called_as(signatures.encode_scale)
@specialised
def encode_scale(
    amax: types.Type, format: types.Type = "e4m3", rounding: types.Type = "rceil"
) -> DeviceFunction:
    """Return the scale byte, a uint8, of a block.

    Args:
        amax: The block's largest magnitude. NaN and infinity give 255.
        format: The format of the block's elements.
        rounding: "floor" for the standard's own rule. The others round the scale up.

    Raises:
        KernelTypeError: An option is unknown or not constant.

    Example:
        byte = dk.mx.encode_scale(dk.mx.block_amax(v), "e5m2", "floor")
    """
    element = ELEMENTS[option("format", format, ELEMENTS)]
    top_exponent, inverse = element.largest_exponent, np.float32(1 / float(element.limits.max))

    def floor(amax: float) -> np.uint8:
        bits = bitcast(np.float32(amax), np.uint32) & _NAN
        byte = max((bits >> _MANTISSA_BITS) - top_exponent, 0)
        return np.uint8(NAN_BYTE if bits >= _INFINITY else byte)

    def rceil(amax: float) -> np.uint8:
        # fma, as a plain product would flush a subnormal quotient in a fastmath kernel.
        bits = bitcast(fma(np.float32(amax), inverse, np.float32(0)), np.uint32) & _NAN
        byte = (
            min(np.int32(bits), np.int32(_INFINITY)) + (1 << _MANTISSA_BITS) - 1
        ) >> _MANTISSA_BITS
        return np.uint8(0 if bits <= _SMALLEST_SCALE else byte)

    return floor if option("rounding", rounding, ROUNDINGS) == "floor" else rceil


@inlined
def decode_scale(byte: int) -> np.float32:
    """Return the float32 that a scale byte means.

    Args:
        byte: A scale byte b, which means 2^(b - 127), or NaN if it is 255.

    Example:
        v = elements.astype(np.float32) * dk.mx.decode_scale(byte)
    """
    bits = max(np.int64(byte) << _MANTISSA_BITS, np.int64(_SMALLEST_SCALE))
    return bitcast(np.uint32(_NAN if byte == NAN_BYTE else bits), np.float32)


@inlined
def invert_scale(byte: int | Vector) -> int | Vector:
    """Return the byte of a scale's reciprocal. NaN stays NaN.

    Args:
        byte: A scale byte, or a vector of them as uint8 lanes.

    Example:
        reciprocal = dk.mx.decode_scale(dk.mx.invert_scale(byte))
    """
    return where(byte == NAN_BYTE, byte, cast_like(254 - byte, byte))


@inlined
def reciprocal_scale(byte: int) -> np.float32:
    """Return 1 / scale as float32, for any byte but 254, which `encode_scale` never gives."""
    return bitcast(
        np.uint32(_NAN if byte == NAN_BYTE else 254 - byte << _MANTISSA_BITS), np.float32
    )
