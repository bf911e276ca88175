"""NumPy's names for the operators and functions of vectors and complex numbers."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..codegen.define import Plan, Rule, Value, extend, following_fastmath
from ..codegen.registers import Registers
from ..compat import types
from ..core.errors import refuse
from ..core.formats import BOOL, COMPLEX, FLOAT64, INT64
from ..core.types import Complex, Packed, Vector, common_count, meet, require_format, shaped_like
from .arithmetic import COMPLEX_RULES, compute, lanewise, operand
from .complex_math import is_nonzero
from .complex_scalars import LEFT_TO_NUMBA, beside_arrays
from .convert import convert
from .functions import RULES
from .masks import comparison, plan_where, select
from .members import conjugate, part

_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "lshift",
    "right_shift": "rshift",
    "maximum": "max",
    "minimum": "min",
}
_UNARY_OPERATORS = {"negative": "neg", "invert": "invert", "absolute": "abs"}
_COMPARISONS = {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "neu",
}
_SAME_NAMES = (
    "cbrt ceil copysign cos cosh degrees divmod exp exp2 expm1 fabs floor frexp hypot isfinite "
    "isinf isnan ldexp log log1p log2 log10 logaddexp logaddexp2 modf nextafter radians sin sinh "
    "signbit sqrt tan tanh trunc"
)
_OTHER_NAMES = {"deg2rad": "radians", "rad2deg": "degrees", "power": "pow"} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}


def _binary(name: str, numpy_name: str) -> Rule:
    return lambda x1, x2: lanewise(name, f"np.{numpy_name}", x1, x2)


def _unary(name: str, numpy_name: str) -> Rule:
    return lambda x: lanewise(name, f"np.{numpy_name}", x)


def _by_kind(on_integers: Callable[..., Registers], on_others: Rule) -> Rule:
    """Return a rule under which integers stay integers."""

    def rule(*operands: types.Type) -> Plan | None:
        format, count = meet("a ufunc", *operands)
        if not format.is_integer:
            return on_others(*operands)
        return Plan(
            shaped_like(format, *operands),
            lambda *values: on_integers(*(operand(value, format, count) for value in values)),
        )

    return rule


def _whole(like: Registers, number: int) -> Registers:
    return like.holding([like.format.llvm(number)] * like.count)


def _integer_sign(x: Registers) -> Registers:
    at_most_one = compute("min", x, _whole(x, 1))
    return compute("max", at_most_one, _whole(x, -1)) if x.format.kind == "int" else at_most_one


def _integer_fmod(x: Registers, y: Registers) -> Registers:
    """Return the remainder that has the dividend's sign, from the one that has the divisor's."""
    rest = compute("mod", x, y)
    if x.format.kind == "uint":
        return rest
    signs_differ = convert(compute("min", compute("xor", x, y), _whole(x, 0)), BOOL)
    return select(compute("and", signs_differ, convert(rest, BOOL)), compute("sub", rest, y), rest)


def _logical(name: str) -> Rule:
    def rule(*operands: types.Type) -> Plan:
        for given in operands:
            require_format("a logical function", given)
        count = common_count("a logical function", *operands)
        return Plan(
            shaped_like(BOOL, *operands),
            lambda *values: compute(
                name, *(is_nonzero(value.registers()).repeated(count) for value in values)
            ),
        )

    return (lambda x: rule(x)) if name == "invert" else lambda x1, x2: rule(x1, x2)


def _square(x: types.Type) -> Plan:
    plan = lanewise("mul", "np.square", x, x)
    return Plan(plan.result, lambda x: plan.emit(x, x))


def _integer_reciprocal(x: Registers) -> Registers:
    return select(convert(compute("sub", x, _integer_sign(x)), BOOL), _whole(x, 0), x)


def _reciprocal(x: types.Type) -> Plan:
    plan = lanewise("div", "np.reciprocal", types.float64, x)
    return Plan(plan.result, lambda x: plan.emit(x.beside(types.float64, FLOAT64.llvm(1)), x))


def _float_power(x1: types.Type, x2: types.Type) -> Plan:
    format = COMPLEX[FLOAT64] if meet("np.float_power", x1, x2)[0].part else FLOAT64
    wide = shaped_like(format, x1, x2)
    plan, count = RULES["pow"](wide, x2), common_count("", x1, x2)
    return Plan(plan.result, lambda x, y: plan.emit(x.beside(wide, operand(x, format, count)), y))


def _is_complex(x: types.Type) -> bool:
    return bool(require_format("", x).part)


def _unchanged(x: types.Type) -> Plan:
    return Plan(x, lambda x: x.llvm)


def _imaginary(val: Packed) -> Plan:
    if _is_complex(val):
        return part(val, 1)
    return Plan(val, lambda x: Registers.zeros(x.builder, val.format, val.count))


def _angle(z: types.Type, deg: types.Type = False) -> Plan:
    if require_format("np.angle", deg) not in (BOOL, INT64) or isinstance(deg, Vector):
        raise refuse("np.angle takes True or False for deg")
    radians = COMPLEX_RULES["phase"](z)

    def emit(z: Value, deg: Value) -> Registers:
        angle = z.beside(radians.result, radians.emit(z)).registers()
        factor = angle.holding([angle.format.llvm(180 / math.pi)] * angle.count)
        return select(operand(deg, BOOL, angle.count), compute("mul", angle, factor), angle)

    return Plan(radians.result, emit)


def _clip(a: types.Type, a_min: types.Type, a_max: types.Type) -> Plan:
    if a_min == types.none:
        below = lanewise("min", "np.clip", a, a_max)
        return Plan(below.result, lambda a, _, a_max: below.emit(a, a_max))
    if a_max == types.none:
        above = lanewise("max", "np.clip", a, a_min)
        return Plan(above.result, lambda a, a_min, _: above.emit(a, a_min))
    return RULES["clamp"](a, a_min, a_max)


def _round(a: types.Type) -> Plan | None:
    return COMPLEX_RULES["rint"](a) if _is_complex(a) else RULES["round"](a)


_RULES: dict[str, Rule] = {
    **{numpy: _binary(name, numpy) for numpy, name in _OPERATORS.items()},
    **{numpy: _unary(name, numpy) for numpy, name in _UNARY_OPERATORS.items()},
    **{numpy: comparison(name) for numpy, name in _COMPARISONS.items()},
    **{name: RULES[name] for name in _SAME_NAMES.split()},
    **{numpy: RULES[name] for numpy, name in _OTHER_NAMES.items()},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    **dict.fromkeys(("rint", "round", "around"), _round),
    "logical_not": _logical("invert"),
    "fmax": _by_kind(partial(compute, "max"), RULES["fmax"]),
    "fmin": _by_kind(partial(compute, "min"), RULES["fmin"]),
    "fmod": _by_kind(_integer_fmod, RULES["fmod"]),
    "sign": _by_kind(_integer_sign, RULES["sign"]),
    "positive": _unchanged,
    "square": _square,
    "reciprocal": _by_kind(_integer_reciprocal, _reciprocal),
    "clip": _clip,
    "float_power": _float_power,
    "conjugate": lambda x: conjugate(x) if _is_complex(x) else _unchanged(x),
    "real": lambda val: part(val, 0) if _is_complex(val) else _unchanged(val),
    "imag": _imaginary,
    "angle": _angle,
    "where": plan_where,
}

for _name, _rule in _RULES.items():
    _function = getattr(np, _name)
    if isinstance(_function, np.ufunc) and _name not in LEFT_TO_NUMBA:
        extend(_function, Complex)(partial(beside_arrays, _function))
    extend(_function, Vector if _name in LEFT_TO_NUMBA else Packed)(following_fastmath(_rule))
