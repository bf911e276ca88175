"""Device functions on a block of 32 elements, held by one thread or by several of a warp."""

import functools

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core import hints
from typing_ext.core.errors import refuse
from typing_ext.core.formats import FLOAT32, FLOAT64, UINT8
from typing_ext.core.signatures import called_as
from typing_ext.core.types import (
    Vector,
    constant,
    describe,
    named_format,
    option,
    require_power_of_two,
)
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.rearrange import bitcast

from .. import signatures
from ..random import uniform
from ..runtime.operations.tiling import WARP
from .elements import decoder, encoder, fp4_of_halves, stochastic_rounder
from .formats import BLOCK, ELEMENTS, ROUNDINGS, Element
from .overflow import HALVES, finite_product
from .scales import NAN_BYTE, decode_scale, encode_scale, reciprocal_scale


def require_floats(name: str, v: types.Type) -> None:
    if not (isinstance(v, Vector) and v.format.is_float):
        raise refuse(f"{name}() takes a vector of floats, not {describe(v)}")


def require_whole_bytes(element: Element, lanes: int) -> None:
    require_power_of_two("an MX block", lanes)
    if lanes < 2 * element.packing:
        raise refuse(f"{element.name} needs at least {2 * element.packing} lanes, not {lanes}")


@functools.cache
def amax_finder(threads: int, distance: int) -> CUDADispatcher:
    """Make the function that gives the amax of so many threads' lanes, `distance` apart."""
    if distance not in (1, 2, 4, 8, 16, 32) or distance * threads > WARP:
        raise refuse(f"spacing must be a power of two up to {WARP // threads}, not {distance}")
    steps = threads.bit_length() - 1

    @inlined
    def amax(v: hints.Vector) -> np.float32:
        # Magnitudes order as their bits do, with NaN on top.
        bits = bitcast(np.float32(abs(v).max()), np.int32)
        for step in range(steps):
            bits = max(bits, shuffle_xor(bits, distance << step))
        return bitcast(bits, np.float32)

    return amax


@called_as(signatures.block_amax)
@specialised
def block_amax(v: types.Type, spacing: types.Type = 1) -> DeviceFunction:
    """Return the largest magnitude, as float32, in the block that `v` is part of. NaN wins.

    With fewer than 32 lanes, 32 / len(v) threads of a warp hold the block, and every thread of the
    warp that has not returned must make the call.

    Args:
        v: A vector of floats.
        spacing: How far apart the threads of one block lie in their warp: a constant power of two.

    Raises:
        KernelTypeError: `v` is no vector of floats, or the block would not fit in a warp.

    Example:
        byte = dk.mx.encode_scale(dk.mx.block_amax(v))
    """
    require_floats("block_amax", v)
    require_power_of_two("an MX block", v.count)
    return amax_finder(BLOCK // v.count, constant("spacing", spacing)).py_func


@called_as(signatures.quantize_block)
@specialised
def quantize_block(
    v: types.Type,
    format: types.Type = "e4m3",
    rounding: types.Type = "rceil",
    spacing: types.Type = 1,
    seed: types.Type = None,
    index: types.Type = None,
) -> DeviceFunction:
    """Quantise the lanes of one block, which threads share as in `block_amax`.

    Args:
        v: A vector of floats.
        format: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1".
        rounding: "rceil", "floor" or "stochastic".
        spacing: How far apart the threads of one block lie in their warp.
        seed: With `index`, stochastic rounding draws `random.uniform(seed, index, len(v))`.
        index: The place of the first lane.

    Returns:
        The elements, as FP8 lanes or as uint8 codes, and the block's scale byte.

    Raises:
        KernelTypeError: An option is unknown or not constant, or a needed seed or index is missing.

    Example:
        elements, byte = dk.mx.quantize_block(v, "e4m3")
    """
    require_floats("quantize_block", v)
    name, rule = option("format", format, ELEMENTS), option("rounding", rounding, ROUNDINGS)
    element, lanes, distance = ELEMENTS[name], v.count, constant("spacing", spacing)
    require_whole_bytes(element, lanes)
    is_stochastic, has_no_nan = rule == "stochastic", element.is_coded
    if is_stochastic and types.none in (seed, index):
        raise refuse('quantize_block() needs a seed and an index when rounding is "stochastic"')
    stays_packed = element.packing == 2 and v.format in HALVES and not is_stochastic
    encode = fp4_of_halves(v.format, lanes) if stays_packed else encoder(element)
    round_by_chance = stochastic_rounder(element)

    def quantize(v: hints.Vector, seed: int, index: hints.Index) -> tuple[hints.Vector, np.uint8]:
        byte = encode_scale(block_amax(v, distance), name, rule)
        if stays_packed:
            elements = encode(v, reciprocal_scale(byte))
        else:
            scaled = v.astype(np.float32) * reciprocal_scale(byte)
            if is_stochastic:
                scaled = round_by_chance(scaled, uniform(seed, index, lanes))
            elements = encode(scaled)
        if has_no_nan:  # noqa: SIM102  (Numba prunes only a plain test)
            if byte == NAN_BYTE:
                elements = elements.dtype(0)
        return elements, byte

    return quantize


@called_as(signatures.dequantize_block)
@specialised
def dequantize_block(
    elements: types.Type, byte: types.Type, format: types.Type = None, dtype: types.Type = None
) -> DeviceFunction:
    """Return elements times the scale that a byte means.

    Args:
        elements: FP8 lanes, or uint8 codes.
        byte: The block's scale byte.
        format: The format of uint8 codes.
        dtype: float32, the default, or float64, float16 or bfloat16. The last two give their
            largest finite value for the first power of two that they lack.

    Raises:
        KernelTypeError: Codes come without their format, or `dtype` is another type.

    Example:
        v = dk.mx.dequantize_block(codes, byte, "e2m1")
    """
    result = FLOAT32 if dtype == types.none else named_format(dtype)
    if result not in (*HALVES, FLOAT32, FLOAT64):
        raise refuse(f"dequantize_block() gives floats of 16 bits or more, not {result}")
    wanted = result.dtype
    if not (isinstance(elements, Vector) and elements.format is UINT8):
        require_floats("dequantize_block", elements)
        decode = inlined(lambda elements: elements)
    elif format == types.none:
        raise refuse("dequantize_block() needs the format of uint8 codes")
    else:
        element = ELEMENTS[option("format", format, ELEMENTS)]
        of_stored, stored = decoder(element), element.stored.dtype
        decode = inlined(lambda elements: of_stored(elements.view(stored)))
    if result not in HALVES:
        return lambda elements, byte: decode(elements).astype(wanted) * decode_scale(byte)
    multiply = finite_product(result)

    def into_halves(elements: hints.Vector, byte: np.uint8) -> hints.Vector:
        return multiply(decode(elements).astype(np.float32), decode_scale(byte)).astype(wanted)

    return into_halves
