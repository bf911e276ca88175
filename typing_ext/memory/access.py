"""`load` and `store`."""

from dataclasses import replace

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function, plan_call
from ..codegen.registers import Registers
from ..codegen.softfloat import I8, I64
from ..compat import cgutils, types
from ..core.errors import KernelShapeError, refuse
from ..core.formats import BOOL, SUPPORTED, UINT8, Format
from ..core.types import (
    Vector,
    common_count,
    constant,
    count_of,
    describe,
    format_of,
    lane_count,
    require_format,
)
from ..vectors.convert import convert
from .bundle import Bundle
from .operands import OperandArray, note_use
from .position import Position, coordinates, rank_of, row_length
from .regular import RegularArray
from .transfer import Run, branch


def element_format(what: str, array: types.Type, index: types.Type) -> Format:
    """Check the array and index of an access, and return the format of the array's elements."""
    if not isinstance(array, types.Array):
        raise refuse(f"{what} takes an array first, not {describe(array)}")
    format = format_of(array.dtype)
    if format is None or isinstance(array.dtype, Vector):
        raise refuse(f"{what} does not take an array of {array.dtype}; lanes are {SUPPORTED}")
    if isinstance(index, Position):
        if array.ndim > index.rank:
            name = array.slot if isinstance(array, OperandArray) else f"the array in {what}"
            message = f"{name} is {array.ndim}-D, and the result is only {index.rank}-D"
            raise refuse(message, KernelShapeError)
    elif rank_of(f"the index of {what}", index) != array.ndim:
        raise refuse(f"{what} needs {array.ndim} indices for this array, not {rank_of('', index)}")
    return format


def run_at(array: Value, place: list[ir.Value], count: int, broadcasts: bool = False) -> Run:
    """Return the run of `count` elements at `place`, whose last entries index the array."""
    builder, rank = array.builder, array.type.ndim
    fields = array.context.make_array(array.type)(array.context, builder, array.llvm)
    # Use the strides, never the layout letter: Numba types some strided arrays as contiguous.
    shape = cgutils.unpack_tuple(builder, fields.shape, rank) or [I64(1)]
    strides = cgutils.unpack_tuple(builder, fields.strides, rank) or [I64(0)]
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
    return Run(builder, stored, count, row, strides[-1], column, length, is_regular)


def to_memory(value: Value, format: Format, count: int) -> Registers:
    stored = convert(value.registers(), format, saturate=True)
    return convert(stored, UINT8 if format is BOOL else format).repeated(count)


def _unwatched(array: Value, index: Value) -> Value:
    """Return the array under a type that reports no access, if this one is at a position."""
    if not (isinstance(array.type, OperandArray) and isinstance(index.type, Position)):
        return array
    return array.beside(types.Array(array.type.dtype, array.type.ndim, "A"), array.llvm)


def _trusted(run: Run, array: Value, at: Value) -> Run:
    """Drop the run's checks if the host has already made them for this operand and position."""
    is_checked = isinstance(array.type, OperandArray) and getattr(at.type, "is_regular", False)
    return replace(run, is_regular=True, is_invariant=True) if is_checked else run


def _load_splat(run: Run, fill: Registers) -> Registers:
    return replace(run, count=1).load(fill.first(1)).repeated(fill.count)


@device_function
def load(
    array: types.Type, index: types.Type, lanes: types.Type = None, fill: types.Type = 0
) -> Plan:
    """Read `lanes` consecutive elements along the last axis; those outside the array read `fill`.

    In an epilog stage, `load(operand, at)` reads the lanes that match the stage's value.
    """
    if isinstance(array, Bundle):
        if fill != types.literal(0):
            raise refuse(f"load() from an {array} takes no fill")
        call = plan_call(array.loader, array, index, lanes)
        return Plan(call.result, lambda *values: call.emit(*values[:3]))
    format = element_format("load()", array, index)
    require_format("fill", fill)
    if isinstance(index, Position):
        if lanes != types.none and lane_count(lanes) != index.count:
            raise refuse(f"load() at a position reads its {index.count} lanes; leave the count out")
        note_use(array, "read")
        result = Vector(format.widened, index.count)
    else:
        result = Vector(format, lane_count(lanes))
    common_count("load() with fill", result, fill)

    def emit(array: Value, index: Value, _: Value, fill: Value) -> Registers:
        broadcasts = isinstance(index.type, Position)
        run = run_at(_unwatched(array, index), coordinates(index), result.count, broadcasts)
        run = _trusted(run, array, index)
        filler = to_memory(fill, format, result.count)
        if not broadcasts or run.is_invariant:
            return convert(run.load(filler), result.format)
        words = branch(
            run.builder,
            run.builder.icmp_signed("!=", run.length, I64(1)),
            lambda: run.load(filler).words(),
            lambda: _load_splat(replace(run, column=I64(0)), filler).words(),
        )
        return convert(filler.holding(words), result.format)

    return Plan(result, emit)


@device_function
def load_along(array: types.Type, at: Position, axis: types.Type) -> Plan:
    """Read the elements of a 1-D array that match the lanes at `at`, if it lies along `axis`."""
    format, along = element_format("load()", array, at), constant("axis", axis)
    if not -at.rank <= along < at.rank:
        raise refuse(f"axis {along} does not exist in a {at.rank}-D result", KernelShapeError)

    note_use(array, "along")

    def emit(array: Value, at: Value, _: Value) -> Registers:
        run = run_at(_unwatched(array, at), [coordinates(at)[along]], at.type.count)
        run = _trusted(run, array, at)
        zeros = Registers.zeros(run.builder, run.format, run.count)
        is_last = along % at.type.rank == at.type.rank - 1
        loaded = run.load(zeros) if is_last else _load_splat(run, zeros)
        return convert(convert(loaded, format), format.widened)

    return Plan(Vector(format.widened, at.count), emit)


@device_function
def store(array: types.Type, index: types.Type, v: types.Type) -> Plan:
    """Write the lanes of `v` along the last axis; those outside the array are dropped.

    Values round to nearest even, and saturate into FP8 and integers.
    """
    if isinstance(array, Bundle):
        return plan_call(array.storer, array, index, v)
    format = element_format("store()", array, index)
    require_format("store()", v)
    if not array.mutable:
        raise refuse("store() cannot write to a read-only array")
    count = count_of(v)
    if isinstance(index, Position):
        count = common_count("store() at a position", Vector(format, index.count), v)
    note_use(array, "written" if isinstance(index, Position) else "assigned")

    def emit(array: Value, index: Value, v: Value) -> None:
        run = run_at(_unwatched(array, index), coordinates(index), count)
        if isinstance(index.type, Position):
            limit = row_length(index)
            is_shorter = run.builder.icmp_unsigned("<", limit, run.length)
            run = replace(run, length=run.builder.select(is_shorter, limit, run.length))
        run.store(to_memory(v, format, count))

    return Plan(types.none, emit)
