"""Comparisons, and choosing lanes by the masks that they give."""

import operator
from functools import partial

from llvmlite import ir

from ..codegen import integers
from ..codegen.define import Plan, Rule, Value, device_function, extend, following_fastmath
from ..codegen.instructions import COMPARISONS, INSTRUCTIONS, compare_floats
from ..codegen.registers import Registers, each
from ..codegen.softfloat import resize
from ..compat import types
from ..core import signatures
from ..core.errors import refuse
from ..core.formats import BOOL, FLOAT32, INTEGERS, Format
from ..core.promotion import promote
from ..core.signatures import called_as
from ..core.types import (
    Packed,
    Vector,
    common_count,
    describe,
    format_of,
    meet,
    require_format,
    shaped_like,
)
from .arithmetic import compute, operand
from .convert import convert


def _compare_floats(name: str, a: Registers, b: Registers) -> Registers:
    if (name, a.format) in INSTRUCTIONS:
        all_ones = each(INSTRUCTIONS[name, a.format], a, b, size=2, format=INTEGERS["uint", 16])
        return convert(all_ones, BOOL)
    a, b = convert(a, a.format.widened), convert(b, b.format.widened)
    return each(partial(compare_floats, COMPARISONS[name]), a, b, format=BOOL)


def _compare_integers(order: str, a: Registers, b: Registers) -> Registers:
    """Compare any two integer formats exactly, so that `uint8 lanes < 300` is true."""
    common = promote(a.format, b.format)
    wide = common.llvm if not common.is_float else ir.IntType(128)

    def emit(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        x, y = (resize(builder, v, wide, r.format.kind == "int") for v, r in ((x, a), (y, b)))
        return integers.compare(order, common.kind in ("int", "float"), builder, x, y)

    return each(emit, a, b, format=BOOL)


def comparison(name: str) -> Rule:
    order = COMPARISONS[name]

    def rule(a: types.Type, b: types.Type) -> Plan:
        format, count = meet(order, a, b)
        if format.part and order not in ("==", "!="):
            raise refuse(f"{order} is not defined on complex numbers")

        def emit(*values: Value) -> Registers:
            if format.part:
                both = _compare_floats(
                    name, *(operand(v, format, count).components() for v in values)
                )
                halves = (both.picked(range(first, 2 * count, 2)) for first in (0, 1))
                return compute("and" if order == "==" else "or", *halves)
            if require_format(order, a).is_float or require_format(order, b).is_float:
                return _compare_floats(name, *(operand(v, format, count) for v in values))
            return _compare_integers(order, *(v.registers().repeated(count) for v in values))

        return Plan(shaped_like(BOOL, a, b), emit)

    return rule


for _name in COMPARISONS:
    extend(getattr(operator, _name[:2]), Packed)(following_fastmath(comparison(_name)))


def _refuse_truth(v: Vector) -> Plan:
    raise refuse(f"{v} has no single truth value; use .any(), .all() or where()")


for _function in (bool, operator.truth, operator.not_):
    extend(_function, Vector)(_refuse_truth)


def select(mask: Registers, a: Registers, b: Registers) -> Registers:
    return each(lambda builder, x, y, chosen: builder.select(chosen, x, y), a, b, mask)


def _format_of_choice(mask: types.Type, a: types.Type, b: types.Type) -> Format:
    format, _ = meet("where", a, b)
    only_the_mask_is_a_vector = isinstance(mask, Vector) and not isinstance(
        shaped_like(format, a, b), Vector
    )
    # A float scalar may be a literal, and a literal must bring in no float64.
    return FLOAT32 if only_the_mask_is_a_vector and format.is_float else format


def plan_where(mask: types.Type, a: types.Type, b: types.Type) -> Plan:
    if format_of(mask) is not BOOL:
        raise refuse(f"where() takes the result of a comparison first, not {describe(mask)}")
    format, count = _format_of_choice(mask, a, b), common_count("where", mask, a, b)

    def emit(mask: Value, a: Value, b: Value) -> Registers:
        return select(
            operand(mask, BOOL, count), operand(a, format, count), operand(b, format, count)
        )

    return Plan(shaped_like(format, mask, a, b), emit)


@called_as(signatures.where)
@device_function
@following_fastmath
def where(mask: types.Type, a: types.Type, b: types.Type) -> Plan:
    """Take lanes from `a` where `mask` holds, and from `b` elsewhere. Each may be a scalar."""
    return plan_where(mask, a, b)
