"""`at.offset`: a position that has been moved, for stencils."""

from llvmlite import ir

from ..codegen.define import Operation, Plan, Value, attributes
from ..codegen.models import members, struct_of
from ..codegen.softfloat import I64
from ..compat import DataModelManager, models, register_model, types
from ..core.errors import refuse
from ..core.types import describe
from .position import Position, coordinates, position_attribute

_AXES = "planes", "rows", "columns"
_ATTRIBUTES = "row", "column", "batch", "index", "columns"


class Moved(types.Type):
    """The type of a moved position. It holds the position, then a step on each of three axes.

    The steps are kept apart because an operand is broadcast to the position before it is moved,
    and because a constant step tells how far a run is from an aligned one.
    """

    def __init__(self, origin: Position) -> None:
        self.origin, self.rank, self.count = origin, origin.rank, origin.count
        super().__init__(f"moved {origin}")


@register_model(Moved)
class MovedModel(models.StructModel):
    def __init__(self, manager: DataModelManager, moved: Moved) -> None:
        fields = [("origin", moved.origin), *((axis, types.int64) for axis in _AXES)]
        super().__init__(manager, moved, fields)


def origin_and_steps(at: Value) -> tuple[Value, list[ir.Value]]:
    """Return the position before any move, and its steps in planes, rows and columns."""
    if isinstance(at.type, Position):
        return at, [I64(0)] * len(_AXES)
    origin, *steps = members(at.builder, at.llvm)
    return at.beside(at.type.origin, origin), steps


def _offset(
    at: Position | Moved, rows: types.Type, columns: types.Type, planes: types.Type = 0
) -> Plan:
    for name, step in zip(_AXES, (planes, rows, columns), strict=True):
        if not isinstance(step, types.Integer):
            raise refuse(f"offset() takes an integer number of {name}, not {describe(step)}")

    def emit(at: Value, rows: Value, columns: Value, planes: Value) -> ir.Value:
        origin, steps = origin_and_steps(at)
        more = (step.cast(types.int64) for step in (planes, rows, columns))
        return struct_of(at.builder, [origin.llvm, *map(at.builder.add, steps, more)])

    return Plan(at if isinstance(at, Moved) else Moved(at), emit)


_OFFSET = Operation(_offset, is_method=True)
Position.methods.update(offset=_OFFSET)


def _destination(at: Value) -> Value:
    origin, steps = origin_and_steps(at)
    place = coordinates(origin)
    steps = ([I64(0)] * len(place) + steps)[-len(place) :]
    fields = [*map(at.builder.add, place, steps), members(at.builder, origin.llvm)[-1]]
    return at.beside(origin.type, struct_of(at.builder, fields))


@attributes(Moved)
def _attribute(at: Moved, name: str) -> Plan | Operation:
    if name == "offset":
        return _OFFSET
    if name not in _ATTRIBUTES:
        known = ", .".join([*_ATTRIBUTES, "offset"])
        raise refuse(f"a moved position has no attribute .{name}; it has .{known}")
    plan = position_attribute(at.origin, name)
    assert isinstance(plan, Plan)
    return Plan(plan.result, lambda at: plan.emit(_destination(at)))
