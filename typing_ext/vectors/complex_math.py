"""The operators and the `cmath` functions of complex numbers. complex32 computes in float32."""

import cmath
from collections.abc import Callable
from functools import partial, wraps

from llvmlite import ir

from ..codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    extend,
    following_fastmath,
    specialised,
)
from ..codegen.registers import Registers, complex_part, make_complex
from ..compat import cgutils, types
from ..core import hints
from ..core.errors import refuse
from ..core.formats import BOOL, COMPLEX, FLOAT16, FLOAT32, INT64, Format
from ..core.promotion import promote
from ..core.types import (
    Complex,
    Packed,
    Vector,
    are_pairs,
    meet,
    require_format,
    require_real,
    shaped_like,
)
from . import complex_formulas as formulas
from .arithmetic import COMPLEX_RULES, fma, operand
from .convert import convert
from .formulas import Formula, Lanes, on_all_lanes, on_each_lane
from .functions import Planner, plan_tuple
from .masks import select
from .powers import by_squaring

_FUNCTIONS = "acos acosh asin asinh atan atanh cos cosh exp log log10 sin sinh sqrt tan tanh"
_NOT_IN_CMATH = "exp2 expm1 log1p log2 rint sign"
_ARITHMETIC = "product times_real real_times quotient over_real magnitude"  # written in place


def _meet_as_complex(what: str, *operands: types.Type) -> tuple[Format, int]:
    """Return the complex format and the lane count of an operation, even on real operands."""
    format, count = meet(what, *operands)
    if not format.part:
        format = promote(format if format.is_float else FLOAT32, COMPLEX[FLOAT16])
    return format, count


def _parts(value: Value, format: Format, count: int) -> list[Registers]:
    z = convert(operand(value, format, count), format.widened)
    return [complex_part(z, which) for which in (0, 1)]


def _evaluate(
    formula: Formula, results: list[Format], format: Format, count: int, *values: Value
) -> list[Registers]:
    """Call a formula on the real and imaginary parts of each operand."""
    parts = [part for value in values for part in _parts(value, format, count)]
    if formula.__name__ in _ARITHMETIC.split():
        return on_all_lanes(formula, *parts)
    return on_each_lane(formula, results, *parts)


def _complex_valued(formula: Formula, *operands: types.Type) -> Plan:
    format, count = _meet_as_complex(formula.__name__, *operands)

    def emit(*values: Value) -> Registers:
        parts = _evaluate(formula, [format.widened.real] * 2, format, count, *values)
        return convert(make_complex(*parts), format)

    return Plan(shaped_like(format, *operands), emit)


def _real_valued(formula: Formula, z: types.Type, result: Format | None = None) -> Plan:
    format, count = _meet_as_complex(formula.__name__, z)
    wanted = result or format.widened.real
    return Plan(shaped_like(wanted, z), lambda z: _evaluate(formula, [wanted], format, count, z)[0])


def _polar(z: types.Type) -> Plan:
    format, count = _meet_as_complex("polar", z)
    results = [format.widened.real] * 2
    return plan_tuple(results, [z], partial(_evaluate, formulas.polar, results, format, count))


def _rect(r: types.Type, phi: types.Type) -> Plan:
    for given in (r, phi):
        require_real("rect", given)
    format, count = _meet_as_complex("rect", r, phi)
    real = format.widened.real

    def emit(*values: Value) -> Registers:
        operands = (operand(value, real, count) for value in values)
        return convert(make_complex(*on_each_lane(formulas.rect, [real] * 2, *operands)), format)

    return Plan(shaped_like(format, r, phi), emit)


def _is_real(numba_type: types.Type) -> bool:
    return not require_format("", numba_type).part


def _multiply(a: types.Type, b: types.Type) -> Plan:
    by_real = formulas.real_times if _is_real(a) else formulas.times_real
    return _complex_valued(by_real if _is_real(a) or _is_real(b) else formulas.product, a, b)


def _times(a: Registers, b: Registers) -> Registers:
    return _apply(formulas.product, a, b)


def _apply(formula: Formula, *numbers: Registers) -> Registers:
    parts = (complex_part(z, which) for z in numbers for which in (0, 1))
    return make_complex(*on_each_lane(formula, [numbers[0].format.real] * 2, *parts))


def _power_by_a_loop(z: Registers, one: Registers, magnitude: ir.Value) -> Registers:
    """Raise to a power by squaring, for an unsigned exponent that is known only at run time."""
    builder, zero = z.builder, magnitude.type(0)

    def variable(start: Registers) -> tuple[Callable[[], Registers], Callable[[Registers], None]]:
        slots = [cgutils.alloca_once_value(builder, lane) for lane in start.lanes()]

        def write(new: Registers) -> None:
            for lane, slot in zip(new.lanes(), slots, strict=True):
                builder.store(lane, slot)

        return lambda: start.holding([builder.load(slot) for slot in slots]), write

    (result, set_result), (square, set_square) = variable(one), variable(z)
    bits = builder.sub(zero.type(64), builder.ctlz(magnitude, BOOL.llvm(0)))
    with cgutils.for_range(builder, bits) as loop:
        with builder.if_then(builder.trunc(builder.lshr(magnitude, loop.index), BOOL.llvm)):
            set_result(_times(result(), square()))
        set_square(_times(square(), square()))
    return result()


def _whole_power(z: types.Type, n: types.Type) -> Plan:
    """Plan z ** n by products, as Python does, so that small whole numbers come out exact.

    A negative power starts from 1 / z, so that a tiny result does not overflow on the way.
    """
    format, count = meet("**", z, n)

    def emit(z: Value, n: Value) -> Registers:
        builder, base = z.builder, convert(operand(z, format, count), format.widened)
        one = convert(Lanes(complex_part(base, 0)).like(1), base.format)
        if isinstance(n.type, types.IntegerLiteral):
            exponent = n.type.literal_value
            base = _apply(formulas.quotient, one, base) if exponent < 0 else base
            return convert(by_squaring(_times, base, abs(exponent)) if exponent else one, format)
        whole = operand(n, INT64, 1).lanes()[0]
        if n.type.signed:
            is_negative = builder.icmp_signed("<", whole, whole.type(0))
            mask = base.holding([is_negative] * count, BOOL)
            base = select(mask, _apply(formulas.quotient, one, base), base)
            whole = builder.select(is_negative, builder.neg(whole), whole)
        return convert(_power_by_a_loop(base, one, whole), format)

    return Plan(shaped_like(format, z, n), emit)


def _power(z: types.Type, w: types.Type) -> Plan:
    if isinstance(types.unliteral(w), types.Integer):
        return _whole_power(z, w)
    return _complex_valued(formulas.real_power if _is_real(w) else formulas.power, z, w)


def _log(z: types.Type, base: types.Type = None) -> Plan:
    if base in (None, types.none):
        plan = _complex_valued(formulas.log, z)
        return Plan(plan.result, lambda z, *_: plan.emit(z))
    return _complex_valued(formulas.log_in_base, z, base)


def _unary(name: str) -> Planner:
    return lambda z: _complex_valued(getattr(formulas, name), z)


def _test(name: str) -> Planner:
    return lambda z: _real_valued(getattr(formulas, name), z, BOOL)


def _taking_one_number(name: str, rule: Planner) -> Planner:
    """Convert an argument as a complex parameter would: a pair of floats is one number."""

    def parameter(given: types.Type) -> types.Type:
        if name == "rect" or not are_pairs(given, given):
            return given
        format = require_format(name, given)
        if format.part and (name == "exp" or not isinstance(given, Complex)):
            return given
        return Complex(COMPLEX[format.real].widened)

    @wraps(rule)
    def converting(*given: types.Type) -> Plan:
        wanted = [parameter(t) for t in given]
        plan = rule(*wanted)

        def emit(*values: Value) -> object:
            pairs = zip(values, wanted, strict=True)
            return plan.emit(*(v if v.type == t else v.beside(t, v.cast(t)) for v, t in pairs))

        return Plan(plan.result, emit)

    return converting


_IN_CMATH: dict[str, Planner] = {
    **{name: _unary(name) for name in _FUNCTIONS.split()},
    **{name: _test(name) for name in ("isnan", "isinf", "isfinite")},
    "log": _log,
    "phase": lambda z: _real_valued(formulas.phase, z),
    "polar": _polar,
    "rect": _rect,
}
for _name, _rule in _IN_CMATH.items():
    extend(getattr(cmath, _name), Packed)(following_fastmath(_taking_one_number(_name, _rule)))

COMPLEX_RULES.update(
    _IN_CMATH | {name: _unary(name) for name in _NOT_IN_CMATH.split()},
    mul=_multiply,
    div=lambda a, b: _complex_valued(
        formulas.over_real if _is_real(b) else formulas.quotient, a, b
    ),
    abs=lambda z: _real_valued(formulas.magnitude, z),
    pow=_power,
)


def is_nonzero(v: Registers) -> Registers:
    """Return the truth value of each lane, real or complex."""
    if not v.format.part:
        return convert(v, BOOL)
    real, imaginary = (Lanes(is_nonzero(complex_part(v, which))) for which in (0, 1))
    return (real | imaginary).registers


@extend(complex, Packed)
def _as_complex(real: types.Type, imag: types.Type = None) -> Plan:
    """Plan complex(z), which is Numba's complex128 for a number, or complex(re, im) of vectors."""
    if imag == types.none and isinstance(real, Complex):
        return Plan(types.complex128, lambda z, _: z.cast(types.complex128))
    given = [real] if imag == types.none else [real, imag]
    if len(given) == 2 and not all(map(_is_real, given)):
        raise refuse("complex() takes one complex operand, or two real ones")
    format, count = _meet_as_complex("complex()", *given)

    def emit(*values: Value) -> Registers:
        if len(given) == 1:
            return operand(values[0], format, count)
        return make_complex(*(operand(value, format.real, count) for value in values))

    return Plan(shaped_like(format, *given), emit)


@specialised
def multiply_add(a: Vector, b: Vector, c: Vector) -> DeviceFunction:
    """Return a * b + c for vectors of one type, real or complex, using fused multiply-adds."""
    if c.format.is_integer:
        return lambda a, b, c: a * b + c
    if not c.format.part:
        return lambda a, b, c: fma(a, b, c)

    def by_parts(a: hints.Vector, b: hints.Vector, c: hints.Vector) -> hints.Vector:
        real = fma(a.real, b.real, fma(-a.imag, b.imag, c.real))
        return c.dtype(real, fma(a.real, b.imag, fma(a.imag, b.real, c.imag)))

    return by_parts
