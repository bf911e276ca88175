"""Device functions for reductions and scans, whose results depend on a value's type."""

import operator

import numpy as np
from llvmlite import ir

from ..codegen.define import Plan, Value, device_function, plan_call
from ..compat import cgutils, types
from ..core.errors import refuse
from ..core.formats import BOOL, INT32, INT64, UINT32, Format
from ..core.types import Packed, Vector, format_of, require_format, shaped_like
from ..memory.operands import serial_numbers
from ..memory.transfer import SHARED_SPACE
from ..vectors.convert import convert
from .words import require_plain_data

_SUMS, _PRODUCTS = (operator.add, operator.iadd, np.add), (operator.mul, operator.imul, np.multiply)


def is_widened(value: types.Type, operation: types.Type) -> bool:
    """Return whether this is a sum or product of booleans, or of integers of under 64 bits."""
    format = format_of(value)
    is_short = format is not None and (format is BOOL or format.is_integer) and format.bits < 64
    return is_short and getattr(operation, "typing_key", None) in _SUMS + _PRODUCTS


def _converted(value: types.Type, format: Format | None) -> Plan:
    """Plan the conversion of a call's first argument. With no format it stays as it is."""
    if format is None:
        return Plan(types.unliteral(value), lambda value, *_: value.llvm)
    return Plan(shaped_like(format, value), lambda value, *_: convert(value.registers(), format))


@device_function
def accumulator(value: types.Type, operation: types.Type = None) -> Plan:
    """Return the value in the type in which the threads of one block combine it.

    A narrow float scalar becomes float32, because Numba computes those in C++. A block's sum of
    16-bit integers fits in 32 bits, which take half the shuffles of the final int64.
    """
    require_plain_data("a reduction or scan", value)
    format = format_of(value)
    if format and is_widened(value, operation):
        fits_a_word = format.bits <= 16 and operation.typing_key in _SUMS
        return _converted(value, INT32 if fits_a_word else INT64)
    if format and format.is_narrow_float and not isinstance(value, Packed):
        return _converted(value, format.widened)
    return _converted(value, None)


@device_function
def as_total(partial: types.Type, operation: types.Type) -> Plan:
    """Return combined `accumulator` values in the type that the caller gets."""
    return _converted(partial, INT64 if is_widened(partial, operation) else None)


@device_function
def in_words_of(partial: types.Type, value: types.Type) -> Plan:
    """Return an integer total wrapped into as many 32-bit words as `value` takes."""
    format = require_format("a sum or product", value)
    word = INT32 if format.kind == "int" else UINT32
    return _converted(partial, format if isinstance(value, Vector) else word)


@device_function
def cast_like(value: types.Type, like: types.Type) -> Plan:
    """Return `value` converted to the type of `like`, as an assignment would convert it."""
    return Plan(like, lambda value, _: value.cast(like))


@device_function
def combine(operation: types.Type, a: types.Type, b: types.Type) -> Plan:
    """Return operation(a, b) in a's type, which Numba would widen from int32, or by a literal."""
    if not isinstance(operation, types.Callable) or getattr(operation, "typing_key", None) is sum:
        raise refuse("the operation must be a function of two values, such as operator.add or max")
    plan = plan_call(operation, a, b)

    def emit(_: Value, a: Value, b: Value) -> ir.Value:
        if a.context.typing_context.can_convert(plan.result, a.type) is None:
            raise refuse(f"the operation takes two {a.type} and must return one, not {plan.result}")
        return a.beside(plan.result, plan.emit(a, b)).cast(a.type)

    return Plan(a, emit)


@device_function
def shared_slots(like: types.Type, count: types.IntegerLiteral) -> Plan:
    """Make a shared array of `count` values of any type, which `cuda.shared.array` cannot."""
    array_type = types.Array(like, 1, "C")

    def emit(like: Value, _: Value) -> ir.Value:
        context, builder, element = (
            like.context,
            like.builder,
            like.context.get_data_type(like.type),
        )
        storage, name = (
            ir.ArrayType(element, count.literal_value),
            f"devkit_slots{next(serial_numbers)}",
        )
        variable = cgutils.add_global_variable(builder.module, storage, name, SHARED_SPACE)
        variable.linkage = "internal"  # Numba may link one module in twice.
        variable.align, variable.initializer = 16, storage(ir.Undefined)
        array, size = (
            context.make_array(array_type)(context, builder),
            context.get_abi_sizeof(element),
        )
        context.populate_array(
            array,
            data=builder.addrspacecast(variable, element.as_pointer()),
            shape=[context.get_constant(types.intp, count.literal_value)],
            strides=[context.get_constant(types.intp, size)],
            itemsize=size,
            meminfo=None,
        )
        return array._getvalue()

    return Plan(array_type, emit)
