"""Functions of each lane that are written once for scalars and for vectors of any format."""

import functools
from collections.abc import Callable

from ..codegen.define import DeviceFunction, Plan, Value, device_function, inlined, plan_call
from ..codegen.registers import Registers
from ..compat import types
from ..core.errors import refuse
from ..core.formats import BOOL, FLOAT32, FLOAT64, INT64
from ..core.types import Vector, count_of, require_format, require_real
from .convert import convert
from .rearrange import plan_map


def pointwise(
    name: str, single: DeviceFunction, double: DeviceFunction | None = None
) -> Callable[[types.Type], Plan]:
    """Return the rule of a function from its bodies for a float32 vector and a float64 scalar.

    With no `double`, `single` must be exact, and serves vectors of every format.
    """
    vector_body, scalar_body = inlined(single), double and inlined(double)

    def rule(x: types.Type) -> Plan:
        given = require_real(name, x)
        if scalar_body is None:
            working = INT64 if given is BOOL else given
        else:
            working = FLOAT64 if given is FLOAT64 else FLOAT32
        inner = Vector(working, count_of(x))
        is_mapped = scalar_body is not None and working is FLOAT64
        call = plan_map(scalar_body, inner) if is_mapped else plan_call(vector_body, inner)
        format = given if given.is_float else working
        result = Vector(format, inner.count) if isinstance(x, Vector) else format.widened.scalar

        def emit(x: Value) -> Registers:
            computed = call.emit(x.beside(inner, convert(x.registers(), working)))
            return convert(x.beside(inner, computed).registers(), require_format(name, result))

        return Plan(result, emit)

    return rule


def pointwise_function(single: DeviceFunction) -> DeviceFunction:
    """Make a device function for float32 and narrower, from its body for float32 vectors."""
    name = single.__name__
    plan_for = pointwise(name, single, single)

    @functools.wraps(single)
    def rule(x: types.Type) -> Plan:
        if require_real(name, x) is FLOAT64:
            raise refuse(f"approx.{name} takes float32 or narrower; convert the float64 first")
        return plan_for(x)

    return device_function(rule)
