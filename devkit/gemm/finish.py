"""Takes sums to the result, through the gate, the epilog and the store."""

from llvmlite import ir

from typing_ext.codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    plan_call,
    specialised,
)
from typing_ext.compat import types
from typing_ext.core.hints import Index, Position, Shape, Vector
from typing_ext.language.totals import collecting
from typing_ext.memory.access import store
from typing_ext.memory.position import contains, position
from typing_ext.memory.regular import RegularArray

from .hints import Matrix, Stages


@device_function
def _of_both(gate: types.Type, first: types.Type, second: types.Type) -> Plan:
    call = gate.stages[0].rule(first, second)
    return Plan(call.result, lambda _, first, second: call.emit(first, second))


@specialised
def finished(
    stages: types.Type, v: types.Type, w: types.Type, at: types.Type, shape: types.Type = None
) -> DeviceFunction:
    """Return the result's lanes for the sums `v`, and for the sums `w` that a gate pairs with them.

    `stages` is the epilog alone, or the scaling of `v`, that of `w`, the gate and the epilog.
    """
    if len(stages) == 1:
        return lambda stages, v, at, shape: stages[0](v, at, shape)

    def paired(
        stages: Stages, v: Vector, w: Vector, at: Index | Position, shape: Shape | None
    ) -> Vector:
        return stages[3](
            _of_both(stages[2], stages[0](v, at, shape), stages[1](w, at, shape)), at, shape
        )

    def gated(
        stages: Stages, v: Vector, w: Vector, at: Index | Position, shape: Shape | None
    ) -> Vector:
        opening = stages[2](stages[0](v, at, shape), at, shape)
        return stages[3](opening * stages[1](w, at, shape), at, shape)

    return paired if any(stage.takes_two for stage in stages[2].stages) else gated


@device_function
def with_totals(stages: types.Type, lanes: types.Type, columns: types.Type = True) -> Plan:
    """Return the stages with the last chain `collecting`, which is the one that the user gave."""
    call = plan_call(collecting, stages[-1], lanes, columns)
    result = types.BaseTuple.from_types([*list(stages)[:-1], call.result])

    def emit(stages: Value, *options: Value) -> ir.Value:
        *others, last = stages.items()
        chains = [*(chain.llvm for chain in others), call.emit(last, *options)]
        return stages.context.make_tuple(stages.builder, result, chains)

    return Plan(result, emit)


@specialised
def write_run(
    out: types.Type, index: types.Type, stages: types.Type, v: types.Type, w: types.Type
) -> DeviceFunction:
    """Finish a run of sums, and store what is inside the result."""

    def anywhere(out: Matrix, index: Index, stages: Stages, v: Vector, w: Vector) -> None:
        store(out, index, finished(stages, v, w, index, out.shape))

    def whole_runs(out: Matrix, index: Index, stages: Stages, v: Vector, w: Vector) -> None:
        if contains(out.shape, index):
            store(out, index, finished(stages, v, w, position(index, len(v), out.shape[-1])))

    is_regular = isinstance(out if isinstance(out, types.Array) else out[0], RegularArray)
    return whole_runs if is_regular else anywhere
