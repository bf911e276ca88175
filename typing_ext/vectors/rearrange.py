"""New vectors from the lanes or bits of others."""

from collections.abc import Callable, Sequence

from ..codegen.define import Plan, Value, device_function, extend_slicing, plan_call
from ..codegen.models import unpack
from ..codegen.registers import Registers, batched, concatenate, join, split
from ..codegen.softfloat import as_bits
from ..compat import (
    types,
)
from ..core import signatures
from ..core.errors import refuse
from ..core.formats import BOOL, Format
from ..core.promotion import common_format
from ..core.signatures import called_as
from ..core.types import (
    LANE_COUNTS,
    Vector,
    common_count,
    count_of,
    describe,
    named_format,
    require_format,
    scalar_type,
    shaped_like,
)
from .arithmetic import operand
from .convert import convert
from .lanes import is_lane, plan_slice, read_lanes
from .masks import select


def _vector_of(what: str, format: Format, count: int) -> Vector:
    if count not in LANE_COUNTS:
        raise refuse(f"{what} gives {count} lanes, and a vector has 1 to 32")
    return Vector(format, count)


def plan_pick(what: str, v: Vector, places: Sequence[int]) -> Plan:
    return Plan(_vector_of(what, v.format, len(places)), lambda v: v.registers().picked(places))


extend_slicing(Vector, plan_slice)


@called_as(signatures.concat)
@device_function
def concat(*pieces: types.Type) -> Plan:
    """Return one vector with the lanes of the given vectors and scalars, one after another.

    Args:
        *pieces: Two or more vectors and scalars.

    Raises:
        KernelTypeError: There are fewer than two pieces, or more lanes than a vector can hold.
    """
    formats = [(require_format("concat()", t), isinstance(t, Vector)) for t in pieces]
    if len(pieces) < 2:
        raise refuse("concat() takes two or more vectors or scalars")
    format = common_format(
        *([f for f, is_vector in formats if is_vector == x] for x in (True, False))
    )
    result = _vector_of("concat()", format, sum(map(count_of, pieces)))
    return Plan(
        result, lambda *values: concatenate(*(operand(v, format, count_of(v.type)) for v in values))
    )


def replace(v: Vector, index: types.Type, x: types.Type) -> Plan:
    require_format("replace()", x)
    if not isinstance(index, types.Integer) or isinstance(x, Vector):
        raise refuse(
            f"replace() takes a lane's index and a scalar, not {describe(index)} and {describe(x)}"
        )

    def emit(v: Value, index: Value, x: Value) -> Registers:
        old = v.registers()
        return select(
            old.holding(is_lane(index, old.count), BOOL), operand(x, old.format, old.count), old
        )

    return Plan(v, emit)


def reinterpret(v: Registers, format: Format) -> Registers:
    """Return the same bits as lanes of another format."""
    if v.format.part or format.part:
        parts = reinterpret(v.components() if v.format.part else v, format.real)
        return parts.as_complex() if format.part else parts
    builder = v.builder
    words = [as_bits(builder, word) for word in v.words()]
    if format.bits > words[0].type.width:
        words = [join(builder, two) for two in batched(words, 2)]
    if format.bits < 64 and words[0].type.width == 64:
        words = [half for word in words for half in split(builder, word, 2)]
    if format.bits >= 32:
        words = [builder.bitcast(word, format.llvm) for word in words]
    return Registers(builder, format, v.count * v.format.bits // format.bits, words)


def plan_bitcast(x: types.Type, dtype: types.Type) -> Plan:
    source, named = require_format("bitcast()", x), getattr(dtype, "instance", None)
    format = named.format if named else named_format(dtype)
    count, rest = divmod(count_of(x) * source.bits, format.bits)
    counts = (named.count,) if isinstance(named, Vector) else LANE_COUNTS
    if BOOL in (format, source) or rest or count not in counts:
        raise refuse(
            f"the bits of {describe(x)} do not make {named or f'1 to 32 lanes of {format}'}"
        )
    is_vector = count > 1 or isinstance(named, Vector) or x == Vector(source, 1)
    result = Vector(format, count) if is_vector else scalar_type(format)
    return Plan(result, lambda x, _: reinterpret(x.registers(), format))


@called_as(signatures.bitcast)
@device_function
def bitcast(x: types.Type, dtype: types.Type) -> Plan:
    """Return the bits of a scalar or vector as lanes of `dtype`, or a scalar if they make one.

    Args:
        x: The scalar or vector.
        dtype: The type of the result's lanes, such as `np.uint32`.

    Raises:
        KernelTypeError: The bits of `x` do not make a whole number of such lanes.
    """
    return plan_bitcast(x, dtype)


def plan_map(function: Callable[..., object] | types.Type, *operands: types.Type) -> Plan:
    """Plan a call of `function` on each lane. The plan's `emit` takes only the operands."""
    count = common_count("map_lanes()", *operands)
    call = plan_call(function, *(t.lane_type if isinstance(t, Vector) else t for t in operands))
    if isinstance(call.result, Vector):
        raise refuse(f"a function over lanes returns a scalar, not {call.result}")
    format = require_format("the result of a function over lanes", call.result)

    def lanes_of(v: Value) -> list[Value]:
        if not isinstance(v.type, Vector):
            return [v] * count
        return [v.beside(v.type.lane_type, lane) for lane in read_lanes(v.registers())]

    def emit(*values: Value) -> Registers:
        results = (call.emit(*lane) for lane in zip(*map(lanes_of, values), strict=True))
        return concatenate(*(unpack(values[0].builder, call.result, r) for r in results))

    return Plan(shaped_like(format, *operands), emit)


@called_as(signatures.map_lanes)
@device_function
def map_lanes(function: types.Type, *operands: types.Type) -> Plan:
    """Call a scalar function on each lane. Operands that are not vectors go to every call.

    Args:
        function: A device function, a lambda or a builtin that takes scalars.
        *operands: Its arguments, of which at least one is a vector.

    Returns:
        The vector of the function's results.

    Raises:
        KernelTypeError: No operand is a vector, or the vectors have different lane counts.
    """
    if not any(isinstance(t, Vector) for t in operands):
        raise refuse("map_lanes() takes a function, then at least one vector")
    plan = plan_map(function, *map(types.unliteral, operands))
    return Plan(plan.result, lambda _, *values: plan.emit(*values))


@device_function
def saturating(v: types.Type, dtype: types.Type) -> Plan:
    """Convert as `store` does: round to nearest even, and saturate into FP8 and integers."""
    format = named_format(dtype)
    return Plan(shaped_like(format, v), lambda v, _: convert(v.registers(), format, saturate=True))
