"""What every matmul kernel is specialised for, and the device code that follows from it.

A kernel takes `a, b, second, stages, out`, each operand with its contiguous axis last. A tile's
columns are two halves. With a gate, the second comes from `second` and meets the first column
for column; without one, `second` is `b` again and the halves lie side by side.
"""

import functools
from dataclasses import dataclass
from typing import Any

from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.core.formats import Format
from typing_ext.memory.position import broadcast_index, grid_index


@dataclass(frozen=True)
class Variant:
    """`formats` are those that a and b are multiplied in.

    If `is_split`, the first axis of `out` counts parts of K. `lanes` go through the epilog at
    once, and it `trusts` its operands to be regular.
    """

    formats: tuple[Format, Format]
    is_k_major: tuple[bool, bool]
    is_gated: bool
    is_split: bool
    lanes: int
    trusts: bool

    def result_columns(self, tile_columns: int) -> int:
        return tile_columns // 2 if self.is_gated else tile_columns


@functools.cache
def corner_finder(is_k_major: bool) -> Any:
    """Gives the index in an operand, for the result's `index`, of a row or column and of k."""
    if is_k_major:
        return inlined(lambda shape, index, line, k: broadcast_index(shape, index, line, k))
    return inlined(lambda shape, index, line, k: broadcast_index(shape, index, k, line))


@functools.cache
def orienter(turns: bool) -> Any:
    return inlined(lambda tile: tile.T) if turns else inlined(lambda tile: tile)


@functools.cache
def step_finder(is_split: bool) -> Any:
    """Gives the first of K's `steps` for the result's `index`, and how many follow."""
    if not is_split:
        return inlined(lambda shape, index, steps: (0, steps))

    @inlined
    def find(shape: Any, index: Any, steps: int) -> Any:
        first = steps * index[0] // shape[0]
        return first, steps * (index[0] + 1) // shape[0] - first

    return find


def stored_shape(is_k_major: bool, lines: int, depth: int) -> tuple[int, int]:
    return (lines, depth) if is_k_major else (depth, lines)


@inlined
def tile_of_block(shape: Any, rows: int, columns: int) -> Any:
    """For a grid of one block a tile. Neighbours lie one above the other, and so share B."""
    rest, row = divmod(cuda.blockIdx.x, (shape[-2] + rows - 1) // rows)
    matrix, column = divmod(rest, (shape[-1] + columns - 1) // columns)
    return grid_index(shape, matrix, row * rows, column * columns)
