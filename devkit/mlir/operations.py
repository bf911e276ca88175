"""Planning one operation of a numba-cuda-mlir kernel, with numba-cuda's own typing."""

import functools
import math
import operator
from collections.abc import Callable
from typing import ParamSpec

from llvmlite import ir
from numba.core.errors import NumbaError

from typing_ext.codegen.define import Plan, Value, plan_call
from typing_ext.codegen.softfloat import I64
from typing_ext.compat import cuda_target, types
from typing_ext.compat.extensions import PlainFunction
from typing_ext.compat.kernels import compiling
from typing_ext.core.errors import refuse

Parameters = ParamSpec("Parameters")


def _planner(plan: Callable[Parameters, Plan]) -> Callable[Parameters, Plan]:
    """Decorate a function whose plans `emit` from a site and then the operands' values."""

    @functools.wraps(plan)
    def planned(*args: Parameters.args, **keywords: Parameters.kwargs) -> Plan:
        try:
            with compiling():
                return plan(*args, **keywords)
        except NumbaError as error:
            raise refuse(str(error)) from None

    return planned


@_planner
def call(callee: types.Type, given: tuple[types.Type, ...], names: tuple[str, ...] = ()) -> Plan:
    """Plan a call, whose last arguments have these `names`. The callee is the first operand."""
    positional = len(given) - len(names)
    keywords = dict(zip(names, given[positional:], strict=True))
    resolved = cuda_target.typing_context.resolve_function_type(
        callee, given[:positional], keywords
    )
    if resolved is None:
        raise refuse(f"{callee} cannot be called with ({', '.join(map(str, given))})")

    def emit(site: Value, receiver: Value, *values: Value) -> ir.Value:
        context, ordered = site.context, dict(enumerate(values[:positional]))
        if names:
            order = list(resolved.pysig.parameters)
            ordered |= {order.index(name): values[positional + i] for i, name in enumerate(names)}
        args = [
            ordered[place].cast(wanted) if place in ordered else constant_of(site, wanted)
            for place, wanted in enumerate(resolved.args)
        ]
        receivers = [] if resolved.recvr is None else [receiver.llvm]
        return context.get_function(callee, resolved)(site.builder, receivers + args)

    return Plan(resolved.return_type, emit)


@_planner
def builtin(function: Callable[..., object], given: tuple[types.Type, ...]) -> Plan:
    """Plan an operator, or an indexing."""
    callee = cuda_target.typing_context.resolve_value_type(function)
    plan = call(callee, given)
    return Plan(plan.result, lambda site, *values: plan.emit(site, site, *values))


@_planner
def lanes(vector: types.Type) -> Plan:
    """Plan the tuple of a vector's lanes."""
    places = [types.literal(lane) for lane in range(vector.count)]
    plans = [plan_call(operator.getitem, vector, place) for place in places]
    result = types.UniTuple(vector.lane_type, vector.count)

    def emit(site: Value, v: Value) -> ir.Value:
        indices = [site.beside(place, constant_of(site, place)) for place in places]
        items = [plan.emit(v, index) for plan, index in zip(plans, indices, strict=True)]
        return site.context.make_tuple(site.builder, result, items)

    return Plan(result, emit)


@_planner
def attribute(owner: types.Type, name: str) -> Plan:
    result = cuda_target.typing_context.resolve_getattr(owner, name)
    if result is None:
        raise refuse(f"{owner} has no attribute '{name}'")

    def emit(site: Value, value: Value) -> ir.Value:
        if isinstance(result, types.BoundFunction):
            return value.cast(result.this)
        return site.context.get_getattr(owner, name)(
            site.context, site.builder, owner, value.llvm, name
        )

    return Plan(result, emit)


def constant(numba_type: types.Type, value: object) -> Plan:
    def emit(site: Value) -> ir.Value:
        if is_static(numba_type):
            return constant_of(site, numba_type)
        return site.context.get_constant_generic(site.builder, numba_type, value)

    return Plan(numba_type, emit)


def array_at(array_type: types.Array, shape: tuple[int, ...]) -> Plan:
    """Plan a contiguous array on the memory that its one operand points to."""

    def emit(site: Value, pointer: Value) -> ir.Value:
        context, builder = site.context, site.builder
        size = context.get_abi_sizeof(context.get_data_type(array_type.dtype))
        strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        array = context.make_array(array_type)(context, builder)
        layout = {"shape": [*map(I64, shape)], "strides": [*map(I64, strides)], "itemsize": size}
        context.populate_array(array, data=pointer.llvm, meminfo=None, **layout)
        return array._getvalue()

    return Plan(array_type, emit)


def cast(target: types.Type) -> Plan:
    return Plan(target, lambda site, value: value.cast(target))


def is_static(numba_type: types.Type) -> bool:
    """Return whether a type says all about its value, as those of literals and functions do."""
    kinds = types.Literal, types.Dummy, types.DTypeSpec, PlainFunction
    return isinstance(numba_type, kinds) and not isinstance(numba_type, types.BoundFunction)


def constant_of(site: Value, numba_type: types.Type) -> ir.Value:
    """Return the value of a static type, or of a parameter's default."""
    context = site.context
    if isinstance(numba_type, (types.IntegerLiteral, types.BooleanLiteral, types.SliceLiteral)):
        return context.get_constant_generic(site.builder, numba_type, numba_type.literal_value)
    return context.get_constant_null(numba_type)
