"""Reading lanes, and the attributes and methods of a vector."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from .arithmetic import compute
from .compat import lowering_registry, signature, types
from .construct import VectorClassType
from .convert import convert
from .define import Operation, Plan, Value, attributes, device_function, extend, plan_call
from .errors import refuse
from .formats import BOOL, INT64, INTEGERS, Format
from .models import unpack
from .registers import Registers, batched, join, lanes_in_a_word, split
from .softfloat import as_bits
from .types import (
    LANE_COUNTS,
    Vector,
    count_of,
    describe,
    named_format,
    require_format,
    shaped_like,
)


def read_lanes(v: Registers) -> list[ir.Value]:
    return convert(v, v.format.widened).lanes()


def _lane(v: Value, index: int) -> ir.Value:
    if not -v.type.count <= index < v.type.count:
        raise refuse(f"{v.type} has no lane {index}")
    return read_lanes(v.registers())[index]


@extend(operator.getitem, Vector)
def _getitem(v: Any, index: Any) -> Plan:
    if not isinstance(v, Vector):
        raise refuse(f"{describe(v)} cannot be indexed by a vector; use load()")
    if not isinstance(index, types.Integer):
        raise refuse(f"a lane's index is an integer, not {describe(index)}")

    def emit(v: Value, index: Value) -> ir.Value:
        # Checked here, as a loop's counter looks like a literal until typing has finished.
        if isinstance(index.type, types.IntegerLiteral):
            return _lane(v, index.type.literal_value)
        # A chain of selects keeps the lanes in registers, where indexing would spill them.
        builder, place, lanes = v.builder, index.cast(types.int64), read_lanes(v.registers())
        from_the_end = builder.add(place, place.type(len(lanes)))
        place = builder.select(builder.icmp_signed("<", place, place.type(0)), from_the_end, place)
        result = lanes[0].type(0)
        for i, lane in enumerate(lanes):
            result = builder.select(builder.icmp_signed("==", place, place.type(i)), lane, result)
        return result

    return Plan(v.lane_type, emit)


@extend(operator.setitem, Vector)
def _setitem(target: Any, index: Any, value: Any) -> Plan | None:
    if isinstance(target, Vector):
        raise refuse("vectors are values, and a lane cannot be assigned; build a new vector")
    if isinstance(target, types.Array) and not isinstance(target.dtype, Vector):
        raise refuse(f"an element of a {target.dtype} array cannot hold a vector; use store()")
    return None


@extend(len, Vector)
def _len(v: Vector) -> Plan:
    return Plan(types.IntegerLiteral(v.count), lambda _: INT64.llvm(v.count))


@lowering_registry.lower("getiter", Vector)
def _iterate(context: Any, builder: ir.IRBuilder, resolved: Any, args: Any) -> ir.Value:
    (vector,) = resolved.args
    as_tuple = types.UniTuple(vector.lane_type, vector.count)
    lanes = context.make_tuple(builder, as_tuple, read_lanes(unpack(builder, vector, args[0])))
    return context.get_function("getiter", signature(resolved.return_type, as_tuple))(
        builder, [lanes]
    )


def fold(name: str, v: Registers) -> Registers:
    """Combine the upper half of the lanes with the lower, until one is left."""
    while v.count > 1:
        count = v.count // 2
        parts = v.grouped(lanes_in_a_word(v.format, count))
        middle = len(parts) // 2
        halves = (
            Registers(v.builder, v.format, count, p) for p in (parts[:middle], parts[middle:])
        )
        v = compute(name, *halves)
    return v


def _reduction(name: str, format_for: Callable[[Format], Format]) -> Callable[[Vector], Plan]:
    def rule(v: Vector) -> Plan:
        format = format_for(v.format)
        return Plan(
            format.widened.scalar,
            lambda v: convert(fold(name, convert(v.registers(), format)), format.widened),
        )

    return rule


def _format_of_sum(format: Format) -> Format:
    if format.is_float:
        return format.widened
    return INTEGERS["uint" if format.kind == "uint" else "int", 64]


_REDUCTIONS: dict[str, Callable[..., Plan]] = {
    "any": _reduction("or", lambda format: BOOL),
    "all": _reduction("and", lambda format: BOOL),
    "min": _reduction("min", lambda format: format),
    "max": _reduction("max", lambda format: format),
    "sum": _reduction("add", _format_of_sum),
}


def _builtin_reduction(name: str) -> Callable[..., Plan | None]:
    return lambda *args: _REDUCTIONS[name](*args) if len(args) == 1 else None


for _function in (any, all, min, max, sum):
    extend(_function, Vector)(_builtin_reduction(_function.__name__))


def _astype(v: Vector, dtype: Any) -> Plan:
    if isinstance(dtype, VectorClassType) and dtype.vector.count == v.count:
        format = dtype.vector.format
    else:
        format = named_format(dtype)
    return Plan(Vector(format, v.count), lambda v, _: convert(v.registers(), format))


def reinterpret(v: Registers, format: Format) -> Registers:
    """The same bits as lanes of another format."""
    builder = v.builder
    words = [as_bits(builder, word) for word in v.words()]
    if format.bits > words[0].type.width:
        words = [join(builder, two) for two in batched(words, 2)]
    if format.bits < 64 and words[0].type.width == 64:
        words = [half for word in words for half in split(builder, word, 2)]
    if format.bits >= 32:
        words = [builder.bitcast(word, format.llvm) for word in words]
    return Registers(builder, format, v.count * v.format.bits // format.bits, words)


def _bitcast(x: Any, dtype: Any) -> Plan:
    source, format = require_format("bitcast()", x), named_format(dtype)
    count, rest = divmod(count_of(x) * source.bits, format.bits)
    if BOOL in (format, source) or rest or count not in (1, *LANE_COUNTS):
        raise refuse(f"the bits of {describe(x)} do not make 1 to 32 lanes of {format}")
    result = Vector(format, count) if count > 1 else format.scalar
    return Plan(result, lambda x, _: reinterpret(x.registers(), format))


@device_function
def bitcast(x: Any, dtype: Any) -> Plan:
    """The bits of a scalar or vector as lanes of `dtype`: a scalar if they make one."""
    return _bitcast(x, dtype)


def map_lanes(function: Any, v: Vector) -> Plan:
    """A scalar device function on each lane."""
    call = plan_call(function, v.lane_type)
    format = require_format("a function over lanes", call.result)

    def emit(v: Value) -> Registers:
        source = v.registers()
        results = [call.emit(v.beside(v.type.lane_type, lane)) for lane in read_lanes(source)]
        return source.holding([unpack(v.builder, call.result, r).parts[0] for r in results], format)

    return Plan(shaped_like(format, v), emit)


_METHODS = {
    name: Operation(rule, is_method=True)
    for name, rule in (_REDUCTIONS | {"astype": _astype, "view": _bitcast}).items()
}
_NAMED_LANES = {"x": 0, "y": 1, "z": 2, "w": 3}


@attributes(Vector)
def _attribute(v: Vector, name: str) -> Any:
    if name in _NAMED_LANES:
        if _NAMED_LANES[name] >= v.count:
            raise refuse(f"{v} has no lane .{name}")
        return Plan(v.lane_type, lambda v: _lane(v, _NAMED_LANES[name]))
    if name == "dtype":
        return Plan(VectorClassType(v))
    if name == "real_dtype":
        return Plan(types.DType(v.format.scalar))
    if name not in _METHODS:
        raise refuse(f"{v} has no attribute .{name}")
    return _METHODS[name]
