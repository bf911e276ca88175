"""The type of a chain of stages, and calling one inside a kernel."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from llvmlite import ir

from ..codegen.define import Callee, Operation, Plan, Value, inlined, plan_call
from ..codegen.models import struct_of
from ..codegen.registers import Registers
from ..codegen.softfloat import F64, I64
from ..compat import (
    BaseContext,
    CUDADispatcher,
    DataModelManager,
    lowering_registry,
    models,
    register_model,
    types,
)
from ..compat.kernels import compiling
from ..core.errors import refuse
from ..core.formats import FLOAT32, FLOAT64, INT64, Format
from ..core.promotion import holds, promote
from ..core.types import Vector, describe
from ..memory.bundle import Parts
from ..memory.operands import PYTHON_FLOAT, OperandArray, Slot, serial_numbers
from ..memory.position import Position, coordinates, inside, lies_within, make_position, rank_of
from ..memory.transfer import branch
from ..tensor_cores.fragments import Spread, plan_elementwise
from ..vectors.convert import convert
from ..vectors.duals import Dual, dual_like, primal_type
from ..vectors.masks import select

Lanes = Vector | Dual
# A stage "observes" the value and passes it on, "shifts" or "scales" it by something that does not
# depend on it, or may do "any" thing to it.
Effect = Literal["observes", "shifts", "scales", "any"]


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of an epilog. `rule` plans `f(v, at, *operands)`, or `f(v)` if it is pointwise.

    A stage that `is_builtin` is devkit's own, and computes in its `floor` or a wider format. One
    that `takes_two` is a gate, whose rule plans `f(first, second)`. `effect` says what is known of
    its derivative.
    """

    name: str
    rule: Callable[..., Plan]
    slots: tuple[Slot, ...] = ()
    is_pointwise: bool = False
    is_builtin: bool = False
    floor: Format | None = None
    takes_two: bool = False
    effect: Effect = "any"
    serial: int = field(default_factory=serial_numbers.__next__, compare=False)


def stage_of(
    dispatcher: CUDADispatcher,
    name: str,
    operand_names: list[str],
    is_builtin: bool = False,
    effect: Effect = "any",
) -> Stage:
    slots = tuple(Slot(name, operand) for operand in operand_names)
    return Stage(
        name,
        lambda *given: plan_call(dispatcher, *given),
        slots,
        is_builtin=is_builtin,
        effect=effect,
    )


@functools.cache
def at_least(stage: Stage, floor: Format) -> Stage:
    """Return a built-in stage that computes in the real format `floor`, or in a wider one."""
    return replace(stage, floor=promote(stage.floor or floor, floor), serial=next(serial_numbers))


def _operand(value: Value, numba_type: types.Type) -> Value:
    if value.type != PYTHON_FLOAT:
        return value
    single, bits = value.items()
    if numba_type == types.float32:
        return single
    return value.beside(types.float64, value.builder.bitcast(bits.llvm, F64))


def _with_format(v: Lanes, format: Format) -> Lanes:
    vector = Vector(format, v.count)
    return dual_like(vector, v) if isinstance(v, Dual) else vector


def _converted(v: Value, vector: Lanes) -> Value:
    if isinstance(vector, Dual):
        return v.beside(vector, v.cast(vector))
    return v.beside(vector, convert(v.registers(), vector.format))


class _Call(NamedTuple):
    """One stage's plan, with the types of the value, position and operands that it takes."""

    plan: Plan
    v: Lanes
    at: Position | None
    operands: list[types.Type]


def _plan_stage(stage: Stage, v: Lanes, at: Position, bound: Iterable[types.Type]) -> _Call:
    floor = stage.floor
    if v.format.real.is_float:
        floor = promote(v.format.real, floor or v.format.real)
    if stage.takes_two:  # This only finds the result's type; `matmul` makes the call itself.
        return _Call(stage.rule(v, v), v, None, [])
    if stage.is_pointwise:
        if floor is FLOAT64 and stage.rule(v).result.format.is_float:
            v = _with_format(v, FLOAT64)
        return _Call(stage.rule(v), v, None, [])
    precision = types.float32 if holds(FLOAT32, floor or FLOAT32) else types.float64
    operands = [precision if t == PYTHON_FLOAT else t for t in bound]
    if stage.is_builtin:
        at = Position(at.rank, at.count, at.is_flat, floor)
    return _Call(stage.rule(v, at, *operands), v, at, operands)


def plan_chain(epilog: "EpilogType", v: Lanes, at: Position) -> Plan:
    """Plan every stage in turn. `emit` takes the epilog, value and position, and gives a Value."""
    calls, remaining = [], iter(epilog)
    v = _with_format(v, v.format.widened)
    for stage in epilog.stages:
        calls.append(_plan_stage(stage, v, at, itertools.islice(remaining, len(stage.slots))))
        returned = calls[-1].plan.result
        if not isinstance(primal_type(returned), Vector) or returned.count != v.count:
            raise refuse(
                f"stage {stage.name} must return a vector of {v.count} lanes, as it was given, "
                f"and returns {describe(returned)}"
            )
        v = _with_format(returned, returned.format.widened)
    result = v

    def emit(epilog: Value, v: Value, at: Value) -> Value:
        remaining = iter(epilog.items())
        for call in calls:
            place = [at.beside(call.at, at.llvm)] if call.at else []
            operands = [_operand(next(remaining), t) for t in call.operands]
            v = v.beside(call.plan.result, call.plan.emit(_converted(v, call.v), *place, *operands))
        return _converted(v, result)

    return Plan(result, emit)


def _plan_function(epilog: "EpilogType", x: types.Type) -> Plan:
    """Plan a call of an activation, or of a chain of them, on a value with no position."""
    plans = []
    for stage in epilog.stages:
        if not stage.is_pointwise:
            raise refuse(f"stage {stage.name} needs to know where it is: call epilog(v, index)")
        plans.append(stage.rule(x))
        x = plans[-1].result

    def emit(_: Value, x: Value, *unused: Value) -> ir.Value:
        for plan in plans:
            x = x.beside(plan.result, plan.emit(x))
        return x.llvm

    return Plan(x, emit)


_run_on = inlined(lambda v, epilog: epilog(v))


def _on_a_matrix(epilog: "EpilogType", matrix: Spread) -> Plan:
    plan = plan_elementwise(_run_on, matrix, epilog)
    return Plan(plan.result, lambda epilog, matrix, *_: plan.emit(matrix, epilog))


def _within(chain: Plan, epilog: Value, v: Value, index: Value, shape: Value) -> Registers:
    """Run the chain only where the index lies in the shape. Lanes outside come out as zero."""
    builder, count = v.builder, chain.result.count
    place, extents = coordinates(index), coordinates(shape)
    at = make_position(index, count, extents[-1])
    zeros = Registers.zeros(builder, chain.result.format, count)

    def run() -> list[ir.Value]:
        result = chain.emit(epilog, v, at).registers()
        is_whole = builder.icmp_signed("<=", builder.add(place[-1], I64(count)), extents[-1])
        return branch(
            builder, is_whole, result.words, lambda: select(inside(at), result, zeros).words()
        )

    return zeros.holding(branch(builder, lies_within(shape, index), run, zeros.words))


def _call(
    epilog: "EpilogType", v: types.Type, index: types.Type = None, shape: types.Type = None
) -> Plan:
    if index == types.none and isinstance(v, Spread):
        return _on_a_matrix(epilog, v)
    if index == types.none:
        return _plan_function(epilog, v)
    if not isinstance(primal_type(v), Vector):
        raise refuse(f"an epilog takes a vector, as load() returns, not {describe(v)}")
    if isinstance(index, Position):
        if index.count != v.count:
            raise refuse(f"this position has {index.count} lanes, and {v} does not match it")
        chain = plan_chain(epilog, v, index)
        return Plan(chain.result, lambda epilog, v, at, _: chain.emit(epilog, v, at).llvm)

    rank = rank_of("an epilog's index", index)
    chain = plan_chain(epilog, v, Position(rank, v.count))
    if shape != types.none:
        if rank_of("an epilog's shape", shape) != rank:
            raise refuse(f"an epilog's shape needs {rank} extents, one for each index")
        return Plan(chain.result, lambda *values: _within(chain, *values))

    def emit(epilog: Value, v: Value, index: Value, _: Value) -> ir.Value:
        return chain.emit(epilog, v, make_position(index, v.type.count, I64(INT64.limits.max))).llvm

    return Plan(chain.result, emit)


class EpilogType(Callee, Parts):
    """An epilog's type holds its stages, so they are inlined. Its value is their operands."""

    operation = Operation(_call, is_method=True)

    def __init__(self, stages: tuple[Stage, ...], operands: tuple[types.Type, ...]) -> None:
        self.stages, self.types = stages, operands
        super().__init__(f"epilog({' | '.join(stage.name for stage in stages)})")

    @property
    def key(self) -> tuple[Hashable, ...]:
        return self.stages, self.types

    @property
    def mangling_args(self) -> tuple[str, list[int | types.Type]]:
        return "Epilog", [*(stage.serial for stage in self.stages), *self.types]

    def __hash__(self) -> int:  # Numba's own hash would cost microseconds at each launch.
        return hash(self.stages)

    def __bool__(self) -> bool:
        return True


def result_format(epilog: EpilogType, format: Format, count: int, rank: int) -> Format:
    """Compile the stages for such a value, and return the format of their result.

    Compiling also records in each stage's slots how it uses its arrays.
    """
    with compiling():
        return plan_chain(epilog, Vector(format, count), Position(rank, count)).result.format


def runs_flat(epilog: EpilogType, format: Format, count: int) -> bool:
    """Return whether no stage asks where it is, or combines lanes. Compiling them finds that out.

    A flat position has no coordinates, and a stage that also compiles for a scalar treats each lane
    alone. One that swaps pairs would go wrong where a run crosses the end of an odd row.
    """
    v, remaining = Vector(format.widened, count), iter(epilog)
    try:
        with compiling():
            for stage in epilog.stages:
                bound = list(itertools.islice(remaining, len(stage.slots)))
                call = _plan_stage(stage, v, Position(1, count, is_flat=True), bound)
                if not (stage.is_builtin or stage.is_pointwise):
                    stage.rule(v.lane_type, Position(1, 1, is_flat=True), *call.operands)
                v = Vector(call.plan.result.format.widened, count)
    except Exception:  # Numba has several families of errors, and overloads raise their own.
        return False
    return True


@register_model(EpilogType)
class EpilogModel(models.StructModel):
    def __init__(self, manager: DataModelManager, epilog: EpilogType) -> None:
        super().__init__(manager, epilog, [(f"operand{i}", t) for i, t in enumerate(epilog)])


@lowering_registry.lower_constant(EpilogType)
def _constant(
    context: BaseContext, builder: ir.IRBuilder, epilog: EpilogType, value: Iterable[object]
) -> ir.Value:
    if any(isinstance(operand, OperandArray) for operand in epilog):
        raise refuse(
            f"{epilog} holds arrays, so it must be an argument of the kernel, not a global"
        )
    operands = zip(epilog, value, strict=True)
    return struct_of(builder, [context.get_constant_generic(builder, *pair) for pair in operands])
