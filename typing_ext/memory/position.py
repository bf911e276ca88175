"""`at`: where the lanes that an epilog stage sees lie in the result."""

from collections.abc import Callable
from typing import ClassVar

from llvmlite import ir

from ..codegen.define import Operation, Plan, Value, attributes, device_function
from ..codegen.models import members, struct_of
from ..codegen.registers import Registers
from ..codegen.softfloat import I1, I32, I64
from ..compat import DataModelManager, models, register_model, types
from ..core.errors import refuse
from ..core.formats import BOOL, INT64, INTEGERS, Format
from ..core.types import Vector, constant, describe, lane_count


class Position(types.Type):
    """The type of `at`. It holds the first lane's index on `rank` axes, then the row's length.

    `floor` is the least format that a built-in stage computes in. A position that `is_flat` counts
    along the whole result, so its lanes may lie in several rows, and a stage may not ask for them.
    """

    methods: ClassVar[dict[str, Operation]] = {}

    def __init__(
        self, rank: int, count: int, is_flat: bool = False, floor: Format | None = None
    ) -> None:
        self.rank, self.count, self.is_flat, self.floor = rank, count, is_flat, floor
        notes = ", flat" * is_flat + f", {floor}" * bool(floor)
        super().__init__(f"position({rank}d, {count} lanes{notes})")


@register_model(Position)
class PositionModel(models.StructModel):
    def __init__(self, manager: DataModelManager, position: Position) -> None:
        fields = [(f"field{i}", types.int64) for i in range(position.rank + 1)]
        super().__init__(manager, position, fields)


def rank_of(name: str, index: types.Type) -> int:
    """Return the number of axes of an index or shape."""
    items = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not items or not all(isinstance(item, types.Integer) for item in items):
        raise refuse(f"{name} must be an integer or a tuple of integers, not {describe(index)}")
    return len(items)


def coordinates(index: Value) -> list[ir.Value]:
    """Return the int64 coordinates of an integer, a tuple or a position."""
    if isinstance(index.type, Position):
        if index.type.is_flat:
            raise refuse("a flat position has no coordinates")
        return members(index.builder, index.llvm)[:-1]
    items = index.items() if isinstance(index.type, types.BaseTuple) else [index]
    return [item.cast(types.int64) for item in items]


def row_length(at: Value) -> ir.Value:
    return members(at.builder, at.llvm)[-1]


def first_column(at: Value) -> ir.Value:
    return members(at.builder, at.llvm)[-2]


def make_position(index: Value, count: int, length: ir.Value) -> Value:
    place = coordinates(index)
    return index.beside(Position(len(place), count), struct_of(index.builder, [*place, length]))


def _columns(at: Value) -> Registers:
    builder, first, count = at.builder, coordinates(at)[-1], at.type.count
    return Registers(builder, INT64, count, [builder.add(first, I64(i)) for i in range(count)])


def inside(at: Value) -> Registers:
    """Return which lanes lie in the row. They are bits of one word, so each takes one test."""
    builder, count, length, first = at.builder, at.type.count, row_length(at), first_column(at)

    def at_most_all(n: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_unsigned("<", n, I64(count)), n, I64(count))

    start = builder.select(builder.icmp_signed("<", first, I64(0)), I64(0), first)
    left = builder.select(
        builder.icmp_signed("<", start, length), builder.sub(length, start), I64(0)
    )
    ones = builder.sub(builder.shl(I64(1), at_most_all(left)), I64(1))
    bits = builder.trunc(builder.shl(ones, at_most_all(builder.sub(start, first))), I32)
    tests = (builder.and_(bits, I32(1 << lane)) for lane in range(count))
    return Registers(builder, BOOL, count, [builder.icmp_unsigned("!=", t, I32(0)) for t in tests])


def _indices(count: int) -> Plan:
    result = types.UniTuple(types.int64, count) if count else types.Tuple(())
    return Plan(
        result, lambda at: at.context.make_tuple(at.builder, result, coordinates(at)[:count])
    )


@attributes(Position)
def position_attribute(at: Position, name: str) -> Plan | Operation:
    plans: dict[str, Plan | Operation] = {
        "row": Plan(types.int64, lambda at: [I64(0), *coordinates(at)][-2]),
        "column": Plan(types.int64, lambda at: coordinates(at)[-1]),
        "batch": _indices(max(0, at.rank - 2)),
        "index": _indices(at.rank),
        "columns": Plan(Vector(INT64, at.count), _columns),
        "inside": Plan(Vector(BOOL, at.count), inside),
        **at.methods,
    }
    if name not in plans:
        raise refuse(f"a position has no attribute .{name}; it has .{', .'.join(plans)}")
    return plans[name]


def _index_plan(rank: int, compute: Callable[..., list[ir.Value]]) -> Plan:
    result = types.UniTuple(types.int64, rank)
    return Plan(result, lambda *v: v[0].context.make_tuple(v[0].builder, result, compute(*v)))


def _unravelled(builder: ir.IRBuilder, place: ir.Value, extents: list[ir.Value]) -> list[ir.Value]:
    index: list[ir.Value] = []
    for extent in extents[:0:-1]:
        index.insert(0, builder.urem(place, extent))
        place = builder.udiv(place, extent)
    return [place, *index]


@device_function
def grid_index(
    shape: types.Type, matrix: types.Integer, row: types.Integer, column: types.Integer
) -> Plan:
    """Return the index of an element in an array's `matrix`-th matrix, counted row-major."""
    rank = rank_of("shape", shape)

    def compute(shape: Value, *place: Value) -> list[ir.Value]:
        matrix, row, column = (value.cast(types.int64) for value in place)
        return [*_unravelled(shape.builder, matrix, coordinates(shape)[:-2]), row, column][-rank:]

    return _index_plan(rank, compute)


def lies_within(shape: Value, index: Value) -> ir.Value:
    builder, result = shape.builder, I1(1)
    for coordinate, extent in zip(coordinates(index), coordinates(shape), strict=True):
        result = builder.and_(result, builder.icmp_unsigned("<", coordinate, extent))
    return result


@device_function
def contains(shape: types.Type, index: types.Type) -> Plan:
    return Plan(types.boolean, lies_within)


@device_function
def as_tuple(index: types.Type) -> Plan:
    """Return an integer or a tuple of them as a tuple of int64."""
    return _indices(rank_of("index", index))


@device_function
def grid_place(shape: types.Type, index: types.Type) -> Plan:
    """Return an element's matrix, row and column, which reverses `grid_index`."""
    result = types.UniTuple(types.int64, 3)

    def emit(shape: Value, index: Value) -> ir.Value:
        builder, place, matrix = shape.builder, coordinates(index), I64(0)
        for coordinate, extent in zip(place[:-2], coordinates(shape), strict=False):
            matrix = builder.add(builder.mul(matrix, extent), coordinate)
        return shape.context.make_tuple(builder, result, [matrix, *[I64(0), *place][-2:]])

    return Plan(result, emit)


@device_function
def position(
    index: types.Type, lanes: types.Type, length: types.Integer, is_flat: types.Type = False
) -> Plan:
    """Return the position of the run at `index`, whose first lane is inside a row of `length`."""

    def emit(index: Value, _: Value, length: Value, __: Value) -> ir.Value:
        return make_position(index, lane_count(lanes), length.cast(types.int64)).llvm

    flat = bool(constant("is_flat", is_flat))
    return Plan(Position(rank_of("index", index), lane_count(lanes), flat), emit)


@device_function
def in_one_row(at: Position) -> Plan:
    """Return a flat position as an ordinary one, in the result seen as a single row."""
    return Plan(Position(at.rank, at.count), lambda at: at.llvm)


@device_function
def unravel(shape: types.Type, place: types.Integer) -> Plan:
    """Return the index of an array's `place`-th element, counted row-major."""

    def compute(shape: Value, place: Value) -> list[ir.Value]:
        return _unravelled(shape.builder, place.cast(types.int64), coordinates(shape))

    return _index_plan(rank_of("shape", shape), compute)


@device_function
def moved_by(index: types.Type, rows: types.Integer, columns: types.Integer) -> Plan:
    """Return an index of two or more axes, moved within its matrix."""

    def compute(index: Value, *steps: Value) -> list[ir.Value]:
        *batch, row, column = coordinates(index)
        down, across = (step.cast(types.int64) for step in steps)
        return [*batch, index.builder.add(row, down), index.builder.add(column, across)]

    return _index_plan(rank_of("index", index), compute)


@device_function
def broadcast_index(
    shape: types.Type, index: types.Type, row: types.Integer, column: types.Integer
) -> Plan:
    """Return the index of (row, column) in an array of `shape` that broadcasts over batches.

    The matrix is the one that broadcasts to the matrix of `index`.
    """

    def compute(shape: Value, index: Value, *place: Value) -> list[ir.Value]:
        builder = shape.builder
        pairs = zip(coordinates(shape)[-3::-1], coordinates(index)[-3::-1], strict=False)
        batch = [builder.select(builder.icmp_signed("==", n, I64(1)), I64(0), i) for n, i in pairs]
        return [*batch[::-1], *(x.cast(types.int64) for x in place)]

    return _index_plan(rank_of("shape", shape), compute)


@device_function
def index_lanes(index: types.Type) -> Plan:
    """Return an index as the first lanes of an int32x8, with zeros after it."""
    format = INTEGERS["int", 32]

    def emit(index: Value) -> Registers:
        lanes = [index.builder.trunc(x, format.llvm) for x in coordinates(index)]
        return Registers(index.builder, format, 8, (lanes + [format.llvm(0)] * 8)[:8])

    return Plan(Vector(format, 8), emit)
