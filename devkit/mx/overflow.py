"""Keeping finite what was finite before it was quantised.

Rounding can carry the largest float16 or bfloat16 values up to the first power of two that their
type lacks: -64000 becomes -65536. Dequantising into such a type gives its largest finite value for
that power of two, and infinity for anything larger.
"""

import functools

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import BFLOAT16, FLOAT16, Format
from typing_ext.core.hints import Vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.masks import where

from .formats import Element

HALVES = FLOAT16, BFLOAT16
clamp = FUNCTIONS["clamp"]
_ONE_HALF: float = np.float32(0.5)  # type: ignore[assignment]  # A Python float would be float64.


def first_risky_byte(element: Element, half: Format) -> int:
    """Return the least scale byte with which an element can exceed the largest value of `half`."""
    return 127 + int(half.limits.maxexp) - element.largest_exponent


@functools.cache
def finite_product(half: Format) -> DeviceFunction:
    """Make the function that scales float32 lanes for a result of format `half`, into float32."""
    largest, last_power = float(half.limits.max), 2.0 ** (int(half.limits.maxexp) - 1)

    @inlined
    def multiply(elements: Vector, scale: float) -> Vector:
        # For bfloat16 the power of two overflows float32 too, so half of each product is compared.
        is_near = abs(elements * (scale * _ONE_HALF)) <= last_power
        v = elements * scale
        return where(is_near, clamp(v, -largest, largest), v)

    return multiply
