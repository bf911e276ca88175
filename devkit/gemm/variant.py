"""What every matmul kernel is specialised for, and the device code that follows from it.

A kernel takes `a, b, second, stages, out`, each operand with its contiguous axis last. With a gate,
half of a tile's columns come from `second`, and meet those from `b` column for column. Without one,
`second` is `b` again.
"""

import functools
from dataclasses import dataclass

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import Format
from typing_ext.memory.position import broadcast_index


@dataclass(frozen=True)
class Variant:
    """The facts about a product that a kernel is compiled for.

    Attributes:
        formats: The formats in which a and b are multiplied.
        is_k_major: Whether K is the last axis of a, and of b.
        is_gated: Whether the two halves of a tile's columns meet in a gate.
        is_split: Whether this is split-K, in which the first axis of `out` counts the parts.
        lanes: How many lanes go through the epilog at once.
        sums: The format of the sums, as the epilog gets them.
        is_grouped: Whether groups of a's rows each have their own matrix of b.
        has_depths: Whether each matrix of the result has its own stretch of K.
        is_balanced: Whether blocks share the last tiles, as `pieces` describes.
    """

    formats: tuple[Format, Format]
    is_k_major: tuple[bool, bool]
    is_gated: bool
    is_split: bool
    lanes: int
    sums: Format
    is_grouped: bool = False
    has_depths: bool = False
    is_balanced: bool = False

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


def stored_shape(is_k_major: bool, lines: int, depth: int) -> tuple[int, int]:
    return (lines, depth) if is_k_major else (depth, lines)
