"""Turning quantised weights in shared memory into operands of the tensor cores, in registers.

A *raw* tile has 128 bytes of codes for each of some lines of B. Beside it lie *factors* for each
line: the scales of those codes, as bfloat16 unless they are float32. Every operand of 16-bit floats
gives thread t of four the elements 2t and 2t + 1 of each eight along K, and so does a decoder.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.formats import BFLOAT16, E4M3, FLOAT32, UINT8, Format
from typing_ext.core.hints import DeviceMXArray, Index, Vector
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.access import load
from typing_ext.memory.position import broadcast_index
from typing_ext.memory.shared_memory import load_shared, store_shared
from typing_ext.tensor_cores.tiles import PANEL_BYTES
from typing_ext.vectors.arithmetic import maximum
from typing_ext.vectors.classes import vector
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import concat, map_lanes

from ..mx.access import scale_index
from ..mx.elements import decoder
from ..mx.formats import BLOCK, Element, Scheme
from ..mx.scales import NAN_BYTE
from .hints import Tile

STEP = 64  # A decoder gives its share of so many elements of a line at a time.
_BFLOAT16, _E4M3 = BFLOAT16.dtype, E4M3.dtype
_FLOAT, _TWO_WORDS = vector(np.float32, 1), vector(np.uint32, 2)
_SMALLEST_FACTOR, _NAN_FACTOR = 0x0040, 0x7FC0
_TWO_BYTES, _ONE_WORD = vector(np.uint8, 2), vector(np.uint32, 1)
_FOUR_WORDS, _FP4_UNIT = vector(np.uint32, 4), vector(_BFLOAT16, 8)(2.0**126)


def _by_bytes(low: int, high: int, selector: int) -> int:
    result = 0
    for place in range(4):
        digit = selector >> 4 * place
        byte = int(high if digit & 4 else low) >> 8 * (digit & 3) & 0xFF
        result |= (0xFF * (byte >> 7) if digit & 8 else byte) << 8 * place
    return result


# Each hexadecimal digit of the selector picks one of the eight bytes, or from 8 on its sign.
_permute = ptx("prmt.b32 $0, $1, $2, $3;", *[np.uint32] * 4, portable=_by_bytes, pure=True)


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
    """Weights of an element format, multiplied as `format`.

    The scales of their `scheme` are read `scale_lanes` at a time, and with 0 they have none.
    """

    element: Element
    scale_lanes: int
    format: Format
    scheme: Scheme | None

    @property
    def scales(self) -> int:
        """The scales of a line in a raw tile."""
        return self.depth // self.scheme.length if self.scheme else 0

    @property
    def factor_bytes(self) -> int:
        return max(WIDEST_ACCESS, 2 * self.scales)

    @property
    def is_scaled(self) -> bool:
        return self.scale_lanes > 0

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


@dataclass(frozen=True)
class PlainWeights:
    """16-bit weights, which the tensor cores read straight from a raw tile."""

    format: Format
    depth: ClassVar[int] = STEP
    steps: ClassVar[int] = 1
    factor_bytes: ClassVar[int] = 0
    is_scaled: ClassVar[bool] = False


Weights = Decoder | PlainWeights


def _scale_reader(count: int, lanes: int, length: int) -> DeviceFunction:
    """Return the function that reads `count` scales, with no branch, so that all are in flight.

    Past the edges the codes are zeros, and it takes the nearest scales in place of theirs.
    """
    span, half = lanes * length, count // 2 * length

    def one_run(b: DeviceMXArray, index: Index, line: int, k: int) -> Vector:
        line, k = min(line, b.shape[-2] - 1), min(k, b.shape[-1] - 1) & -span
        return load(b.scales, scale_index(b, broadcast_index(b.shape, index, line, k)), lanes)

    if count == lanes:
        return inlined(one_run)
    read = _scale_reader(count // 2, lanes, length)
    return inlined(
        lambda b, index, line, k: concat(read(b, index, line, k), read(b, index, line, k + half))
    )


@inlined
def _of_powers(scales: Vector) -> Vector:
    bits = maximum(scales.astype(np.uint16) << 7, _SMALLEST_FACTOR)
    return where(scales < NAN_BYTE, bits, _NAN_FACTOR)


@inlined
def _times_two_factors(v: Vector, factors: int, step: int) -> Vector:
    both = load_shared(factors + 4 * step, _ONE_WORD)[0]
    early, late = _permute(both, both, 0x1010), _permute(both, both, 0x3232)
    return v * concat(_FOUR_WORDS(early), _FOUR_WORDS(late)).view(_BFLOAT16)


@inlined
def _times_four_factors(v: Vector, factors: int, step: int) -> Vector:
    both = load_shared(factors + 8 * step, _TWO_WORDS)
    even, odd = map_lanes(_permute, both, both, 0x1010), map_lanes(_permute, both, both, 0x3232)
    early, late = (
        _FOUR_WORDS(even[0], even[0], odd[0], odd[0]),
        _FOUR_WORDS(even[1], even[1], odd[1], odd[1]),
    )
    return v * concat(early, late).view(_BFLOAT16)


# For each format of scales: that of the products, how scales become factors, and how those apply.
_SCALINGS = {
    UINT8: (BFLOAT16, _of_powers, _times_two_factors),
    E4M3: (BFLOAT16, inlined(lambda v: v.view(_E4M3).astype(_BFLOAT16)), _times_four_factors),
    FLOAT32: (
        FLOAT32,
        inlined(lambda v: v),
        inlined(lambda v, at, _: v * load_shared(at, _FLOAT)[0]),
    ),
}


@inlined
def _block_of_fp4(origin: int, skip: int, block: int) -> Vector:
    """At the bottom of bfloat16's range, a code's bits are its value, once they are spread out."""
    words = load_shared(np.uint32(origin ^ block * BLOCK // 2) + skip, _FOUR_WORDS)
    # The low half gets the first code at the top of a byte, under its sign, and the high the next.
    selector = np.uint32(0xC480 + 0x1111 * (cuda.laneid & 3))
    pairs = map_lanes(_permute, words << 4, words, selector)
    return (pairs << 2 & 0x81C081C0).view(_BFLOAT16) * _FP4_UNIT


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
    """Make a decoder's functions. They scale in bfloat16 where they can, two lanes at once."""
    scheme, dtype, pitch = given.scheme, given.format.dtype, given.factor_bytes
    unscaled = given.format, inlined(lambda v: v), inlined(lambda v, factors, step: v)
    exact, as_factors, scaled = _SCALINGS[scheme.scale] if scheme else unscaled
    block_of = (
        _block_of_fp4 if given.element.packing == 2 else _block_of_bytes(given.element, exact)
    )

    @inlined
    def share(raw: Tile, factors: int, line: int, below: int, step: int) -> Vector:
        # The swizzle is an exclusive or, so the line's first byte gives the place of every other.
        origin, skip = raw.address(line, 0), below * PANEL_BYTES
        v = concat(block_of(origin, skip, 2 * step), block_of(origin, skip, 2 * step + 1))
        return scaled(v, np.uint32(factors + line * pitch) + below * pitch, step).astype(dtype)

    count, length = given.scales or 1, scheme.length if scheme else BLOCK
    read = _scale_reader(count, min(given.scale_lanes or 1, count), length)
    return Decoding(read, inlined(lambda at, scales: store_shared(at, as_factors(scales))), share)
