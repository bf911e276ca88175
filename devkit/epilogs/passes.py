"""Choosing how threads cover an array that goes through an epilog."""

from dataclasses import dataclass, replace

import numpy as np

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.formats import format_of_dtype
from typing_ext.language.totals import reductions_of

from ..memory.sizes import ceil_div
from ..runtime.arrays import Array, moved
from ..runtime.device.geometry import MAX_GRID
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import (
    THREADS,
    WARP,
    Matrices,
    Use,
    block_for_stencil,
    cover,
    matrices_of,
    runs_of,
    snug_block,
)
from . import kernels
from .chain import Epilog
from .flat import flattened
from .fusion import Fitted, fitted, is_builtin, takes_lanes
from .kernels import INTO_ARRAY, MOST_THREADS, NOWHERE, Panel, Sink

_BUSY_BYTES = 32  # With more, each of a warp's stores would write too little of each line.
_BLOCKS_A_MULTIPROCESSOR = 16  # with totals: fewer would balance badly, and more take more atomics
_LEAST_TRANSPOSED = 8  # With a shorter axis, most of a panel would be empty.
_PANEL_SIDES = {1: 128, 2: 64, 4: 64, 8: 32, 16: 32}  # by the bytes of an element


def _reduced_axes(epilog: Epilog) -> set[int | None]:
    return {found.axis for slot, _ in epilog._arrays() for found in reductions_of(slot)}


def _is_stencil(epilog: Epilog) -> bool:
    return any("near" in slot.uses for slot, _ in epilog._arrays())


@dataclass(frozen=True)
class Pass:
    """One pass of `x` through an epilog, into the `sink`'s argument `out`.

    `reach` has the matrices, rows and columns that threads must reach, if that is more than x's.
    """

    plan: LaunchPlan
    x: Array
    epilog: Epilog
    out: object
    lanes: int
    sink: Sink = INTO_ARRAY
    reach: Matrices | None = None
    flat: Fitted | None = None

    @property
    def _stages(self) -> Fitted:
        return self.flat or fitted(self.epilog, self.x.shape, self.lanes)

    def add(self) -> None:
        """Add the launches of the kernel that suits the arrays and the stages."""
        reach = self.reach or matrices_of(self.x.shape)
        if not all(reach):
            return None
        axis = contiguous_axis(self.x)
        if axis is None and isinstance(self.out, Use):
            axis = contiguous_axis(self.out.array)
        # Totals of columns, and the padding beyond the result, lie along its own rows.
        needs_rows = -2 in _reduced_axes(self.epilog) or self.reach
        if axis is not None and (axis == len(self.x.shape) - 2 or not needs_rows):
            return self._add_transposing(axis)
        threads = runs_of(reach, self.lanes)
        args = Use(self.x, self.lanes), self._stages, self.out
        variant = self.lanes, self.sink, bool(self.flat)
        if _reduced_axes(self.epilog):
            block, turns, threads = self._share_totals(threads)
            return cover(self.plan, kernels.with_totals(*variant), (*args, turns), threads, block)
        most = THREADS if threads[2] % WARP == 0 or threads[2] > 8 * THREADS else MOST_THREADS
        block = (
            block_for_stencil(threads) if _is_stencil(self.epilog) else snug_block(threads, most)
        )
        return cover(self.plan, kernels.straight(*variant), args, threads, block)

    def _share_totals(
        self, runs: Matrices
    ) -> tuple[tuple[int, ...], tuple[np.int32, ...], Matrices]:
        """Return the block, each thread's turns down and across, and the threads then needed."""
        count, rows, width = runs
        has_columns = -2 in _reduced_axes(self.epilog)
        widest = WARP if has_columns or rows >= MOST_THREADS // WARP else MOST_THREADS
        across = min(_power_above(width), widest)
        # A row belongs to part of a warp or to the whole block, and warps are whole.
        deep = min(max(_power_above(rows), WARP // across), MOST_THREADS // across)
        block = across, 1 if across > WARP else deep, 1
        down, along = ceil_div(rows, block[1]), ceil_div(width, block[0])
        wanted = _BLOCKS_A_MULTIPROCESSOR * self.plan.target.multiprocessors
        wanted *= 4 if _reduced_axes(self.epilog) == {-1} else 1  # Each row has its own total.
        turns = ceil_div(count * down * along, wanted)
        sideways = 1 if has_columns else ceil_div(along, ceil_div(along, turns))
        downwards = max(min(down, turns // sideways), ceil_div(down, MAX_GRID[1]))
        threads = count, ceil_div(down, downwards) * block[1], ceil_div(along, sideways) * block[0]
        return block, (np.int32(downwards), np.int32(sideways)), threads

    def _add_transposing(self, axis: int) -> None:
        arrays = self.x, self.out.array if isinstance(self.out, Use) else None
        turned = [a if a and contiguous_axis(a) == axis else None for a in arrays]
        sizes = [a.dtype.itemsize for a in turned if a]
        side = min(_PANEL_SIDES[size] for size in sizes)
        if side * min(sizes) < 8 * WIDEST_ACCESS:  # A panel's line has at least eight chunks.
            turned[1], side = None, _PANEL_SIDES[sizes[0]]
        if sizes == [2] and min(self.x.shape[axis], self.x.shape[-1]) >= 8 * side:
            side *= 2  # Longer lines have fewer ragged ends.
        panels = [a and Panel(format_of_dtype(a.dtype), side) for a in turned]
        lanes = max(self.lanes, side // WARP)
        x, out = Use(self.x, lanes), self.out
        if isinstance(out, Use):
            out = replace(out, lanes=lanes)
        if panels[0]:
            x = Use(self.x.moveaxis(axis, -1), panels[0].lanes)
        if panels[1] and turned[1]:
            out = Use(turned[1].moveaxis(axis, -1), panels[1].lanes, is_written=True)
        shape = moved(self.x.shape, axis, -2)
        count, rows, columns = self.reach or matrices_of(shape)
        block = kernels.transposing_block(side, lanes)
        threads = count, ceil_div(rows, side) * block[1], ceil_div(columns, side) * block[0]
        kernel = kernels.transposing(lanes, self.sink, axis, *panels)
        args = x, fitted(self.epilog, self.x.shape, lanes), out, shape
        cover(self.plan, kernel, args, threads, block)


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def contiguous_axis(array: Array) -> int | None:
    """Return the axis along which a panel can be read, if the last one is strided."""
    size, (*leading, last) = array.dtype.itemsize, array.shape or (1,)
    if last < _LEAST_TRANSPOSED or abs(array.strides[-1]) <= size or not array.dtype.isnative:
        return None
    steps = enumerate(zip(leading, array.strides, strict=False))
    return next((axis for axis, (n, s) in steps if s == size and n >= _LEAST_TRANSPOSED), None)


def usual_lanes(x: Array) -> int:
    return max(2, WIDEST_ACCESS // x.dtype.itemsize)


def _lane_limits(x: Array, epilog: Epilog) -> tuple[int, int]:
    """Return the fewest and the most lanes to give the stages.

    A user's stage may have been written for the lanes that `apply` usually gives it.
    """
    usual = usual_lanes(x)
    return 2 if is_builtin(epilog) else usual, usual * (
        2 if takes_lanes(epilog, x, 2 * usual) else 1
    )


def add_epilog_pass(plan: LaunchPlan, x: Array, epilog: Epilog, out: Array | None) -> None:
    """Add the launches that write epilog(x) to `out`. With none, they only run the stages."""
    arrays, (fewest, most) = [x] if out is None else [x, out], _lane_limits(x, epilog)
    size = max(array.dtype.itemsize for array in arrays)
    narrow, wide = (min(max(n // size, fewest), most) for n in (WIDEST_ACCESS, _BUSY_BYTES))

    def add(x: Array, out: Array | None, lanes: int, flat: Fitted | None = None) -> None:
        target, sink = ((), NOWHERE) if out is None else (Use(out, lanes, True), INTO_ARRAY)
        Pass(plan, x, epilog, target, lanes, sink, flat=flat).add()

    def is_regular(lanes: int) -> bool:
        return all(Use(array, lanes).is_regular() for array in arrays)

    # One access a thread suits memory best, unless there is much to do for each run.
    is_busy = bool(_reduced_axes(epilog)) or (_is_stencil(epilog) and len(x.shape) < 3)
    lanes = wide if is_busy and is_regular(wide) else narrow
    if is_regular(lanes) and len(x.shape) <= 3:  # With more axes, finding a run takes divisions.
        return add(x, out, lanes)
    if x.size > 1 and (flat := flattened(x, epilog, out or x, wide if is_busy else narrow)):
        return add(flat[0], out and flat[2], wide if is_busy else narrow, flat[1])
    if Use(x, wide).is_ragged() and not is_regular(narrow):
        lanes = max(min(wide, _power_above(x.shape[-1])), fewest)
    return add(x, out, lanes)
