"""Device functions on a block of 32 elements, held by one thread or by neighbours in a warp."""

from typing import Any

import numpy as np

from typing_ext.define import specialised
from typing_ext.errors import refuse
from typing_ext.rearrange import bitcast
from typing_ext.shuffles import shuffle_xor
from typing_ext.types import Vector, describe, option

from .formats import BLOCK, ELEMENTS, ROUNDINGS
from .scales import encode_scale, reciprocal_scale


def _require_floats(name: str, v: Any) -> None:
    if not (isinstance(v, Vector) and v.format.is_float):
        raise refuse(f"{name}() takes a vector of floats, not {describe(v)}")


@specialised
def block_amax(v: Any) -> Any:
    """The largest magnitude, as float32, in the block that `v` is part of. NaN wins.

    With fewer than 32 lanes, 32 / len(v) neighbouring threads hold the block, and every thread
    of the warp that has not returned must make the call.
    """
    _require_floats("block_amax", v)
    steps = (BLOCK // v.count).bit_length() - 1

    def amax(v: Any) -> Any:
        # Magnitudes order as their bits do, with NaN on top.
        bits = bitcast(np.float32(abs(v).max()), np.int32)
        for step in range(steps):
            bits = max(bits, shuffle_xor(bits, 1 << step))
        return bitcast(bits, np.float32)

    return amax


@specialised
def quantize_block(v: Any, format: Any = "e4m3", rounding: Any = "rceil") -> Any:
    """The FP8 lanes for `v`, and the scale byte of its block. Threads share as in `block_amax`."""
    _require_floats("quantize_block", v)
    name, rule = option("format", format, ELEMENTS), option("rounding", rounding, ROUNDINGS)
    element = ELEMENTS[name].dtype

    def quantize(v: Any) -> Any:
        byte = encode_scale(block_amax(v), name, rule)
        return (v.astype(np.float32) * reciprocal_scale(byte)).astype(element), byte

    return quantize
