"""What every matmul kernel is specialised for, and the device code that follows from it.

A kernel takes `a, b, second, stages, out`, each operand with its contiguous axis last. A tile's
columns are two halves. With a gate, the second comes from `second` and meets the first column
for column; without one, `second` is `b` again and the halves lie side by side.
"""

import functools
from dataclasses import dataclass

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import Format
from typing_ext.core.hints import Index, Shape
from typing_ext.memory.position import broadcast_index, grid_index


@dataclass(frozen=True)
class Variant:
    """The facts about a product that a kernel is compiled for.

    Attributes:
        formats: The formats in which a and b are multiplied.
        is_k_major: Whether K is the last axis of a, and of b.
        is_gated: Whether the two halves of a tile's columns meet in a gate.
        is_split: Whether this is split-K, in which the first axis of `out` counts the parts.
        lanes: How many lanes go through the epilog at once.
    """

    formats: tuple[Format, Format]
    is_k_major: tuple[bool, bool]
    is_gated: bool
    is_split: bool
    lanes: int

    def result_columns(self, tile_columns: int) -> int:
        return tile_columns // 2 if self.is_gated else tile_columns


@functools.cache
def corner_finder(is_k_major: bool) -> DeviceFunction:
    """Return a function that gives an operand's index for a line and k, in the batch of `index`."""
    if is_k_major:
        return inlined(lambda shape, index, line, k: broadcast_index(shape, index, line, k))
    return inlined(lambda shape, index, line, k: broadcast_index(shape, index, k, line))


@functools.cache
def orienter(turns: bool) -> DeviceFunction:
    """Return a function that transposes a tile if `turns`, and otherwise leaves it as it is."""
    return inlined(lambda tile: tile.T) if turns else inlined(lambda tile: tile)


@functools.cache
def step_finder(is_split: bool) -> DeviceFunction:
    """Return a function that gives the first step of K for the result's `index`, and the count."""
    if not is_split:
        return inlined(lambda shape, index, steps: (0, steps))

    @inlined
    def find(shape: Shape, index: Index, steps: int) -> tuple[int, int]:
        first = steps * index[0] // shape[0]
        return first, steps * (index[0] + 1) // shape[0] - first

    return find


def stored_shape(is_k_major: bool, lines: int, depth: int) -> tuple[int, int]:
    return (lines, depth) if is_k_major else (depth, lines)


@inlined
def tile_of_block(shape: Shape, rows: int, columns: int) -> Index:
    """Return the index of this block's tile, in a grid that has one block for each tile.

    Neighbouring blocks lie one above the other, and so share B.
    """
    rest, row = divmod(cuda.blockIdx.x, (shape[-2] + rows - 1) // rows)
    matrix, column = divmod(rest, (shape[-1] + columns - 1) // columns)
    return grid_index(shape, matrix, row * rows, column * columns)
