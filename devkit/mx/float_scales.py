"""The arithmetic of NVFP4 and block FP8, whose scales are not powers of two.

It is all on vectors, even of one lane, since those keep their rounding in a `fastmath` kernel.
"""

import functools

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import E4M3
from typing_ext.core.hints import Vector
from typing_ext.language.unroll import unroll
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS

from .elements import encoder
from .formats import Element

clamp, isfinite = FUNCTIONS["clamp"], FUNCTIONS["isfinite"]
_E4M3, _FLOAT, _BYTE = E4M3.dtype, vector(np.float32, 1), vector(np.uint8, 1)
_ONE, _NAN = np.float32(1), np.float32("nan")
_TAME = np.float32(2**60)  # Within this, no step of a division overflows or loses a bit.
_LARGEST_FP4, _SMALLEST_SCALE, _LARGEST_SCALE = map(np.float32, (6, 2**-6, 448))
_SMALLEST_TENSOR_SCALE = np.float32(2**-120)  # Below it, a block's factor would overflow.


@inlined
def _over(x: np.float32, divisor: np.float32) -> np.float32:
    return (_FLOAT(x) / divisor)[0]


@inlined
def divided(x: Vector, divisor: np.float32, amax: np.float32) -> Vector:
    """Return x / divisor in float32, or for a tiny quotient something that FP8 rounds alike.

    A division would find the reciprocal anew for each lane. From the correctly rounded reciprocal,
    one step brings the quotient within a unit in the last place, and the next rounds it correctly.
    """
    if not (1 / _TAME < divisor < _TAME and amax < _TAME):
        return x / divisor  # type: ignore[operator]
    reciprocal = _over(_ONE, divisor)
    quotient = x * reciprocal
    for _ in unroll(2):
        quotient = fma(fma(quotient, divisor, -x), -reciprocal, quotient)
    return quotient


@functools.cache
def fp8_steps(element: Element) -> tuple[DeviceFunction, DeviceFunction]:
    """Return block FP8's `scale_for(amax)`, and its `encode(v, scale, amax)`."""
    largest, dtype = np.float32(element.limits.max), element.dtype

    @inlined
    def scale_for(amax: np.float32) -> np.float32:
        return _over(amax, largest) if isfinite(amax) else _NAN

    @inlined
    def encode(v: Vector, scale: np.float32, amax: np.float32) -> Vector:
        return divided(v.astype(np.float32), scale if scale else _ONE, amax).astype(dtype)

    return scale_for, encode


@inlined
def tensor_scale_for(amax: np.float32) -> np.float32:
    """Return NVFP4's scale for a whole tensor. One of zeros gets 1."""
    if not isfinite(amax):
        return _NAN
    return max(_over(amax, _LARGEST_FP4 * _LARGEST_SCALE), _SMALLEST_TENSOR_SCALE) if amax else _ONE


@inlined
def decode_e4m3(byte: np.uint8) -> np.float32:
    return _BYTE(byte).view(_E4M3).astype(np.float32)[0]


@functools.cache
def nvfp4_quantizer(element: Element) -> DeviceFunction:
    """Make `quantize(v, amax, tensor_scale)`, which returns a block's codes and its scale byte."""
    encode = encoder(element)

    @inlined
    def quantize(v: Vector, amax: np.float32, outer: np.float32) -> tuple[Vector, np.uint8]:
        exact = _FLOAT(amax if isfinite(amax) else _NAN) / _LARGEST_FP4 / outer
        scale = clamp(exact, _SMALLEST_SCALE, _LARGEST_SCALE).astype(_E4M3)
        factor = _over(_over(_ONE, outer), scale.astype(np.float32)[0])
        return encode(v.astype(np.float32) * factor), scale.view(np.uint8)[0]

    return quantize
