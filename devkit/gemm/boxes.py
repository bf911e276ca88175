"""Loading only those rows of a tile that exist, since TMA is slow to fill in the others.

An operand with fewer rows than a tile has a clipped map. With more rows, its last tile comes in
several boxes. The rows that are not loaded keep what the stage held, and their sums are not stored.
"""

from typing import NamedTuple

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.hints import Index
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import moved_by

from .. import tile
from .hints import DeviceTensorMap, Tile
from .operands import Operand
from .pieces import Piece, int32

_MOST_TILES = 4  # With more of them down, the last one hardly counts.


class Boxes(NamedTuple):
    """`count(piece)` gives the boxes to load, for `load(tile, map, corner, barrier, count)`."""

    count: DeviceFunction
    load: DeviceFunction


def box_lines(a: Operand, rows: int) -> int:
    """Return the lines of the boxes for tiles of `rows`. Each box takes the producer some 50 ns."""
    empty = -a.lines % rows if a.is_k_major and rows < a.lines < _MOST_TILES * rows else 0
    return next((n for n in (64, 32) if empty // n % 2), rows) if empty < 96 else 32


def boxes_of(rows: int, parts: int) -> Boxes:
    height = rows // parts
    if parts == 1:
        whole = inlined(lambda t, map, corner, full, count: tile.tma_load(t, map, corner, full))
        return Boxes(inlined(lambda piece: 1), whole)

    @inlined
    def count(piece: Piece) -> int:
        return int32(min(max(piece.end - piece.corner[-2] + height - 1, 0), rows) // height)

    @inlined
    def load(t: Tile, map: DeviceTensorMap, corner: Index, full: int, count: int) -> None:
        for part in unroll(parts):
            if part < count:
                tile.tma_load(t.part(part, parts), map, moved_by(corner, part * height, 0), full)

    return Boxes(count, load)
