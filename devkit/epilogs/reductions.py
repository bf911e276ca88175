"""`reduce_into`, and the steps by which a kernel combines its threads' totals before any atomic."""

import functools

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.errors import KernelShapeError, refuse
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, DeviceEpilog, Index, Shape
from typing_ext.core.promotion import promote
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector, constant, describe, format_of, option
from typing_ext.language.totals import (
    AXES,
    KINDS,
    Collected,
    Reduction,
    for_each_total,
    set_total,
    total_of,
)
from typing_ext.language.unroll import unroll
from typing_ext.memory.atomics import atomic_add, atomic_extreme
from typing_ext.memory.edges import within
from typing_ext.memory.operands import note_use
from typing_ext.memory.position import Position, as_tuple
from typing_ext.threads.combining import shared_slots
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.classes import vector

from .. import signatures
from ..reduce.block import block_reduce
from ..reduce.warp import block_size, thread_rank
from ..runtime.operations.tiling import WARP

_OPERATIONS: dict[str, DeviceFunction] = {
    "sum": inlined(lambda a, b: a + b),
    "max": inlined(lambda a, b: max(a, b)),
    "min": inlined(lambda a, b: min(a, b)),
}
_OF_LANES: dict[str, DeviceFunction] = {
    "sum": inlined(lambda v: v.sum()),
    "max": inlined(lambda v: v.max()),
    "min": inlined(lambda v: v.min()),
}


def shape_of_totals(shape: Shape, axis: int | None) -> Shape:
    """Return the shape that is left of a result's `shape` by a reduction over `axis`."""
    return {-1: shape[:-1] or (1,), -2: shape[:-2] + shape[-1:], None: (1,)}[axis]


@functools.cache
def _poster(reduction: Reduction) -> DeviceFunction:
    """Make `post(array, index, total)`, which merges the total of the run at `index` atomically."""
    kind, axis = reduction

    @specialised
    def place_of(index: types.BaseTuple) -> DeviceFunction:
        if axis == -2:
            return lambda index: index[:-2] + index[-1:]
        return (lambda index: index[:-1]) if axis and len(index) > 1 else lambda: as_tuple(0)

    def add(array: DeviceArray, index: Index, total: hints.Vector) -> None:
        atomic_add(array, place_of(index), total)

    def compare(array: DeviceArray, index: Index, total: hints.Vector) -> None:
        place = place_of(index)
        for lane in unroll(len(total)):
            atomic_extreme(array, place[:-1] + as_tuple(place[-1] + lane), total[lane], kind)

    return inlined(add if kind == "sum" else compare)


def _checked_formats(array: types.Type, v: types.Type, kind: str) -> tuple[Format, Format]:
    """Return the format of the totals, and the one in which lanes are combined first."""
    stored = format_of(array.dtype) if isinstance(array, types.Array) else None
    if stored is None or stored.real.bits < 32 or isinstance(array.dtype, Vector):
        raise refuse(
            f"reduce_into() takes an array of numbers of 32 bits or more, not {describe(array)}"
        )
    if not isinstance(v, Vector):
        raise refuse(f"reduce_into() takes a vector, not {describe(v)}")
    if (stored.part or v.format.part) and kind != "sum":
        raise refuse(f"complex numbers have no {kind}")
    if stored.is_integer and v.format.real.is_float:
        raise refuse(f"reduce_into() cannot put {v} into an array of {stored}")
    return stored, stored if stored.is_integer else promote(v.format, stored.real)


@called_as(signatures.reduce_into)
@specialised
def reduce_into(
    array: types.Type,
    at: types.Type,
    v: types.Type,
    operation: types.Type = "sum",
    axis: types.Type = None,
) -> DeviceFunction:
    """Merge the lanes of an epilog stage into the totals of their rows, their columns, or all.

    The totals include what the array held before. In devkit's operations, threads combine their
    lanes before any atomic, so the array is complete only when the operation is.

    Args:
        array: An operand with the result's shape less `axis`, or of shape (1,) if nothing is left.
            It holds numbers of 32 bits or more.
        at: The stage's position.
        v: A vector with as many lanes as the stage has. Those outside the result do not count.
        operation: "sum", "max" or "min". NaN wins.
        axis: -1 for a total of each row, -2 for one of each column, or None for a single one.

    Raises:
        KernelTypeError: An option is unknown or not constant, or the array cannot hold the totals.

    Example:
        @dk.epilog
        def squares_by_row(v, at, totals):
            dk.reduce_into(totals, at, v * v, "sum", axis=-1)
            return v
    """
    kind, along = option("operation", operation, KINDS), None
    if axis != types.none and (along := constant("axis", axis)) not in AXES:
        raise refuse(f"axis must be -1, -2 or None, not {along!r}")
    stored, wide = _checked_formats(array, v, kind)
    if not isinstance(at, Position) or at.count != v.count:
        raise refuse(f"reduce_into() takes the position of {v}, not {describe(at)}")
    if array.ndim != (rank := len(shape_of_totals((1,) * at.rank, along))):
        message = f"these totals of a {at.rank}-D result are {rank}-D, not {array.ndim}-D"
        raise refuse(message, KernelShapeError)
    note_use(array, str(reduction := Reduction(kind, along)))
    post, merge, neutral = _poster(reduction), _OPERATIONS[kind], reduction.neutral(wide)
    fold = inlined(lambda v: v) if along == -2 else _OF_LANES[kind]
    totals, dtype = vector(stored.dtype, v.count if along == -2 else 1), wide.dtype
    fill = wide.real.dtype.type(neutral)
    index_of = inlined((lambda at: at.index) if along else lambda at: as_tuple(0))

    @inlined
    def own(at: hints.Position, v: hints.Vector) -> hints.Vector:
        return totals(fold(within(v.astype(dtype), at, fill)))

    if isinstance(array, Collected) and array.reduction == reduction:
        return lambda array, at, v: set_total(array, merge(total_of(array), own(at, v)))
    return lambda array, at, v: post(array, index_of(at), own(at, v))


@inlined
def _among_lanes(total: hints.Vector, merge: DeviceFunction, near: int, far: int) -> hints.Vector:
    """Merge the totals of the lanes whose numbers differ in the bits from `near` up to `far`."""
    for level in unroll(5):
        if near <= 1 << level < far:
            total = merge(total, shuffle_xor(total, 1 << level))
    return total


def _steps(array: Collected) -> tuple[DeviceFunction, DeviceFunction]:
    return _OPERATIONS[array.reduction.kind], _poster(array.reduction)


@specialised
def _in_warp(
    array: Collected, index: types.Type, near: types.Type, far: types.Type
) -> DeviceFunction:
    merge, post = _steps(array)

    def flush(array: DeviceArray, index: Index, near: int, far: int) -> None:
        total = _among_lanes(total_of(array), merge, near, far)
        if cuda.laneid & far - near == 0:
            post(array, index, total)

    return flush


@specialised
def _in_block(array: Collected, index: types.Type) -> DeviceFunction:
    merge, post = _steps(array)

    def flush(array: DeviceArray, index: Index) -> None:
        total = block_reduce(total_of(array), merge)
        if thread_rank() == 0:
            post(array, index, total)

    return flush


@specialised
def _down_block(array: Collected, index: types.Type) -> DeviceFunction:
    merge, post = _steps(array)

    def flush(array: DeviceArray, index: Index) -> None:
        total = _among_lanes(total_of(array), merge, cuda.blockDim.x, WARP)
        slots, warp, lane = shared_slots(total, WARP), thread_rank() >> 5, cuda.laneid
        for turn in range(1, block_size() >> 5):  # The total passes down the warps.
            if warp == turn - 1:
                slots[lane] = total
            cuda.syncthreads()
            if warp == turn:
                total = merge(slots[lane], total)
        if warp == (block_size() >> 5) - 1 and lane < cuda.blockDim.x:
            post(array, index, total)

    return flush


@inlined
def flush_warp(
    epilog: DeviceEpilog, index: Index, width: int, height: int, ends_columns: bool
) -> None:
    """Post the totals of a warp, whose lanes form patches `width` runs wide and `height` high.

    Those of the columns, and of everything, go on until the call that `ends_columns`.
    """
    for_each_total(epilog, -1, _in_warp, (index, 1, width))
    if ends_columns:
        for_each_total(epilog, -2, _in_warp, (index, width, width * height))
        for_each_total(epilog, None, _in_warp, (index, 1, WARP))


@specialised
def _along_x(array: Collected, index: types.Type) -> DeviceFunction:
    def flush(array: DeviceArray, index: Index) -> None:
        if cuda.blockDim.x > WARP:
            _in_block(array, index)
        else:
            _in_warp(array, index, 1, cuda.blockDim.x)

    return flush


@inlined
def flush_row(epilog: DeviceEpilog, index: Index, is_last: bool = False) -> None:
    """Post the totals of the row that the threads along x share: a block, or part of a warp.

    If it `is_last`, the totals of everything go too.
    """
    for_each_total(epilog, -1, _along_x, (index,))
    if is_last:
        for_each_total(epilog, None, _along_x, (index,))


@inlined
def flush_block(epilog: DeviceEpilog, index: Index) -> None:
    """Post the totals of everything, and of columns, which at most a warp's width lie along x."""
    for_each_total(epilog, -2, _down_block, (index,))
    for_each_total(epilog, None, _in_block, (index,))
