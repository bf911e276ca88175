"""Runs at the ends of a row, for devkit's own kernels."""

import numpy as np
from llvmlite import ir

from ..codegen.define import DeviceFunction, Plan, Value, device_function, specialised
from ..codegen.registers import Registers
from ..codegen.softfloat import I64
from ..compat import types
from ..core.types import Vector
from ..vectors.arithmetic import operand
from ..vectors.masks import select
from .places import run_at
from .position import coordinates, inside, make_position
from .regular import RegularArray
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
        builder, lanes = v.builder, v.registers()
        is_inside = inside(make_position(column, lanes.count, length.cast(types.int64)))

        def cut() -> list[ir.Value]:
            return select(is_inside, lanes, operand(fill, lanes.format, lanes.count)).words()

        first, *_, last = is_inside.lanes()
        return lanes.holding(branch(builder, builder.and_(first, last), lanes.words, cut))

    return Plan(v, emit)


@device_function
def misalignment(array: types.Array, index: types.Type, lanes: types.Integer) -> Plan:
    """Return by how many elements the row of `index` starts past a multiple of `lanes` of them."""

    def emit(array: Value, index: Value, lanes: Value) -> ir.Value:
        builder, run = array.builder, run_at(array, coordinates(index), 1)
        elements = builder.udiv(builder.ptrtoint(run.row, I64), I64(run.format.dtype.itemsize))
        return builder.urem(elements, lanes.cast(types.int64))

    return Plan(types.int64, emit)
