"""The warp-wide matrix instructions, on 16-bit floats: ldmatrix, stmatrix and mma.sync.

A thread holds two neighbours of row `lane // 4` of each 8 x 8 matrix in one word.
"""

import functools
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined, specialised
from typing_ext.core.errors import refuse
from typing_ext.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from typing_ext.core.types import Vector, describe
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.shared_memory import load_shared, store_shared
from typing_ext.tensor_cores.tiles import Layout, layout_of
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from .exchange import peek, post

_WORDS, _POSTED, _SUMS = vector(np.uint32, 4), vector(np.uint32, 8), vector(np.float32, 4)


@inlined
def fragment_place() -> tuple[int, int]:
    """This thread's row and first column in a fragment. Its other two lanes lie 8 rows down."""
    return cuda.laneid >> 2, (cuda.laneid & 3) * 2


@functools.cache
def _ldmatrix(transposes: bool) -> Any:
    def gather(address: int) -> Any:
        posted, words, (row, column) = _POSTED(address), _WORDS(0), fragment_place()
        post(posted)
        for matrix in range(4):
            if transposes:
                low = load_shared(peek(posted, 8 * matrix + column).x + 2 * row, np.uint16)
                high = load_shared(peek(posted, 8 * matrix + column + 1).x + 2 * row, np.uint16)
                words = words.replace(matrix, low | high << 16)
            else:
                start = peek(posted, 8 * matrix + row).x
                words = words.replace(matrix, load_shared(start + 2 * column, np.uint32))
        return words

    text = (
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    )
    return ptx(text, _WORDS, np.uint32, portable=gather)


def _scatter(address: int, words: Any) -> None:
    posted, (row, column) = _POSTED(address), fragment_place()
    post(posted)
    for matrix in unroll(4):
        store_shared(peek(posted, 8 * matrix + row).x + 2 * column, words[matrix])


_stmatrix = ptx(
    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};",
    None,
    np.uint32,
    _WORDS,
    portable=_scatter,
    cc=(9, 0),
)


def _of_16_bits(what: str, tile: Any) -> Layout:
    layout = layout_of(what, tile)
    if layout.format not in (FLOAT16, BFLOAT16):
        raise refuse(f"{what} takes tiles of float16 or bfloat16, not {layout.format}")
    return layout


@specialised
def load_a(tile: Any, row: Any, column: Any) -> Any:
    """The 16 x 16 at that place as the first operand of `mma`. Places are multiples of 8."""
    layout = _of_16_bits("load_a()", tile)
    ldmatrix, dtype = _ldmatrix(layout.is_transposed), layout.format.dtype
    down, across = (0, 7) if layout.is_transposed else (7, 0)

    def load(tile: Any, row: int, column: int) -> Any:
        lane = cuda.laneid
        address = tile.address(
            row + (lane & 8 | lane & down), column + (lane >> 1 & 8 | lane & across)
        )
        return ldmatrix(address).view(dtype)

    return load


@specialised
def load_b(tile: Any, row: Any, column: Any) -> Any:
    """The 16 x 16 at that place as two second operands of `mma`: the left half, then the right."""
    layout = _of_16_bits("load_b()", tile)
    ldmatrix, dtype = _ldmatrix(not layout.is_transposed), layout.format.dtype
    down, across = (0, 7) if layout.is_transposed else (7, 0)

    def load(tile: Any, row: int, column: int) -> Any:
        lane = cuda.laneid
        address = tile.address(
            row + (lane & 8 | lane & down), column + (lane >> 1 & 8 | lane & across)
        )
        both = ldmatrix(address).view(dtype)
        return both[:4], both[4:]

    return load


@specialised
def store_fragments(tile: Any, row: Any, column: Any, left: Any, right: Any) -> Any:
    """Write two fragments side by side at that place, converted to the tile's 16-bit type."""
    layout = _of_16_bits("store_fragments()", tile)
    if layout.is_transposed:
        raise refuse("store_fragments() takes no transposed tile")
    dtype = layout.format.dtype

    def store(tile: Any, row: int, column: int, left: Any, right: Any) -> None:
        address = tile.address(row + (cuda.laneid & 15), column + (cuda.laneid >> 1 & 8))
        _stmatrix(address, concat(left, right).astype(dtype).view(np.uint32))

    return store


@functools.cache
def _mma(format: Format) -> Any:
    dtype, kind = format.dtype, f"row.col.f32.{format.ptx}.{format.ptx}.f32"

    def by_lanes(a: Any, b: Any, c: Any) -> Any:
        posted, (row, column) = concat(a, b, b).view(np.uint32), fragment_place()
        post(posted)
        for holder in range(4):
            rows = peek(posted, 4 * row + holder).view(dtype).astype(np.float32)
            top, bottom = concat(rows[0:2], rows[4:6]), concat(rows[2:4], rows[6:8])
            left = peek(posted, 4 * column + holder).view(dtype)[8:12]
            right = peek(posted, 4 * column + 4 + holder).view(dtype)[8:12]
            c += _SUMS(
                (top * left).sum(),
                (top * right).sum(),
                (bottom * left).sum(),
                (bottom * right).sum(),
            )
        return c

    operands = _SUMS, vector(dtype, 8), vector(dtype, 4), _SUMS
    sums, before = "{$0, $1, $2, $3}", "{$10, $11, $12, $13}"
    older: Any = by_lanes
    if format is FLOAT16:  # Turing has half the depth.
        half = f"mma.sync.aligned.m16n8k8.{kind}"
        text = (
            f"{{ .reg .f32 t<4>; {half} {{t0, t1, t2, t3}}, {{$4, $5}}, {{$8}}, {before};"
            f" {half} {sums}, {{$6, $7}}, {{$9}}, {{t0, t1, t2, t3}}; }}"
        )
        in_two = ptx(text, *operands, portable=by_lanes)
        older = lambda a, b, c: in_two(a, b, c)  # noqa: E731
    text = f"mma.sync.aligned.m16n8k16.{kind} {sums}, {{$4, $5, $6, $7}}, {{$8, $9}}, {before};"
    return ptx(text, *operands, portable=older, cc=(8, 0))


@specialised
def mma(a: Any, b: Any, c: Any) -> Any:
    """The fragment a @ b + c, for 16 x 16 and 16 x 8 operands. The whole warp must call it."""
    format = getattr(a, "format", None)
    if format not in (FLOAT16, BFLOAT16) or (a, b, c) != (
        Vector(format, 8),
        Vector(format, 4),
        Vector(FLOAT32, 4),
    ):
        given = ", ".join(map(describe, (a, b, c)))
        raise refuse(
            f"mma() takes 8 and 4 lanes of float16 or bfloat16 and a float32x4, not {given}"
        )
    instruction = _mma(format)
    return lambda a, b, c: instruction(a, b, c)
