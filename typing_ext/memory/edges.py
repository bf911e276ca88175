"""Runs at the ends of a row, for devkit's own kernels."""

import numpy as np
from llvmlite import ir

from ..codegen.define import DeviceFunction, Plan, Value, device_function, specialised
from ..codegen.registers import Registers
from ..codegen.softfloat import I32, I64
from ..compat import types
from ..core.types import Vector, constant, lane_count
from ..vectors.arithmetic import operand
from ..vectors.masks import select
from .places import element_format, geometry, run_at
from .position import Position, coordinates, first_column, inside, make_position, row_length
from .regular import CheckedArray, RegularArray
from .transfer import branch


@specialised
def readable_column(
    array: types.Array, column: types.Integer, lanes: types.Integer
) -> DeviceFunction:
    """Return a column that is safe to `load`: past a regular array's edge, that of its last run.

    Clamping avoids a branch, and loads with no branch between them are all in flight at once.
    """
    if not isinstance(array, RegularArray):
        return lambda column: column
    return lambda array, column, lanes: min(np.uint32(column), np.uint32(array.shape[-1] - lanes))


@device_function
def load_runs(
    array: types.Array, index: types.Type, lanes: types.Type, step: types.Integer, count: types.Type
) -> Plan:
    """Return `count` runs of a row, `step` columns apart, whose loads are all in flight at once.

    Lanes past the end hold nothing of use.
    """
    run_type = Vector(element_format("load()", array, index), lane_count(lanes))
    result = types.UniTuple(run_type, constant("count", count))

    def emit(array: Value, index: Value, _: Value, step: Value, __: Value) -> ir.Value:
        builder, (*leading, column), loads = array.builder, coordinates(index), []
        width = I32 if isinstance(array.type, CheckedArray) else I64
        column, distance, length = (
            builder.trunc(n, width)
            for n in (column, step.cast(types.int64), geometry(array)[1][-1])
        )
        last = builder.and_(builder.sub(length, width(1)), width(-run_type.count))
        for _turn in range(len(result)):
            safe = builder.select(builder.icmp_unsigned("<", column, last), column, last)
            run = run_at(array, [*leading, builder.zext(safe, I64)], run_type.count)
            loads.append(run.start_load(Registers.zeros(builder, run.format, run.count)))
            column = builder.add(column, distance)
        runs = [array.beside(run_type, finish()).llvm for finish in loads]
        return array.context.make_tuple(builder, result, runs)

    return Plan(result, emit)


def _cut(v: Value, at: Value, fill: Value) -> Registers:
    builder, lanes, first, length = v.builder, v.registers(), first_column(at), row_length(at)

    def cut() -> list[ir.Value]:
        return select(inside(at), lanes, operand(fill, lanes.format, lanes.count)).words()

    ends = first, builder.add(first, I64(lanes.count - 1))
    is_whole = builder.and_(*(builder.icmp_unsigned("<", end, length) for end in ends))
    return lanes.holding(branch(builder, is_whole, lanes.words, cut))


@device_function
def within(v: Vector, at: Position, fill: types.Type) -> Plan:
    """Return `where(at.inside, v, fill)`, which costs a whole run one test."""
    return Plan(v, _cut)


@device_function
def trimmed(
    v: Vector,
    array: types.Array,
    column: types.Integer,
    length: types.Integer,
    fill: types.Type = 0,
) -> Plan:
    """Return `v`, a run that overlaps a row of `array`, with `fill` in the lanes outside it."""

    def emit(
        v: Value, array: Value, column: Value, length: Value, fill: Value
    ) -> ir.Value | Registers:
        if isinstance(array.type, RegularArray):
            return v.llvm
        return _cut(v, make_position(column, v.type.count, length.cast(types.int64)), fill)

    return Plan(v, emit)
