"""What a stage's arrays become while it is differentiated: varied, or muted."""

import operator
from collections.abc import Callable

from llvmlite import ir

from ..codegen.define import (
    DIVERSIONS,
    Diverting,
    Plan,
    Value,
    add_diversion,
    attributes,
    extend,
    plan_call,
)
from ..codegen.models import struct_of
from ..codegen.registers import Registers
from ..codegen.softfloat import I64
from ..compat import DataModelManager, cgutils, cuda_target, models, register_model, types
from ..core.errors import refuse
from ..core.formats import BOOL, FLOAT32, INT64
from ..core.types import Vector, count_of
from ..memory.access import load, load_along, store
from ..memory.atomics import atomic_add
from ..memory.position import Position
from ..vectors.arithmetic import operand
from ..vectors.convert import convert
from ..vectors.duals import Dual, make_dual, primal_type
from ..vectors.masks import select
from .lanes import pick_lanes

ANY_READ = -1


class Wrapped(Diverting):
    """The type of an array in a wrapper, through which its extents show."""

    array: types.Type
    parts: tuple[types.Type, ...]


class Muted(Wrapped):
    """An array that the stage writes. The forward pass did that, so these writes do nothing."""

    def __init__(self, array: types.Type) -> None:
        self.array, self.parts = array, (array,)
        super().__init__(f"an array that the stage writes, of {array}")

    @property
    def key(self) -> types.Type:
        return self.array

    @property
    def mangling_args(self) -> tuple[str, list[types.Type]]:
        return "Muted", [self.array]


class Varied(Wrapped):
    """An array whose elements, as they are read, get a tangent.

    If `guide` is a vector, it is the tangent of each read at the stage's position. Otherwise it is
    an array of the elements' flat places, which each read goes through too. A *tally* of three
    integers then counts the elements read, says which of them varies, and gets that one's place.
    """

    def __init__(self, array: types.Type, guide: types.Type) -> None:
        self.array, self.guide = array, guide
        self.parts = array, guide, types.CPointer(types.int64)
        super().__init__(f"an array with a gradient, of {array}")

    @property
    def key(self) -> tuple[types.Type, ...]:
        return self.parts

    @property
    def mangling_args(self) -> tuple[str, list[types.Type]]:
        return "Varied", [self.array, self.guide]


class WrappedModel(models.StructModel):
    def __init__(self, manager: DataModelManager, kind: Wrapped) -> None:
        super().__init__(manager, kind, [(f"part{i}", t) for i, t in enumerate(kind.parts)])


for _kind in Muted, Varied:
    register_model(_kind)(WrappedModel)


def wrapped(kind: Wrapped, first: Value, *others: ir.Value) -> Value:
    return first.beside(kind, struct_of(first.builder, [first.llvm, *others]))


def _part(array: Value, place: int) -> Value:
    return array.beside(array.type.parts[place], array.builder.extract_value(array.llvm, place))


def new_tally(site: Value, chosen: ir.Value) -> list[ir.Value]:
    """Return pointers to a tally's integers, for a pass in which the `chosen` element varies."""
    first = cgutils.alloca_once(site.builder, I64, 3)
    fields = [site.builder.gep(first, [I64(i)]) for i in range(3)]
    for field, start in zip(fields, (I64(0), chosen, I64(-1)), strict=True):
        site.builder.store(start, field)
    return fields


def _tallied(array: Value, places: Registers) -> Registers:
    """Count the elements at `places`, and return which of them vary."""
    builder, tally = array.builder, _part(array, 2).llvm
    count, chosen, found = (builder.gep(tally, [I64(i)]) for i in range(3))
    wanted, marks = builder.load(chosen), []
    for place in convert(places, INT64).lanes():
        number = builder.load(count)
        is_it = builder.or_(
            *(builder.icmp_signed("==", wanted, n) for n in (number, I64(ANY_READ)))
        )
        marks.append(builder.and_(is_it, builder.icmp_signed(">=", place, I64(0))))
        builder.store(builder.select(marks[-1], place, builder.load(found)), found)
        builder.store(builder.add(number, I64(1)), count)
    return places.holding(marks, BOOL)


def _read(function: Callable[..., object], array: Wrapped, *rest: types.Type) -> Plan:
    """Plan any kind of read. Only `load` has a fill, as its third argument after the array."""
    if not isinstance(array, Varied) or any(isinstance(t, Dual) for t in rest):
        raise refuse(f"reading {array} has no derivative")
    plan, has_fill = plan_call(function, array.array, *rest), function is load
    result, is_seeded = Dual(plan.result), isinstance(array.guide, Vector)
    if is_seeded and not isinstance(rest[0], Position):
        raise refuse("this array's gradient was planned for reads at the stage's position")
    of_places = [types.literal(-1) if has_fill and i == 2 else t for i, t in enumerate(rest)]
    locate = None if is_seeded else plan_call(function, array.guide, *of_places)

    def emit(array: Value, *rest: Value) -> ir.Value:
        y, guide = array.beside(plan.result, plan.emit(_part(array, 0), *rest)), _part(array, 1)
        if locate:
            given = [
                v.beside(of_places[i], I64(-1)) if has_fill and i == 2 else v
                for i, v in enumerate(rest)
            ]
            places = array.beside(locate.result, locate.emit(guide, *given)).registers()
            return make_dual(result, y, convert(_tallied(array, places), FLOAT32)).llvm
        tangent = guide.registers()
        if has_fill and rest[-1].type != types.none:
            zeros = Registers.zeros(array.builder, tangent.format, tangent.count)
            tangent = select(operand(rest[-1], BOOL, count_of(plan.result)), tangent, zeros)
        return make_dual(result, y, tangent).llvm

    return Plan(result, emit)


def _plain_attribute(kind: types.Type, name: str) -> Plan:
    result = cuda_target.typing_context.resolve_getattr(kind, name)

    def emit(value: Value) -> ir.Value:
        getter = value.context.get_getattr(kind, name)
        return getter(value.context, value.builder, kind, value.llvm, name)

    return Plan(result, emit)


@attributes(Wrapped)
def _attribute(array: Wrapped, name: str) -> Plan:
    if name in ("shape", "size", "ndim", "dtype"):
        plan = _plain_attribute(array.array, name)
        return Plan(plan.result, lambda array: plan.emit(_part(array, 0)))
    if name != "flat" or not isinstance(array, Varied) or isinstance(array.guide, Vector):
        raise refuse(f".{name} of {array} has no derivative")
    plans = [_plain_attribute(kind, name) for kind in array.parts[:2]]

    def emit(array: Value) -> ir.Value:
        flat = (plan.emit(_part(array, place)) for place, plan in enumerate(plans))
        return struct_of(array.builder, [*flat, _part(array, 2).llvm])

    return Plan(Varied(*(plan.result for plan in plans)), emit)


def skipped_write(array: types.Type, *rest: types.Type) -> Plan:
    if not isinstance(array, Muted):
        raise refuse(f"a value that is written to {primal_type(array)} loses its derivative")
    return Plan(types.none)


def _getitem(source: types.Type, index: types.Type) -> Plan:
    return (
        pick_lanes(source, index)
        if isinstance(source, Dual)
        else _read(operator.getitem, source, index)
    )


add_diversion(load, lambda *given: _read(load, *given))
add_diversion(load_along, lambda *given: _read(load_along, *given))
for _write in store, atomic_add, operator.setitem:
    add_diversion(_write, skipped_write)
add_diversion(operator.getitem, extend(operator.getitem, (Dual, Wrapped))(_getitem))
extend(operator.setitem, Muted)(skipped_write)
_len_of_duals = DIVERSIONS[len]


@extend(len, Wrapped)
def _len(given: types.Type) -> Plan | None:
    if not isinstance(given, Wrapped):
        return _len_of_duals(given)
    plan = plan_call(len, given.array)
    return Plan(plan.result, lambda array: plan.emit(_part(array, 0)))


add_diversion(len, _len)
