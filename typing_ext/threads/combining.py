"""Device functions for reductions and scans, whose results depend on a value's type."""

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function, plan_call
from ..compat import cgutils, types
from ..core.errors import refuse
from ..core.types import Packed, format_of
from ..memory.operands import serial_numbers
from ..memory.transfer import SHARED_SPACE
from ..vectors.convert import convert
from .words import require_plain_data


@device_function
def accumulator(value: types.Type) -> Plan:
    """Return the value, but a narrow float scalar as float32: Numba computes those in C++."""
    require_plain_data("a reduction or scan", value)
    format = format_of(value)
    if format is None or isinstance(value, Packed) or not format.is_narrow_float:
        return Plan(types.unliteral(value), lambda value: value.llvm)
    return Plan(types.float32, lambda value: convert(value.registers(), format.widened))


@device_function
def cast_like(value: types.Type, like: types.Type) -> Plan:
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
