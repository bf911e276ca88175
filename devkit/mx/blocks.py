"""Device functions on a block of 32 elements, held by one thread or by several of a warp."""

from typing import Any

import numpy as np

from typing_ext.codegen.define import specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import FLOAT32, FLOAT64, UINT8
from typing_ext.core.types import Vector, constant, describe, named_format, option
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.rearrange import bitcast

from ..random import uniform
from .elements import decoder, encoder, stochastic_rounder
from .formats import BLOCK, ELEMENTS, ROUNDINGS, Element
from .scales import NAN_BYTE, decode_scale, encode_scale, reciprocal_scale

_WARP = 32


def _require_floats(name: str, v: Any) -> None:
    if not (isinstance(v, Vector) and v.format.is_float):
        raise refuse(f"{name}() takes a vector of floats, not {describe(v)}")


def require_whole_bytes(element: Element, lanes: int) -> None:
    if lanes < 2 * element.packing:
        raise refuse(f"{element.name} needs at least {2 * element.packing} lanes, not {lanes}")


@specialised
def block_amax(v: Any, spacing: Any = 1) -> Any:
    """The largest magnitude, as float32, in the block that `v` is part of. NaN wins.

    With fewer than 32 lanes, 32 / len(v) threads, `spacing` apart in their warp, hold the block,
    and every thread of the warp that has not returned must make the call.
    """
    _require_floats("block_amax", v)
    threads, distance = BLOCK // v.count, constant("spacing", spacing)
    if distance not in (1, 2, 4, 8, 16, 32) or distance * threads > _WARP:
        raise refuse(f"spacing must be a power of two up to {_WARP // threads}, not {distance}")
    steps = threads.bit_length() - 1

    def amax(v: Any) -> Any:
        # Magnitudes order as their bits do, with NaN on top.
        bits = bitcast(np.float32(abs(v).max()), np.int32)
        for step in range(steps):
            bits = max(bits, shuffle_xor(bits, distance << step))
        return bitcast(bits, np.float32)

    return amax


@specialised
def quantize_block(
    v: Any,
    format: Any = "e4m3",
    rounding: Any = "rceil",
    spacing: Any = 1,
    seed: Any = None,
    index: Any = None,
) -> Any:
    """The elements for `v`, and the scale byte of its block. Threads share as in `block_amax`.

    Stochastic rounding draws `random.uniform(seed, index, len(v))`.
    """
    _require_floats("quantize_block", v)
    name, rule = option("format", format, ELEMENTS), option("rounding", rounding, ROUNDINGS)
    element, lanes, distance = ELEMENTS[name], v.count, constant("spacing", spacing)
    require_whole_bytes(element, lanes)
    is_stochastic, has_no_nan = rule == "stochastic", element.is_coded
    if is_stochastic and types.none in (seed, index):
        raise refuse('quantize_block() needs a seed and an index when rounding is "stochastic"')
    encode, round_by_chance = encoder(element), stochastic_rounder(element)

    def quantize(v: Any, seed: Any, index: Any) -> Any:
        byte = encode_scale(block_amax(v, distance), name, rule)
        scaled = v.astype(np.float32) * reciprocal_scale(byte)
        if is_stochastic:
            scaled = round_by_chance(scaled, uniform(seed, index, lanes))
        elements = encode(scaled)
        if has_no_nan:  # noqa: SIM102  (Numba prunes only a plain test)
            if byte == NAN_BYTE:
                elements = elements.dtype(0)
        return elements, byte

    return quantize


@specialised
def dequantize_block(elements: Any, byte: Any, format: Any = None, dtype: Any = None) -> Any:
    """Elements times the scale that `byte` means, as float32, or as float64 if `dtype` is that.

    Lanes of uint8 are codes, and need their `format`.
    """
    result = FLOAT32 if dtype == types.none else named_format(dtype)
    if result not in (FLOAT32, FLOAT64):
        raise refuse(f"dequantize_block() gives float32 or float64, not {result}")
    wide = result.dtype
    if not (isinstance(elements, Vector) and elements.format is UINT8):
        _require_floats("dequantize_block", elements)
        return lambda elements, byte: elements.astype(wide) * decode_scale(byte)
    if format == types.none:
        raise refuse("dequantize_block() needs the format of uint8 codes")
    element = ELEMENTS[option("format", format, ELEMENTS)]
    decode, stored = decoder(element), element.stored.dtype
    return lambda elements, byte: decode(elements.view(stored)).astype(wide) * decode_scale(byte)
