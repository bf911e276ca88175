"""Totals that a thread keeps in registers for its stages' reductions, between calls of an epilog.

A kernel calls `collecting(epilog, ...)` and runs that epilog. `reduce_into` then adds to the
thread's totals, and the kernel hands them on with `for_each_total`, so that few atomics are needed.
"""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ..codegen.define import Plan, Value, device_function, plan_call
from ..codegen.models import struct_of
from ..codegen.registers import Registers
from ..compat import cgutils, register_model, types
from ..core.formats import Format
from ..core.types import Vector, constant, lane_count, require_format
from ..memory.operands import OperandArray, OperandModel, Slot
from ..vectors.convert import convert
from .epilog import EpilogType

KINDS, AXES = ("sum", "max", "min"), (-1, -2, None)


class Reduction(NamedTuple):
    """A "sum", "max" or "min" over the result's axis -1 or -2, or over all of it."""

    kind: str
    axis: int | None

    def __str__(self) -> str:
        return f"{self.kind} over {self.axis}"

    def neutral(self, format: Format) -> float:
        if self.kind == "sum":
            return 0
        low, high = (-np.inf, np.inf) if format.is_float else (format.limits.min, format.limits.max)
        return low if self.kind == "max" else high


_REDUCTIONS = [Reduction(*pair) for pair in itertools.product(KINDS, AXES)]


def reductions_of(slot: Slot) -> list[Reduction]:
    return [reduction for reduction in _REDUCTIONS if str(reduction) in slot.uses]


class Collected(OperandArray):
    """An operand whose `parent` field, which kernels never use, points to a thread's total."""

    def __init__(self, operand: OperandArray, reduction: Reduction, lanes: int) -> None:
        self.reduction = reduction
        self.total = Vector(require_format("", operand.dtype), lanes if reduction.axis == -2 else 1)
        super().__init__(operand.dtype, operand.ndim, operand.slot, operand.fit)

    @property
    def key(self) -> tuple[object, ...]:
        return *super().key, self.reduction, self.total

    @property
    def mangling_args(self) -> tuple[str, list[object]]:
        name, fields = super().mangling_args
        return name, [*fields, _REDUCTIONS.index(self.reduction), self.total]


register_model(Collected)(OperandModel)


def _fields(array: Value) -> cgutils.Structure:
    return array.context.make_array(array.type)(array.context, array.builder, array.llvm)


def _pointer(array: Value) -> ir.Value:
    held = array.context.get_value_type(array.type.total)
    return array.builder.bitcast(_fields(array).parent, held.as_pointer())


def _clear(array: Value) -> None:
    total, real = array.type.total, array.type.total.format.real
    neutral = Registers(array.builder, real, 1, [real.llvm(array.type.reduction.neutral(real))])
    cleared = array.beside(total, convert(neutral, total.format).repeated(total.count))
    array.builder.store(cleared.llvm, _pointer(array))


@device_function
def collecting(epilog: EpilogType, lanes: types.Type, columns: types.Type = True) -> Plan:
    """Return the epilog with a total for each reduction. Those of `columns` are optional.

    The totals last only until the function that makes this call returns.
    """
    axes: Collection[int | None] = AXES if constant("columns", columns) else (-1, None)

    def collected(operand: types.Type) -> types.Type:
        found = reductions_of(operand.slot) if isinstance(operand, OperandArray) else []
        is_kept = len(found) == 1 and found[0].axis in axes
        return Collected(operand, found[0], lane_count(lanes)) if is_kept else operand

    result = EpilogType(epilog.stages, tuple(map(collected, epilog)))

    def with_total(operand: Value, kind: types.Type) -> ir.Value:
        if not isinstance(kind, Collected):
            return operand.llvm
        builder, fields = operand.builder, _fields(operand)
        total = cgutils.alloca_once(builder, operand.context.get_value_type(kind.total))
        fields.parent = builder.bitcast(total, fields.parent.type)
        _clear(operand.beside(kind, made := fields._getvalue()))
        return made

    def emit(epilog: Value, *_: Value) -> ir.Value:
        if result == epilog.type:
            return epilog.llvm
        return struct_of(epilog.builder, list(map(with_total, epilog.items(), result)))

    return Plan(result, emit)


@device_function
def total_of(array: Collected) -> Plan:
    return Plan(array.total, lambda array: array.builder.load(_pointer(array)))


@device_function
def set_total(array: Collected, total: Vector) -> Plan:
    def emit(array: Value, total: Value) -> None:
        array.builder.store(total.cast(array.type.total), _pointer(array))

    return Plan(types.none, emit)


@device_function
def for_each_total(
    epilog: EpilogType, axis: types.Type, function: types.Type, arguments: types.BaseTuple
) -> Plan:
    """Call `function(array, *arguments)` for each total over `axis`, and then start it afresh."""
    wanted = None if axis == types.none else constant("axis", axis)
    calls = {
        place: plan_call(function, operand, *arguments)
        for place, operand in enumerate(epilog)
        if isinstance(operand, Collected) and operand.reduction.axis == wanted
    }

    def emit(epilog: Value, _: Value, __: Value, arguments: Value) -> None:
        for place, call in calls.items():
            call.emit(array := epilog.items()[place], *arguments.items())
            _clear(array)

    return Plan(types.none, emit)
