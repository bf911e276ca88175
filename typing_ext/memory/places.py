"""From an array, an index and a mask to the runs that an access touches."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llvmlite import ir

from ..codegen.define import Value
from ..codegen.softfloat import I8, I64
from ..compat import cgutils, types
from ..core.errors import KernelShapeError, refuse
from ..core.formats import BOOL, INT64, SUPPORTED, UINT8, Format
from ..core.types import Vector, adopted, common_count, describe, format_of, require_format
from ..vectors.convert import convert
from .boundaries import folded
from .moved import Moved
from .operands import OperandArray
from .position import Position, rank_of
from .ragged import RaggedRun
from .regular import RaggedArray, RegularArray
from .transfer import Run


def _parts(index: types.Type) -> list[types.Type]:
    return [adopted(part) for part in (index if isinstance(index, types.BaseTuple) else [index])]


def index_vectors(what: str, index: types.Type) -> list[Vector]:
    """Return the parts of an index that are vectors. With any, the access gathers or scatters."""
    vectors = [part for part in _parts(index) if isinstance(part, Vector)]
    for vector in vectors:
        if vector.format.kind not in ("int", "uint"):
            advice = "; give a mask as mask=" if vector.format is BOOL else ""
            raise refuse(f"the index of {what} must hold integers, not {vector}{advice}")
    common_count(f"the index of {what}", *vectors)
    return vectors


def element_format(what: str, array: types.Type, index: types.Type) -> Format:
    """Check the array and index of an access, and return the format of the array's elements."""
    if not isinstance(array, types.Array):
        raise refuse(f"{what} takes an array first, not {describe(array)}")
    format = format_of(array.dtype)
    if format is None or isinstance(array.dtype, Vector):
        raise refuse(f"{what} does not take an array of {array.dtype}; lanes are {SUPPORTED}")
    if isinstance(index, (Position, Moved)):
        if array.ndim > index.rank:
            name = array.slot if isinstance(array, OperandArray) else f"the array in {what}"
            message = f"{name} is {array.ndim}-D, and the result is only {index.rank}-D"
            raise refuse(message, KernelShapeError)
        return format
    if index_vectors(what, index):
        index = types.Tuple([types.int64 if isinstance(p, Vector) else p for p in _parts(index)])
    if (rank := rank_of(f"the index of {what}", index)) != array.ndim:
        raise refuse(f"{what} needs {array.ndim} indices for this array, not {rank}")
    return format


def check_mask(what: str, mask: types.Type, count: int) -> None:
    if mask != types.none and format_of(mask) is not BOOL:
        raise refuse(f"the mask of {what} is the result of a comparison, not {describe(mask)}")
    if isinstance(mask, Vector) and mask.count != count:
        raise refuse(f"{what} moves {count} lanes, and its mask has {mask.count}")


def mask_lanes(mask: Value, count: int) -> list[ir.Value]:
    """Return whether each lane takes part, or an empty list if there is no mask."""
    return [] if mask.type == types.none else mask.registers().repeated(count).lanes()


def geometry(array: Value) -> tuple[Any, list[ir.Value], list[ir.Value]]:
    """Return an array's fields, shape and strides. An array with no axes gets one."""
    builder, rank = array.builder, array.type.ndim
    fields = array.context.make_array(array.type)(array.context, builder, array.llvm)
    # Use the strides, never the layout letter: Numba types some strided arrays as contiguous.
    shape = cgutils.unpack_tuple(builder, fields.shape, rank) or [I64(1)]
    strides = cgutils.unpack_tuple(builder, fields.strides, rank) or [I64(0)]
    return fields, shape, strides


def run_at(
    array: Value,
    place: Sequence[ir.Value],
    count: int,
    broadcasts: bool = False,
    mask: Sequence[ir.Value] = (),
) -> Run:
    """Return the run of `count` elements at `place`, whose last entries index the array."""
    builder, (fields, shape, strides) = array.builder, geometry(array)
    *leading, column = place[-len(shape) :]
    offset, length = I64(0), shape[-1]
    for index, extent, stride in zip(leading, shape, strides, strict=False):
        if broadcasts:
            index = builder.select(builder.icmp_signed("==", extent, I64(1)), I64(0), index)
        offset = builder.add(offset, builder.mul(index, stride))
        length = builder.select(builder.icmp_unsigned("<", index, extent), length, I64(0))
    row = builder.gep(builder.bitcast(fields.data, I8.as_pointer()), [offset])
    format = require_format("", array.type.dtype)
    stored, is_regular = UINT8 if format is BOOL else format, isinstance(array.type, RegularArray)
    place_in_row = builder, stored, count, row, strides[-1], column, length, is_regular
    if not isinstance(array.type, RaggedArray):
        return Run(*place_in_row, mask=mask)
    start = builder.ptrtoint(fields.data, I64)
    reaches = (builder.mul(builder.sub(n, I64(1)), s) for n, s in zip(shape, strides, strict=True))
    end = functools.reduce(builder.add, reaches, builder.add(start, I64(stored.dtype.itemsize)))
    return RaggedRun(*place_in_row, mask=mask, span=(start, end))


def scattered_runs(array: Value, index: Value, mask: Value, mode: str = "constant") -> list[Run]:
    """Return a run of one element for each lane of an index that has vectors."""
    count, (_, shape, _) = index_vectors("", index.type)[0].count, geometry(array)
    parts = index.items() if isinstance(index.type, types.BaseTuple) else [index]
    axes = []
    for part, extent in zip(parts, shape, strict=True):
        given = convert(part.registers(), INT64).lanes()
        landed = [folded(array.builder, mode, i, extent)[0] for i in given]
        axes.append(landed * (count // len(landed)))
    chosen = mask_lanes(mask, count)
    places = enumerate(zip(*axes, strict=True))
    return [run_at(array, place, 1, mask=chosen[i : i + 1]) for i, place in places]


def lane_runs(array: Value, place: Sequence[ir.Value], run: Run, mode: str) -> list[Run]:
    """Return a run of one element for each lane of the run at `place`, where `mode` sends it."""
    builder, (_, shape, _) = array.builder, geometry(array)
    leading = [folded(builder, mode, *pair)[0] for pair in zip(place[:-1], shape, strict=False)]
    first = run_at(array, [*leading, I64(0)], 1)
    columns = folded(builder, mode, place[-1], shape[-1], run.count)
    return [replace(first, column=c, mask=run.mask[i : i + 1]) for i, c in enumerate(columns)]
