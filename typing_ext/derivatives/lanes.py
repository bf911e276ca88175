"""The members of duals, and the operations that move their lanes.

Such a move is linear, so it does to the tangents what it does to the values.
"""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir

from ..codegen.define import (
    Operation,
    Plan,
    Value,
    add_diversion,
    attributes,
    extend_slicing,
    inlined,
    plan_call,
)
from ..codegen.registers import concatenate
from ..compat import (
    types,
)
from ..core import hints
from ..core.errors import refuse
from ..core.types import Vector, count_of, format_of, shaped_like
from ..vectors import members
from ..vectors.construct import ClassType, type_attribute
from ..vectors.convert import convert
from ..vectors.duals import (
    Dual,
    chained,
    dual_like,
    is_differentiable,
    make_dual,
    on_primals,
    primal_of,
    primal_type,
    tangent_of,
)
from ..vectors.lanes import REDUCTIONS, plan_slice
from ..vectors.masks import where
from ..vectors.rearrange import concat, map_lanes, replace
from .functions import divert
from .slopes import PARTIALS


def linear(rule: Callable[..., Plan], moved: Sequence[int] | None = None) -> Callable[..., Plan]:
    """Return the rule for duals of an operation that moves the lanes of those arguments, or all."""

    def of_duals(*given: types.Type) -> Plan:
        plan = rule(*map(primal_type, given))
        if not is_differentiable(plan.result):
            return on_primals(plan)
        result, places = Dual(plan.result, True), range(len(given)) if moved is None else moved
        wide = result.format.widened
        kinds = [
            shaped_like(wide, primal_type(t)) if i in places else t for i, t in enumerate(given)
        ]
        of_tangents = rule(*kinds)

        def emit(*values: Value) -> ir.Value:
            tangents = (
                v.beside(kinds[i], convert(tangent_of(v), wide)) if i in places else v
                for i, v in enumerate(values)
            )
            y = values[0].beside(plan.result, plan.emit(*map(primal_of, values)))
            t = y.beside(of_tangents.result, of_tangents.emit(*tangents))
            return make_dual(result, y, t.registers()).llvm

        return Plan(result, emit)

    return of_duals


def _called(function: Callable[..., object]) -> Callable[..., Plan]:
    return lambda *given: plan_call(function, *given)


def _astype(v: Dual, dtype: types.Type) -> Plan:
    return chained(members.astype(v.primal, dtype), [v, dtype], PARTIALS["pos"])


@inlined
def _mean_of_ties(v: hints.Vector, y: float) -> float:
    return where(v == y, v, 0).sum() / where(v == y, 1, 0).sum()  # type: ignore[comparison-overlap]


def _extreme(name: str) -> Callable[[Dual], Plan]:
    """Differentiate a maximum or minimum of lanes. Those that tie share the derivative."""

    def rule(v: Dual) -> Plan:
        plan = REDUCTIONS[name](v.primal)
        mean, result = plan_call(_mean_of_ties, v, plan.result), Dual(plan.result, True)

        def emit(v: Value) -> ir.Value:
            y = v.beside(plan.result, plan.emit(primal_of(v)))
            return make_dual(result, y, tangent_of(v.beside(mean.result, mean.emit(v, y)))).llvm

        return Plan(result, emit)

    return rule


_sum, _replace = linear(REDUCTIONS["sum"]), linear(replace, (0, 2))
_METHODS = {
    "astype": Operation(_astype, True),
    "sum": Operation(lambda v: _sum(v), True),
    "replace": Operation(lambda v, index, x: _replace(v, index, x), True),
    "max": Operation(_extreme("max"), True),
    "min": Operation(_extreme("min"), True),
}


@attributes(Dual)
def _member(v: Dual, name: str) -> Plan | Operation:
    if isinstance(v.primal, Vector):
        if name.strip("xyzw") == "":
            return linear(lambda v: members.named_lanes(v, name))(v)
        if found := type_attribute(v.primal, name) or _METHODS.get(name):
            return found
    raise refuse(f".{name} has no derivative")


def _construct(class_type: ClassType, *given: types.Type) -> Plan:
    plan = ClassType.operation.rule(class_type, *map(primal_type, given))
    assert plan
    if not is_differentiable(plan.result):
        return on_primals(plan)
    is_whole = len(given) == 1 and count_of(primal_type(given[0])) == count_of(plan.result)
    result = dual_like(plan.result, *given) if is_whole else Dual(plan.result, True)

    def emit(*values: Value) -> ir.Value:
        y = values[0].beside(plan.result, plan.emit(*map(primal_of, values)))
        tangents = (convert(tangent_of(v), result.format.widened) for v in values[1:])
        return make_dual(result, y, concatenate(*tangents)).llvm

    return Plan(result, emit)


def _map(function: types.Type, *operands: types.Type) -> Plan:
    count = max(count_of(primal_type(t)) for t in operands)
    picks = [
        plan_call(operator.getitem, t, types.int64) if isinstance(primal_type(t), Vector) else None
        for t in operands
    ]
    kinds = [
        dual_like(pick.result.primal, t)
        if pick and isinstance(t, Dual)
        else pick.result
        if pick
        else t
        for pick, t in zip(picks, map(types.unliteral, operands), strict=True)
    ]
    call = plan_call(function, *kinds)
    format = format_of(primal_type(call.result))
    if format is None or isinstance(primal_type(call.result), Vector):
        raise refuse(f"a function over lanes returns a scalar, not {call.result}")
    vector = Vector(format, count)
    result = dual_like(vector, call.result) if isinstance(call.result, Dual) else vector

    def emit(site: Value, *values: Value) -> ir.Value:
        def on_lane(lane: int) -> Value:
            index = site.beside(types.int64, ir.IntType(64)(lane))
            lanes = (
                v.beside(kind, pick.emit(v, index)) if pick else v
                for v, pick, kind in zip(values, picks, kinds, strict=True)
            )
            return site.beside(call.result, call.emit(*lanes))

        results = list(map(on_lane, range(count)))
        y = site.beside(vector, concatenate(*(primal_of(r).registers() for r in results)))
        if not isinstance(result, Dual):
            return y.llvm
        return make_dual(result, y, concatenate(*map(tangent_of, results))).llvm

    return Plan(result, emit)


def _slice(v: Dual, lanes: slice) -> Plan | None:
    return linear(lambda v: plan_slice(v, lanes))(v) if isinstance(v.primal, Vector) else None


extend_slicing(Dual, _slice)
pick_lanes = linear(_called(operator.getitem), (0,))
divert(concat, linear(_called(concat)), True)
divert(map_lanes, _map, True)
add_diversion(ClassType.operation.rule, _construct)
add_diversion(replace, _replace)
