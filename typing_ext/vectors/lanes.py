"""Reading lanes, one at a time or folded together."""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir

from ..codegen.define import Plan, Value, extend
from ..codegen.models import pack, unpack
from ..codegen.registers import Registers, lanes_in_a_word
from ..compat import BaseContext, Signature, lowering_registry, signature, types
from ..core.errors import refuse
from ..core.formats import BOOL, INT64, INTEGERS, Format
from ..core.types import Vector, are_pairs, constant, describe, scalar_type
from .arithmetic import compute
from .convert import convert


def read_lanes(v: Registers) -> list[ir.Value]:
    """Return each lane as a Numba scalar, with narrow floats widened to float32."""
    wide = convert(v, v.format.widened)
    scalars = (Registers(v.builder, wide.format, 1, [lane]) for lane in wide.lanes())
    return [pack(scalar_type(wide.format), scalar) for scalar in scalars]


def is_lane(index: Value, count: int) -> list[ir.Value]:
    """Return for each lane whether `index` names it. Selecting by these avoids local memory."""
    builder, place = index.builder, index.cast(types.int64)
    # This is checked while lowering, since a loop's counter looks like a literal until then.
    if (
        isinstance(index.type, types.IntegerLiteral)
        and not -count <= index.type.literal_value < count
    ):
        raise refuse(f"a vector of {count} lanes has no lane {index.type.literal_value}")
    from_the_end = builder.add(place, place.type(count))
    place = builder.select(builder.icmp_signed("<", place, place.type(0)), from_the_end, place)
    return [builder.icmp_signed("==", place, place.type(i)) for i in range(count)]


def plan_slice(v: Vector, lanes: slice) -> Plan:
    places = range(v.count)[lanes] if lanes.step != 0 else ()
    if not places:
        raise refuse(f"this slice of {v} gives 0 lanes, and a vector has 1 to 32")
    return Plan(Vector(v.format, len(places)), lambda v, *_: v.registers().picked(places))


@extend(operator.getitem, Vector)
def _getitem(v: types.Type, index: types.Type) -> Plan:
    if not isinstance(v, Vector):
        raise refuse(f"{describe(v)} cannot be indexed by a vector; use load()")
    if isinstance(index, types.SliceType):
        return plan_slice(v, constant("each bound of a vector's slice", index))
    if not isinstance(index, types.Integer):
        raise refuse(f"a lane's index is an integer, not {describe(index)}")

    def emit(v: Value, index: Value) -> ir.Value:
        lanes = read_lanes(v.registers())
        result = lanes[0].type(None)
        for is_chosen, lane in zip(is_lane(index, len(lanes)), lanes, strict=True):
            result = v.builder.select(is_chosen, lane, result)
        return result

    return Plan(v.lane_type, emit)


@extend(operator.setitem, Vector)
def _setitem(target: types.Type, index: types.Type, value: types.Type) -> Plan | None:
    if isinstance(target, Vector):
        raise refuse("vectors are values, and a lane cannot be assigned; use v.replace(i, x)")
    element = getattr(target, "dtype", None)
    if isinstance(target, types.Array) and not (
        isinstance(element, Vector) or are_pairs(element, value)
    ):
        way = "view(array, type)" if isinstance(element, types.Record) else "store()"
        raise refuse(f"an element of a {element} array cannot hold a vector; use {way}")
    return None


@extend(len, Vector)
def _len(v: Vector) -> Plan:
    return Plan(types.IntegerLiteral(v.count), lambda _: INT64.llvm(v.count))


@lowering_registry.lower("getiter", Vector)
def _iterate(
    context: BaseContext, builder: ir.IRBuilder, resolved: Signature, args: Sequence[ir.Value]
) -> ir.Value:
    (vector,) = resolved.args
    as_tuple = types.UniTuple(vector.lane_type, vector.count)
    lanes = context.make_tuple(builder, as_tuple, read_lanes(unpack(builder, vector, args[0])))
    return context.get_function("getiter", signature(resolved.return_type, as_tuple))(
        builder, [lanes]
    )


def fold(name: str, v: Registers) -> Registers:
    """Combine the upper half of the lanes with the lower, until one is left.

    Of an odd number of lanes, the last joins the result of the others.
    """
    if v.count == 1:
        return v
    if v.count % 2:
        return compute(name, fold(name, v.first(v.count - 1)), v.picked([-1]))
    count = v.count // 2
    parts = v.grouped(lanes_in_a_word(v.format, count))
    middle = len(parts) // 2
    halves = (Registers(v.builder, v.format, count, p) for p in (parts[:middle], parts[middle:]))
    return fold(name, compute(name, *halves))


def _reduction(name: str, format_for: Callable[[Format], Format]) -> Callable[[Vector], Plan]:
    def rule(v: Vector) -> Plan:
        format = format_for(v.format)
        if format.part and name != "add":
            raise refuse(f"{name} is not defined on complex numbers")
        return Plan(
            scalar_type(format.widened),
            lambda v: convert(fold(name, convert(v.registers(), format)), format.widened),
        )

    return rule


def format_of_sum(format: Format) -> Format:
    if format.real.is_float:
        return format.widened
    return INTEGERS["uint" if format.kind == "uint" else "int", 64]


REDUCTIONS: dict[str, Callable[..., Plan]] = {
    "any": _reduction("or", lambda format: BOOL),
    "all": _reduction("and", lambda format: BOOL),
    "min": _reduction("min", lambda format: format),
    "max": _reduction("max", lambda format: format),
    "sum": _reduction("add", format_of_sum),
}


def _builtin_reduction(name: str) -> Callable[..., Plan | None]:
    return lambda *args: REDUCTIONS[name](*args) if len(args) == 1 else None


for _function in (any, all, min, max, sum):
    extend(_function, Vector)(_builtin_reduction(_function.__name__))
