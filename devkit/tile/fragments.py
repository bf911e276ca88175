"""The warp-wide matrix instructions, which move fragments: ldmatrix and stmatrix.

A thread holds two neighbours of row `lane // 4` of each 8 x 8 matrix in one word.
"""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import BFLOAT16, FLOAT16, FLOAT32, INTEGERS
from typing_ext.core.hints import Vector
from typing_ext.core.signatures import called_as
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.shared_memory import load_shared, store_shared
from typing_ext.tensor_cores import signatures
from typing_ext.tensor_cores.hints import SharedAddress, Tile
from typing_ext.tensor_cores.tiles import Layout, layout_of
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from .exchange import peek, post

_WORDS, _POSTED = vector(np.uint32, 4), vector(np.uint32, 8)


@inlined
def fragment_place() -> tuple[int, int]:
    """Return where this thread's lanes lie in a fragment of 16 x 8.

    Returns:
        The row and the column of its first lane. The second is the next column, and the other two
        lie 8 rows below those.

    Example:
        >>> row, column = tile.fragment_place()
    """
    return cuda.laneid >> 2, (cuda.laneid & 3) * 2


@functools.cache
def _ldmatrix(transposes: bool) -> DeviceFunction:
    def gather(address: SharedAddress) -> Vector:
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


def _scatter(address: SharedAddress, words: Vector) -> None:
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


def _of_16_bits(what: str, tile: types.Type) -> Layout:
    layout = layout_of(what, tile)
    if layout.format not in (FLOAT16, BFLOAT16):
        raise refuse(f"{what} takes tiles of float16 or bfloat16, not {layout.format}")
    return layout


def _of_operands(what: str, tile: types.Type, is_along_k: bool) -> Layout:
    """ldmatrix transposes only 16-bit elements, so other types must be stored along K."""
    layout = layout_of(what, tile)
    if layout.format in (INTEGERS["int", 8], FLOAT32) and layout.is_transposed == is_along_k:
        return layout
    if layout.format not in (FLOAT16, BFLOAT16):
        raise refuse(
            f"{what} takes tiles of float16 or bfloat16, or of int8 or float32 that are stored "
            f"along K, not a {tile}"
        )
    return layout


@called_as(signatures.load_operand)
@specialised
def load_a(tile: types.Type, row: types.Type, column: types.Type) -> DeviceFunction:
    """Load 16 rows of 32 bytes from a tile as the first operand of `mma`, with the whole warp.

    Args:
        tile: A tile of float16 or bfloat16, which may be transposed, or of int8 or float32.
        row: The first row, a multiple of 8.
        column: The first column, a multiple of 8.

    Returns:
        This thread's 16 bytes of the operand, as lanes.

    Raises:
        KernelTypeError: If the tile has another type or orientation.

    Example:
        >>> a = tile.load_a(a_tile, 0, k)
    """
    layout = _of_operands("load_a()", tile, False)
    size = layout.format.dtype.itemsize
    ldmatrix, dtype = _ldmatrix(layout.is_transposed), layout.format.dtype
    down, across = (0, 7) if layout.is_transposed else (7, 0)

    def load(tile: Tile, row: int, column: int) -> Vector:
        lane = cuda.laneid
        address = tile.address(
            row + (lane & 8 | lane & down), column + (lane >> 1 & 8 | lane & across) * 2 // size
        )
        return ldmatrix(address).view(dtype)

    return load


@called_as(signatures.load_operand)
@specialised
def load_b(tile: types.Type, row: types.Type, column: types.Type) -> DeviceFunction:
    """Load 16 columns of 32 bytes from a tile as two second operands of `mma`, with the whole warp.

    Args:
        tile: A tile of float16 or bfloat16, or a transposed one of those, int8 or float32.
        row: The first row, a multiple of 8.
        column: The first column, a multiple of 8.

    Returns:
        This thread's lanes of the left 8 columns, and its lanes of the right 8.

    Raises:
        KernelTypeError: If the tile has another type or orientation.

    Example:
        >>> left, right = tile.load_b(b_tile, k, 0)
    """
    layout = _of_operands("load_b()", tile, True)
    size = layout.format.dtype.itemsize
    ldmatrix, dtype = _ldmatrix(not layout.is_transposed), layout.format.dtype
    down, across = (0, 7) if layout.is_transposed else (7, 0)

    def load(tile: Tile, row: int, column: int) -> tuple[Vector, Vector]:
        lane = cuda.laneid
        address = tile.address(
            row + (lane & 8 | lane & down) * 2 // size, column + (lane >> 1 & 8 | lane & across)
        )
        both = ldmatrix(address).view(dtype)
        return both[: 8 // size], both[8 // size :]

    return load


@called_as(signatures.store_fragments)
@specialised
def store_fragments(
    tile: types.Type, row: types.Type, column: types.Type, left: types.Type, right: types.Type
) -> DeviceFunction:
    """Write two fragments side by side into a tile, in its type, with the whole warp.

    Args:
        tile: A tile of float16 or bfloat16, which is not transposed.
        row: The first row, a multiple of 8.
        column: The first column, a multiple of 8.
        left: The fragment for the first 8 columns.
        right: The fragment for the next 8.

    Raises:
        KernelTypeError: If the tile is transposed, or is not of float16 or bfloat16.

    Example:
        >>> tile.store_fragments(t, 0, 0, sums[0, 0], sums[0, 1])
    """
    layout = _of_16_bits("store_fragments()", tile)
    if layout.is_transposed:
        raise refuse("store_fragments() takes no transposed tile")
    dtype = layout.format.dtype

    def store(tile: Tile, row: int, column: int, left: Vector, right: Vector) -> None:
        address = tile.address(row + (cuda.laneid & 15), column + (cuda.laneid >> 1 & 8))
        _stmatrix(address, concat(left, right).astype(dtype).view(np.uint32))

    return store
