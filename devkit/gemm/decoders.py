"""Turning quantised weights in shared memory into operands of the tensor cores, in registers.

A *raw* tile has 128 bytes of codes for each of some lines of B. Beside it lie `FACTOR_BYTES` for
each line: the scales of those codes, as bfloat16. Every operand of 16-bit floats gives thread t of
four the elements 2t and 2t + 1 of each eight along K, and a decoder returns those.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import BFLOAT16, Format
from typing_ext.core.hints import DeviceMXArray, Index, Vector
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.access import load
from typing_ext.memory.position import broadcast_index, contains
from typing_ext.memory.shared_memory import load_shared, store_shared
from typing_ext.tensor_cores.tiles import PANEL_BYTES
from typing_ext.vectors.arithmetic import maximum
from typing_ext.vectors.classes import vector
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import concat, map_lanes

from ..mx.access import scale_index
from ..mx.elements import decoder
from ..mx.formats import BLOCK, Element
from ..mx.scales import NAN_BYTE
from .hints import Tile

STEP, FACTOR_BYTES = 64, 16  # A decoder gives its share of so many elements of a line at a time.
_BFLOAT16 = BFLOAT16.dtype
_SMALLEST_FACTOR, _NAN_FACTOR = 0x0040, 0x7FC0
_FOUR_BYTES, _TWO_BYTES, _ONE_WORD = vector(np.uint8, 4), vector(np.uint8, 2), vector(np.uint32, 1)
_FOUR_WORDS, _FP4_UNIT = vector(np.uint32, 4), vector(_BFLOAT16, 8)(2.0**126)


def _by_bytes(word: int, selector: int) -> int:
    result = 0
    for byte in range(4):
        result |= (np.int64(word) >> 8 * (selector >> 4 * byte & 7) & 0xFF) << 8 * byte
    return result


# Each hexadecimal digit of the selector picks a byte of the word, or with 4 a zero.
_permute = ptx("prmt.b32 $0, $1, 0, $2;", *[np.uint32] * 3, portable=_by_bytes, pure=True)


class Decoding(NamedTuple):
    """A decoder's device functions.

    `scales(b, index, line, k)` reads a line's scales for a raw tile, and `stash(address, scales)`
    puts them in shared memory. `share(raw, factors, line, below, step)` returns this thread's 16
    lanes of line `line + below`. The latter is a constant multiple of 8, which costs no arithmetic.
    """

    scales: DeviceFunction
    stash: DeviceFunction
    share: DeviceFunction


@dataclass(frozen=True)
class Decoder:
    """Weights of an element format, with MX scales or with none, multiplied as `format`."""

    element: Element
    is_scaled: bool
    format: Format

    @property
    def depth(self) -> int:
        """The elements of a line in a raw tile."""
        return PANEL_BYTES * self.element.packing

    @property
    def steps(self) -> int:
        return self.depth // STEP

    @property
    def functions(self) -> Decoding:
        return _functions(self)


@inlined
def _four_scales(b: DeviceMXArray, index: Index, line: int, k: int) -> Vector:
    """Both layouts keep the scales of 128 elements of a line together."""
    place = broadcast_index(b.shape, index, line, k)
    return load(b.scales, scale_index(b, place), 4) if contains(b.shape, place) else _FOUR_BYTES(0)


@inlined
def _stash(address: int, scales: Vector) -> None:
    bits = maximum(scales.astype(np.uint16) << 7, _SMALLEST_FACTOR)
    store_shared(address, where(scales == NAN_BYTE, _NAN_FACTOR, bits))


@inlined
def _block_of_fp4(origin: int, skip: int, block: int) -> Vector:
    """At the bottom of bfloat16's range, a code's bits are its value, once they are spread out."""
    words = load_shared(np.uint32(origin ^ block * BLOCK // 2) + skip, _FOUR_WORDS)
    pairs = map_lanes(_permute, words, np.uint32(0x4440 | cuda.laneid & 3)) * 0x1001 & 0x000F000F
    return (pairs * 0x1040 & 0x81C081C0).view(_BFLOAT16) * _FP4_UNIT


def _block_of_bytes(element: Element, format: Format) -> DeviceFunction:
    decode, stored, dtype = decoder(element), element.stored.dtype, format.dtype

    @inlined
    def pair(chunk: int, skip: int) -> Vector:
        return decode(load_shared(chunk + skip, _TWO_BYTES).view(stored)).astype(dtype)

    @inlined
    def block_of_bytes(origin: int, skip: int, block: int) -> Vector:
        own = np.uint32(origin + (cuda.laneid & 3) * 2)
        early, late = np.uint32(own ^ block * BLOCK), np.uint32(own ^ block * BLOCK + 16)
        first = concat(pair(early, skip), pair(early, skip + 8))
        return concat(first, pair(late, skip), pair(late, skip + 8))

    return block_of_bytes


@functools.cache
def _functions(given: Decoder) -> Decoding:
    """Scaled values pass through bfloat16, which holds every scale and multiplies two at once."""
    is_packed, is_scaled, dtype = given.element.packing == 2, given.is_scaled, given.format.dtype
    exact = BFLOAT16 if is_scaled else given.format
    block_of = _block_of_fp4 if is_packed else _block_of_bytes(given.element, exact)

    def eight_scales(b: DeviceMXArray, index: Index, line: int, k: int) -> Vector:
        return concat(_four_scales(b, index, line, k), _four_scales(b, index, line, k + 4 * BLOCK))

    @inlined
    def share(raw: Tile, factors: int, line: int, below: int, step: int) -> Vector:
        # The swizzle is an exclusive or, so the line's first byte gives the place of every other.
        origin, skip = raw.address(line, 0), below * PANEL_BYTES
        first, second = block_of(origin, skip, 2 * step), block_of(origin, skip, 2 * step + 1)
        if is_scaled:
            own = np.uint32(factors + line * FACTOR_BYTES)
            both = load_shared(own + below * FACTOR_BYTES + 4 * step, _ONE_WORD)[0]
            first *= _FOUR_WORDS(_permute(both, 0x1010)).view(_BFLOAT16)
            second *= _FOUR_WORDS(_permute(both, 0x3232)).view(_BFLOAT16)
        return concat(first, second).astype(dtype)

    return Decoding(inlined(eight_scales) if is_packed else _four_scales, _stash, share)
