"""Lane-wise arithmetic: operators, min, max, abs and fma."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir

from ..codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    extend,
    following_fastmath,
)
from ..codegen.instructions import INSTRUCTIONS
from ..codegen.integers import INTEGER_OPERATIONS
from ..codegen.registers import Registers, each, lanes_in_a_word
from ..codegen.relaxed import float_operation
from ..compat import types
from ..core import signatures
from ..core.errors import refuse
from ..core.formats import BOOL, FLOAT32, FLOAT64, Format
from ..core.signatures import called_as
from ..core.types import Packed, Vector, describe, format_of, meet, shaped_like
from .convert import convert
from .narrowing import warn_of_narrowed_accumulators

COMPLEX_RULES: dict[str, Callable[..., Plan]] = {}  # complex_math.py fills this in.
FLOAT_RULES: dict[str, Callable[..., Plan]] = {}  # functions.py adds // and % of floats.
# These are the builtins, under names that type checkers allow a vector and a scalar.
minimum: DeviceFunction = min
maximum: DeviceFunction = max
_MASK_OPERATIONS = ("and", "or", "xor", "invert", "min", "max")
_OPERATORS: dict[str, tuple[Any, ...]] = {
    "add": ("+", operator.add, operator.iadd),
    "sub": ("-", operator.sub, operator.isub),
    "mul": ("*", operator.mul, operator.imul),
    "div": ("/", operator.truediv, operator.itruediv),
    "floordiv": ("//", operator.floordiv, operator.ifloordiv),
    "mod": ("%", operator.mod, operator.imod),
    "and": ("&", operator.and_, operator.iand),
    "or": ("|", operator.or_, operator.ior),
    "xor": ("^", operator.xor, operator.ixor),
    "lshift": ("<<", operator.lshift, operator.ilshift),
    "rshift": (">>", operator.rshift, operator.irshift),
    "neg": ("-", operator.neg),
    "invert": ("~", operator.invert),
    "abs": ("abs", abs),
}


def compute(name: str, *operands: Registers) -> Registers:
    """Emit the operation `name` on operands of one format and lane count."""
    format = operands[0].format
    if format.part:  # Only operations that act on each part alone get here.
        return compute(name, *(z.components() for z in operands)).as_complex()
    if not format.is_float:
        return each(partial(INTEGER_OPERATIONS[name], format.kind == "int"), *operands)
    if format.is_narrow_float and name in ("neg", "abs"):
        packing = lanes_in_a_word(format, operands[0].count)
        signs = sum(1 << format.bits * (i + 1) - 1 for i in range(packing))
        change, mask = (ir.IRBuilder.xor, signs) if name == "neg" else (ir.IRBuilder.and_, ~signs)
        return each(lambda b, word: change(b, word, word.type(mask)), *operands, size=packing)
    emit = partial(float_operation, name, format)
    return each(emit, *operands, size=2 if format.is_narrow_float else 1)


def operand(value: Value, format: Format, count: int) -> Registers:
    """Convert an argument to the operation's format, and broadcast it to `count` lanes."""
    if isinstance(value.type, types.IntegerLiteral) and format.is_integer:
        literal = value.type.literal_value
        if not format.limits.min <= literal <= format.limits.max:
            raise refuse(f"{literal} does not fit in {format} lanes; convert with astype() first")
    return convert(value.registers(), format).repeated(count)


def lanewise(name: str, what: str, *operands: types.Type) -> Plan:
    """Plan the operation `name` on each lane. Error messages call it `what`."""
    format, count = meet(what, *operands)
    if format.part and name not in ("add", "sub", "neg"):
        if name not in COMPLEX_RULES:
            raise refuse(f"{what} is not defined on complex numbers")
        return COMPLEX_RULES[name](*operands)
    if name == "div" and not format.is_float:
        format = FLOAT64 if all(isinstance(t, Vector) for t in operands) else FLOAT32
    if format is BOOL and name not in _MASK_OPERATIONS:
        raise refuse(f"{what} is not defined on masks; use & | ^ ~, or convert with astype()")
    if format.is_float and name in FLOAT_RULES:
        return FLOAT_RULES[name](*operands)
    if format.is_float and (name, FLOAT32) not in INSTRUCTIONS:
        shown = " and ".join(str(format_of(t)) for t in operands)
        raise refuse(f"{what} needs integer lanes, and got {shown}")

    def emit(*values: Value) -> Registers:
        warn_of_narrowed_accumulators()
        args = [operand(value, format, count) for value in values]
        return (
            reduce(partial(compute, name), args) if name in ("min", "max") else compute(name, *args)
        )

    return Plan(shaped_like(format, *operands), emit)


def _rule(name: str, what: str) -> Callable[..., Plan]:
    return lambda *operands: lanewise(name, what, *operands)


def _extreme(name: str) -> Callable[..., Plan | None]:
    # With one argument, Python's min and max run across the lanes: see lanes.py.
    return lambda *operands: lanewise(name, name, *operands) if len(operands) > 1 else None


for _name, (_symbol, *_functions) in _OPERATORS.items():
    for _function in _functions:
        extend(_function, Packed)(following_fastmath(_rule(_name, _symbol)))
extend(min, Packed)(_extreme("min"))
extend(max, Packed)(_extreme("max"))
extend(operator.pos, Packed)(lambda v: Plan(v, lambda v: v.llvm))


@called_as(signatures.fma)
@device_function
@following_fastmath
def fma(a: types.Type, b: types.Type, c: types.Type) -> Plan:
    """Return a * b + c, rounded once.

    Each argument is a vector or a scalar, and a scalar goes to every lane.

    Raises:
        KernelTypeError: The vectors have different lane counts.
    """
    return lanewise("fma", "fma", a, b, c)


def _refuse_operator(what: str) -> Callable[..., Plan]:
    def rule(*operands: types.Type) -> Plan:
        raise refuse(f"{what} is not defined on {' and '.join(map(describe, operands))}")

    return rule


# Left to Numba, these would take a two-lane vector for a complex number.
for _function in (operator.matmul, operator.imatmul):
    extend(_function, Packed)(_refuse_operator(_function.__name__))
