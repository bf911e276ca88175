"""Mathematical functions of each lane, under devkit's names and Python's own."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from llvmlite import ir

from ..codegen.define import (
    DeviceFunction,
    Plan,
    Rule,
    Value,
    device_function,
    extend,
    following_fastmath,
)
from ..codegen.instructions import INSTRUCTIONS, libdevice
from ..codegen.models import pack
from ..codegen.registers import Registers, each
from ..codegen.relaxed import math_function
from ..codegen.softfloat import F32, I32, call
from ..compat import cgutils, types
from ..core.errors import refuse
from ..core.formats import BOOL, FLOAT32, FLOAT64, INT32, Format
from ..core.types import (
    Packed,
    Vector,
    common_count,
    describe,
    meet,
    require_format,
    require_real,
    scalar_type,
    shaped_like,
)
from . import real_formulas
from .arithmetic import COMPLEX_RULES, FLOAT_RULES, compute, lanewise, operand
from .convert import convert
from .formulas import Formula, on_each_lane
from .lanes import fold, format_of_sum
from .powers import float_power, integer_power

Emit = Callable[..., ir.Value]
Planner = Callable[..., Plan]  # a rule that never leaves its call to Numba


def _float_format(name: str, *operands: types.Type) -> tuple[Format, int]:
    """Return the format and lane count of a function of real operands. Integers give float32."""
    format, count = meet(name, *operands)
    if format.part:
        raise refuse(f"{name} is not defined on complex numbers")
    return format if format.is_float else FLOAT32, count


def _widened(value: Value, format: Format, count: int) -> Registers:
    return convert(operand(value, format, count), format.widened)


def _in_float(
    name: str, run: Callable[..., Registers], *operands: types.Type, result: Format | None = None
) -> Plan:
    """Plan a function of registers in float32 or wider. Narrow floats round back."""
    if meet(name, *operands)[0].part and name in COMPLEX_RULES:
        return COMPLEX_RULES[name](*operands)
    format, count = _float_format(name, *operands)

    def emit(*values: Value) -> Registers:
        return convert(run(*(_widened(value, format, count) for value in values)), result or format)

    return Plan(shaped_like(result or format, *operands), emit)


def _through_float(
    name: str, emit: Emit, *operands: types.Type, result: Format | None = None
) -> Plan:
    return _in_float(name, partial(each, emit, format=result), *operands, result=result)


def _unary(name: str, emit: Emit | None = None, result: Format | None = None) -> Planner:
    return lambda x: _through_float(name, emit or partial(math_function, name), x, result=result)


def _binary(name: str) -> Planner:
    return lambda x, y: _through_float(name, libdevice(name), x, y)


def _by_formula(formula: Formula, *operands: types.Type, result: Format | None = None) -> Plan:
    def run(*args: Registers) -> Registers:
        return on_each_lane(formula, [result or args[0].format], *args)[0]

    return _in_float(formula.__name__, run, *operands, result=result)


def _unary_formula(formula: Formula, result: Format | None = None) -> Planner:
    return lambda x: _by_formula(formula, x, result=result)


def _binary_formula(formula: Formula) -> Planner:
    return lambda x, y: _by_formula(formula, x, y)


def plan_tuple(
    formats: Sequence[Format],
    operands: Sequence[types.Type],
    run: Callable[..., Sequence[Registers]],
) -> Plan:
    """Plan a call with several results, which `run` gives and which are converted to `formats`."""
    items = [shaped_like(format, *operands) for format in formats]
    result = types.BaseTuple.from_types(items)

    def emit(*values: Value) -> ir.Value:
        results = zip(items, formats, run(*values), strict=True)
        packed = [pack(item, convert(lanes, format)) for item, format, lanes in results]
        return values[0].context.make_tuple(values[0].builder, result, packed)

    return Plan(result, emit)


def _modf(x: types.Type) -> Plan:
    format, count = _float_format("modf", x)
    both = partial(on_each_lane, real_formulas.modf, [format.widened] * 2)
    return plan_tuple([format] * 2, [x], lambda x: both(_widened(x, format, count)))


def _divmod(x: types.Type, y: types.Type) -> Plan:
    plans = [lanewise(name, "divmod", x, y) for name in ("floordiv", "mod")]
    formats = [require_format("divmod", plan.result) for plan in plans]
    return plan_tuple(formats, [x, y], lambda x, y: [plan.emit(x, y) for plan in plans])


def _frexp(x: types.Type) -> Plan:
    format, count = _float_format("frexp", x)

    def run(x: Value) -> list[Registers]:
        wide, builder = _widened(x, format, count), x.builder
        slot, fractions, exponents = cgutils.alloca_once(builder, I32), [], []
        for lane in wide.lanes():
            name = f"__nv_frexp{'f' * (lane.type == F32)}"
            fractions.append(call(builder, name, lane.type, lane, slot))
            exponents.append(builder.load(slot))
        return [wide.holding(fractions), wide.holding(exponents, INT32)]

    return plan_tuple([format, INT32], [x], run)


def _ldexp(x: types.Type, i: types.Type) -> Plan:
    if not require_format("ldexp", i).is_integer:
        raise refuse(f"ldexp takes an integer exponent, not {describe(i)}")
    # Beside a vector of exponents a float scalar may be a literal, which brings in no float64.
    format = _float_format("ldexp", *([x] if isinstance(x, Vector) else [x, i]))[0]
    count = common_count("ldexp", x, i)

    def emit(x: Value, i: Value) -> Registers:
        exponents = convert(i.registers(), INT32, saturate=True).repeated(count)
        return convert(each(libdevice("ldexp"), _widened(x, format, count), exponents), format)

    return Plan(shaped_like(format, x, i), emit)


def _nextafter(x: types.Type, y: types.Type) -> Plan:
    format, count = _float_format("nextafter", x, y)
    if not format.is_narrow_float:
        return _through_float("nextafter", libdevice("nextafter"), x, y)
    code, sign = format.llvm, 1 << format.bits - 1

    def step(
        builder: ir.IRBuilder, start: ir.Value, goal: ir.Value, a: ir.Value, b: ir.Value
    ) -> ir.Value:
        """Move by one code, as the codes of magnitudes count upward."""
        is_outward = builder.xor(
            builder.fcmp_ordered("<", a, b), builder.fcmp_ordered("<", a, F32(0))
        )
        moved = builder.add(start, builder.select(is_outward, code(1), code(-1)))
        least = builder.or_(builder.and_(goal, code(sign)), code(1))
        moved = builder.select(builder.fcmp_ordered("==", a, F32(0)), least, moved)
        moved = builder.select(builder.fcmp_ordered("==", a, b), goal, moved)
        return builder.select(builder.fcmp_unordered("uno", a, b), code(sign - 1), moved)

    def emit(x: Value, y: Value) -> Registers:
        codes = [operand(value, format, count) for value in (x, y)]
        return each(step, *codes, convert(codes[0], FLOAT32), convert(codes[1], FLOAT32))

    return Plan(shaped_like(format, x, y), emit)


def _log(x: types.Type, base: types.Type = None) -> Plan:
    if base == types.none:
        plan = _through_float("log", partial(math_function, "log"), x)
        return Plan(plan.result, lambda x, _: plan.emit(x))
    if meet("log", x, base)[0].part:
        return COMPLEX_RULES["log"](x, base)
    return _by_formula(real_formulas.log_in_base, x, base)


def _to_whole(name: str, function: str) -> Planner:
    def rule(x: types.Type) -> Plan:
        if require_real(name, x).is_float:
            return _through_float(name, libdevice(function), x)
        return Plan(types.unliteral(x), lambda x: x.llvm)

    return rule


def _power(x: types.Type, y: types.Type) -> Plan:
    (format, count), exponent = meet("pow", x, y), getattr(y, "literal_value", None)
    if exponent == 2 and format is not BOOL:
        square = lanewise("mul", "**", x, x)
        return Plan(square.result, lambda x, _: square.emit(x, x))
    if not format.is_integer:
        return _in_float("pow", partial(float_power, exponent), x, y)
    return Plan(
        shaped_like(format, x, y),
        lambda *values: integer_power(*(operand(value, format, count) for value in values)),
    )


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


_UNARY = (
    "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 fabs lgamma log10 "
    "log1p log2 rsqrt sin sinh sqrt tan tanh"
)
_BINARY = "atan2 copysign fmax fmin fmod hypot remainder"
RULES: dict[str, Planner] = {
    **{name: _unary(name) for name in _UNARY.split()},
    **{name: _binary(name) for name in _BINARY.split()},
    **{name: _to_whole(name, name) for name in ("floor", "ceil", "trunc")},
    **{n: _unary_formula(getattr(real_formulas, n)) for n in ("degrees", "radians", "sign")},
    **{n: _binary_formula(getattr(real_formulas, n)) for n in ("logaddexp", "logaddexp2")},
    "gamma": _unary("gamma", libdevice("tgamma")),
    "round": _to_whole("round", "rint"),
    "isnan": _unary("isnan", lambda builder, x: builder.fcmp_unordered("uno", x, x), BOOL),
    "isinf": _unary("isinf", _beside_infinity("=="), BOOL),
    "isfinite": _unary("isfinite", _beside_infinity("<"), BOOL),
    "signbit": _unary_formula(real_formulas.signbit, BOOL),
    "log": _unary("log"),
    "pow": _power,
    "modf": _modf,
    "divmod": _divmod,
    "frexp": _frexp,
    "ldexp": _ldexp,
    "nextafter": _nextafter,
    "clamp": _clamp,
    "dot": _dot,
}
FLOAT_RULES.update({n: _binary_formula(getattr(real_formulas, n)) for n in ("floordiv", "mod")})
_IN_DEVKIT = (
    "exp exp2 log log2 sqrt rsqrt sin cos erf floor ceil trunc round isnan isinf isfinite copysign "
    "hypot pow clamp dot"
)
_MEANINGS = {
    "rsqrt": "Return 1 / sqrt(x), of each lane or of a scalar.",
    "round": "Round to the nearest whole number, ties to even, in x's own type.",
    "pow": "Return x ** y, lane by lane. Integers wrap.",
    "clamp": "Return min(max(x, low), high), lane by lane. NaN stays NaN.",
    "dot": "Return the sum of two vectors' products, in float32 or wider. Nothing is conjugated.",
}


def _named(name: str, rule: Rule, meaning: str = "") -> DeviceFunction:
    rule.__name__ = rule.__qualname__ = name
    summary = meaning or f"Apply math.{name} to each lane or a scalar, in its own precision."
    rule.__doc__ = f"{summary}\n\nAn argument that is no number or vector raises KernelTypeError."
    return device_function(rule)


FUNCTIONS = {
    name: _named(name, following_fastmath(RULES[name]), _MEANINGS.get(name, ""))
    for name in _IN_DEVKIT.split()
}
for _name, _rule in (RULES | {"log": _log}).items():
    if hasattr(math, _name):
        extend(getattr(math, _name), Vector)(following_fastmath(_rule))
for _function in (pow, operator.pow, operator.ipow):
    extend(_function, Packed)(following_fastmath(_power))
extend(divmod, Packed)(following_fastmath(_divmod))
extend(round, Vector)(following_fastmath(RULES["round"]))


def approximation(name: str) -> DeviceFunction:
    """Make the device function for one of the hardware's approximate instructions."""

    def rule(x: types.Type) -> Plan:
        if require_real(f"approx.{name}", x) is FLOAT64:
            raise refuse(f"approx.{name} takes float32 or narrower; convert the float64 first")
        return _through_float(name, INSTRUCTIONS[f"{name}_approx", FLOAT32], x)

    return _named(name, rule, f"Apply the hardware's approximate {name} to each lane or a scalar.")


normal_quantile = _named("normal_quantile", _unary("normcdfinv", libdevice("normcdfinv")))
