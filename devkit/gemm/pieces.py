"""Which pieces of a product a block takes. A piece is some steps along K of one tile.

Blocks, or clusters of them, take whole tiles in turn. In a *balanced* product the tiles that would
leave the last round part empty are instead cut along K, all at the same places, so that blocks
still find each other's operands in the L2 cache. With groups, each group starts a tile of its own.

With *depths*, matrix e of the result takes K from `depths[e]` to `depths[e + 1]`, which differ.
They count units of `DEPTH_UNIT`, and a last entry has those of all K.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.hints import DeviceArray, Index, Shape
from typing_ext.memory.position import grid_index

from .variant import Variant

# These narrow an integer in device code, where it stays an ordinary number.
int32, uint32, int64 = cast(tuple[Callable[[int], int], ...], (np.int32, np.uint32, np.int64))
_BAND_ROWS = 2048  # The tiles that run at one time cover about a square, which spares the L2.
_INVERSE_BITS = 20
DEPTH_UNIT = 64  # Every kernel's step along K divides this, for floats of 16 bits or more.
Cursor = tuple[int, ...]  # the next work, and its group with that one's first row and work


class Schedule(NamedTuple):
    """A kernel argument. After the `whole` tiles come `cut` more, each in so many `parts`.

    A part has `share` steps, and the first `surplus` one more. `inverse` divides by the parts.
    """

    whole: int
    down: int
    across: int
    steps: int
    cut: int = 0
    parts: int = 1
    share: int = 0
    surplus: int = 0
    inverse: int = 0

    def balanced(self, cut: int, parts: int) -> "Schedule":
        share, surplus = divmod(self.steps, parts)
        inverse = -(-(1 << _INVERSE_BITS) // parts)
        return Schedule(self.whole - cut, *self[1:4], cut, parts, share, surplus, inverse)

    def argument(self) -> "Schedule":
        return Schedule(*map(int32, self))


class Piece(NamedTuple):
    """`steps` from `first` on, for the tile at `corner`, whose group's rows stop at `end`."""

    corner: Index
    first: int
    steps: int
    group: int
    end: int


@inlined
def cut_tile(plan: Schedule, work: int) -> int:
    """Return which of the cut tiles some work belongs to."""
    return int32((work - plan.whole) * plan.inverse >> _INVERSE_BITS)


@inlined
def _cut(plan: Schedule, work: int) -> tuple[int, int, int]:
    """Return the tile, first step and steps of some work that comes after the whole tiles.

    After a division, ptxas would no longer keep the main loop's counters in uniform registers.
    """
    tile = cut_tile(plan, work)
    part = int32(work - plan.whole - tile * plan.parts)
    steps = plan.share + (part < plan.surplus) if tile < plan.cut else 0
    return plan.whole + tile, part * plan.share + min(part, plan.surplus), steps


@inlined
def _next_group(
    ends: DeviceArray, rows: int, height: int, across: int, cursor: Cursor
) -> tuple[Cursor, int, int]:
    """Move on to the group of the cursor's work. Return its end and its tiles down, or none.

    An end counts as no less than the last and no more than the rows, whatever the array holds.
    """
    work, group, start, first = cursor
    while group < len(ends):
        end = int32(min(max(int64(ends[group]), start), rows))
        down = int32(uint32(end - start + height - 1) // uint32(height))
        if work < first + down * across:
            return (work, group, start, first), end, down
        group, start, first = int32(group + 1), end, int32(first + down * across)
    return (work, group, start, first), start, int32(0)


class Finder(NamedTuple):
    """`find(shape, ends, plan, cursor)` returns a piece, and the cursor for the next call.

    The first cursor is `start()`. A piece of no steps means that the block is done.
    """

    start: DeviceFunction
    find: DeviceFunction


@functools.cache
def finder(variant: Variant, rows: int, tile_columns: int, cluster: int = 1) -> Finder:
    columns, height = variant.result_columns(tile_columns), rows * cluster
    band, zero = max(1, _BAND_ROWS // height), int32(0)
    is_split, is_balanced = variant.is_split, variant.is_balanced
    has_depths = variant.has_depths

    @inlined
    def corner(work: int, down: int, across: int) -> tuple[int, int]:
        first = uint32(uint32(work) // uint32(band * across) * band)
        column, row = divmod(uint32(work - first * across), uint32(min(down - first, band)))
        top = int64(first + row) * height + cuda.blockIdx.x % cluster * rows
        return top, int64(column) * columns

    @inlined
    def after(work: int) -> int:
        return int32(work + cuda.gridDim.x // cluster)

    @inlined
    def in_matrices(
        shape: Shape, ends: DeviceArray, plan: Schedule, cursor: Cursor
    ) -> tuple[Piece, Cursor]:
        work = cursor[0]
        tile, first, count = work, 0, plan.steps if work < plan.whole else 0
        if is_balanced:  # noqa: SIM102  (Numba prunes only a plain test)
            if work >= plan.whole:
                tile, first, count = _cut(plan, work)
        matrix, within = divmod(uint32(tile), uint32(plan.down * plan.across))
        index = grid_index(shape, matrix, *corner(within, plan.down, plan.across))
        if is_split:  # The first axis counts the parts of K.
            first = count * index[0] // shape[0]
            count = count * (index[0] + 1) // shape[0] - first
        if has_depths:
            own, steps = min(index[0], shape[0] - 1), plan.steps // ends[shape[0] + 1]
            first, count = ends[own] * steps, (ends[own + 1] - ends[own]) * steps if count else 0
        piece = Piece(index, int32(first), int32(count), zero, shape[-2])
        return piece, (after(work), zero, zero, zero)

    @inlined
    def in_groups(
        shape: Shape, ends: DeviceArray, plan: Schedule, cursor: Cursor
    ) -> tuple[Piece, Cursor]:
        (work, group, start, first), end, down = _next_group(
            ends, shape[0], height, plan.across, cursor
        )
        row, column = corner(work - first, max(down, 1), plan.across) if down else (0, 0)
        piece = Piece((start + row, column), zero, int32(plan.steps if down else 0), group, end)
        return piece, (after(work), group, start, first)

    start = inlined(lambda: (int32(cuda.blockIdx.x // cluster), zero, zero, zero))
    return Finder(start, in_groups if variant.is_grouped else in_matrices)
