"""Mathematical functions of each lane, under devkit's names and Python's own."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from llvmlite import ir

from ..codegen.define import DeviceFunction, Plan, Rule, Value, device_function, extend
from ..codegen.instructions import INSTRUCTIONS, libdevice
from ..codegen.registers import Registers, each
from ..compat import types
from ..core.errors import refuse
from ..core.formats import BOOL, FLOAT32, FLOAT64, Format
from ..core.types import Packed, Vector, meet, require_real, scalar_type, shaped_like
from .arithmetic import COMPLEX_RULES, compute, lanewise, operand
from .convert import convert
from .lanes import fold, format_of_sum

Emit = Callable[..., ir.Value]


def _through_float(
    name: str, emit: Emit, *operands: types.Type, result: Format | None = None
) -> Plan:
    """Plan a function in float32 or wider. Narrow floats round back; integers give float32."""
    format, count = meet(name, *operands)
    if format.part:
        if name not in COMPLEX_RULES:
            raise refuse(f"{name} is not defined on complex numbers")
        return COMPLEX_RULES[name](*operands)
    format = format if format.is_float else FLOAT32

    def run(*values: Value) -> Registers:
        args = [convert(operand(value, format, count), format.widened) for value in values]
        return convert(each(emit, *args, format=result), result or format)

    return Plan(shaped_like(result or format, *operands), run)


def _unary(name: str, emit: Emit, result: Format | None = None) -> Rule:
    return lambda x: _through_float(name, emit, x, result=result)


def _binary(name: str) -> Rule:
    return lambda x, y: _through_float(name, libdevice(name), x, y)


def _to_whole(name: str, function: str) -> Rule:
    def rule(x: types.Type) -> Plan:
        if require_real(name, x).is_float:
            return _through_float(name, libdevice(function), x)
        return Plan(types.unliteral(x), lambda x: x.llvm)

    return rule


def _power(x: types.Type, y: types.Type) -> Plan:
    format, exponent = meet("pow", x, y)[0], getattr(y, "literal_value", None)
    if exponent == 2 and format is not BOOL:
        square = lanewise("mul", "**", x, x)
        return Plan(square.result, lambda x, _: square.emit(x, x))
    if not format.is_integer:
        return _through_float("pow", libdevice("pow"), x, y)

    def emit(x: Value, y: Value) -> Registers:
        count = meet("pow", x.type, y.type)[1]
        return each(
            partial(_integer_power, format), operand(x, format, count), operand(y, format, count)
        )

    return Plan(shaped_like(format, x, y), emit)


def _integer_power(
    format: Format, builder: ir.IRBuilder, base: ir.Value, exponent: ir.Value
) -> ir.Value:
    """Raise to a power by squaring. The lanes wrap, and so does a negative exponent."""
    result = format.llvm(1)
    for bit in range(format.bits):
        is_set = builder.trunc(builder.lshr(exponent, format.llvm(bit)), BOOL.llvm)
        result, base = (
            builder.select(is_set, builder.mul(result, base), result),
            builder.mul(base, base),
        )
    return result


def _clamp(x: types.Type, low: types.Type, high: types.Type) -> Plan:
    format, count = meet("clamp", x, low, high)
    for given in (x, low, high):
        require_real("clamp", given)

    def emit(*values: Value) -> Registers:
        x, low, high = (operand(value, format, count) for value in values)
        return compute("min", compute("max", x, low), high)

    return Plan(shaped_like(format, x, low, high), emit)


def _dot(a: types.Type, b: types.Type) -> Plan:
    if not (isinstance(a, Vector) and isinstance(b, Vector)):
        raise refuse("dot() takes two vectors")
    given, count = meet("dot()", a, b)
    format = format_of_sum(given)
    wide = Vector(format, count)
    product = lanewise("mul", "dot()", wide, wide)

    def emit(*values: Value) -> Registers:
        a, b = (operand(value, format, count) for value in values)
        if format.part:
            return fold("add", product.emit(*(values[0].beside(wide, x) for x in (a, b))))
        first, *rest = ((a.picked([i]), b.picked([i])) for i in range(count))
        return reduce(
            lambda total, pair: compute("fma", *pair, total), rest, compute("mul", *first)
        )

    return Plan(scalar_type(format), emit)


def _beside_infinity(order: str) -> Emit:
    return lambda b, x: b.fcmp_ordered(order, libdevice("fabs")(b, x), x.type(math.inf))


_RULES: dict[str, Rule] = {
    **{
        n: _unary(n, libdevice(n))
        for n in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf")
    },
    **{name: _to_whole(name, name) for name in ("floor", "ceil", "trunc")},
    "round": _to_whole("round", "rint"),
    "isnan": _unary("isnan", lambda builder, x: builder.fcmp_unordered("uno", x, x), BOOL),
    "isinf": _unary("isinf", _beside_infinity("=="), BOOL),
    "isfinite": _unary("isfinite", _beside_infinity("<"), BOOL),
    "copysign": _binary("copysign"),
    "hypot": _binary("hypot"),
    "pow": _power,
    "clamp": _clamp,
    "dot": _dot,
}
_ONLY_IN_MATH = {name: _unary(name, libdevice(name)) for name in ("tanh", "fabs")}


_MEANINGS = {
    "rsqrt": "Return 1 / sqrt(x), of each lane or of a scalar.",
    "round": "Round to the nearest whole number, ties to even, in x's own type.",
    "pow": "Return x ** y, lane by lane. Integers wrap.",
    "clamp": "Return min(max(x, low), high), lane by lane. NaN stays NaN.",
    "dot": "Return the sum of two vectors' products, in float32 or wider. Nothing is conjugated.",
}


def _named(name: str, rule: Rule, meaning: str = "") -> DeviceFunction:
    rule.__name__ = rule.__qualname__ = name
    rule.__doc__ = meaning or f"Apply math.{name} to each lane or a scalar, in its own precision."
    return device_function(rule)


FUNCTIONS = {name: _named(name, rule, _MEANINGS.get(name, "")) for name, rule in _RULES.items()}
for _name, _rule in (_RULES | _ONLY_IN_MATH).items():
    if hasattr(math, _name):
        extend(getattr(math, _name), Vector)(_rule)
for _function in (pow, operator.pow, operator.ipow):
    extend(_function, Packed)(_power)
extend(round, Vector)(_RULES["round"])


def approximation(name: str) -> DeviceFunction:
    """Make the device function for one of the hardware's approximate instructions."""

    def rule(x: types.Type) -> Plan:
        if require_real(f"approx.{name}", x) is FLOAT64:
            raise refuse(f"approx.{name} takes float32 or narrower; convert the float64 first")
        return _through_float(name, INSTRUCTIONS[f"{name}_approx", FLOAT32], x)

    return _named(name, rule, f"Apply the hardware's approximate {name} to each lane or a scalar.")


normal_quantile = _named("normal_quantile", _unary("normcdfinv", libdevice("normcdfinv")))
