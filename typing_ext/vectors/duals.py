"""Dual numbers: real floats, or vectors of them, that carry a tangent beside their value.

Code that is compiled for such an argument computes its own derivative. An operation with no rule
for them fails to compile, so a derivative is never dropped in silence.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

from llvmlite import ir

from ..codegen.define import DeviceFunction, Diverting, Plan, Value, inlined, plan_call
from ..codegen.models import struct_of
from ..codegen.registers import Registers
from ..compat import (
    BaseContext,
    Conversion,
    DataModelManager,
    TypingContext,
    lowering_registry,
    models,
    register_model,
    types,
)
from ..core.errors import refuse
from ..core.formats import FLOAT32, FLOAT64, Format
from ..core.types import Packed, Vector, count_of, format_of, require_format, shaped_like
from .arithmetic import compute
from .convert import convert

# Partial(t, y, *arguments) is what an argument's tangent t adds to the tangent of the result y.
Partial = DeviceFunction | None


class Dual(Diverting):
    """The type of a `primal` with a tangent. If it `is_mixed`, a lane depends on other lanes."""

    def __init__(self, primal: types.Type, is_mixed: bool = False) -> None:
        self.primal, self.is_mixed = primal, is_mixed
        self.format, self.count = require_format("a derivative", primal), count_of(primal)
        if not self.format.is_float:
            raise refuse(f"only real floats have derivatives, and this is {primal}")
        self.tangent = shaped_like(self.format.widened, primal)
        super().__init__(f"{primal} with a derivative")

    @property
    def key(self) -> tuple[Hashable, ...]:
        return self.primal, self.is_mixed

    @property
    def mangling_args(self) -> tuple[str, list[object]]:
        return "Dual", [self.primal, int(self.is_mixed)]

    def unify(self, context: TypingContext, other: types.Type) -> "Dual | None":
        primal = context.unify_pairs(self.primal, primal_type(other))
        return None if primal is None else dual_like(primal, self, other)

    def can_convert_from(self, context: TypingContext, other: types.Type) -> Conversion | None:
        """Only an assignment converts, or a call could find a function for other types."""
        is_allowed = self.unify(context, other) == self if format_of(primal_type(other)) else False
        return Conversion.unsafe if is_allowed else None


@register_model(Dual)
class DualModel(models.StructModel):
    def __init__(self, manager: DataModelManager, dual: Dual) -> None:
        super().__init__(manager, dual, [("value", dual.primal), ("tangent", dual.tangent)])


def primal_type(given: types.Type) -> types.Type:
    return given.primal if isinstance(given, Dual) else given


def dual_like(primal: types.Type, *sources: types.Type) -> Dual:
    """Return the type of a value that is computed lane by lane from the sources."""
    duals = [source for source in sources if isinstance(source, Dual)]
    return Dual(types.unliteral(primal), any(dual.is_mixed for dual in duals))


def primal_of(value: Value) -> Value:
    if not isinstance(value.type, Dual):
        return value
    return value.beside(value.type.primal, value.builder.extract_value(value.llvm, 0))


def tangent_of(value: Value) -> Registers:
    """Return the tangent, which is zero for a plain value."""
    if not isinstance(value.type, Dual):
        return Registers.zeros(value.builder, FLOAT32, count_of(value.type))
    return value.beside(value.type.tangent, value.builder.extract_value(value.llvm, 1)).registers()


def make_dual(dual: Dual, primal: Value, tangent: Registers) -> Value:
    held = primal.beside(dual.tangent, convert(tangent, dual.format.widened).repeated(dual.count))
    return primal.beside(dual, struct_of(primal.builder, [primal.cast(dual.primal), held.llvm]))


def _cast(
    context: BaseContext, builder: ir.IRBuilder, source: types.Type, target: Dual, llvm: ir.Value
) -> ir.Value:
    value = Value(context, builder, source, llvm)
    return make_dual(target, primal_of(value), tangent_of(value)).llvm


for _source in (Dual, Packed, types.Number, types.Boolean, types.IntegerLiteral):
    lowering_registry.lower_cast(_source, Dual)(_cast)


def is_differentiable(result: types.Type) -> bool:
    """Return whether a result has a tangent. A complex one would need it, and is refused."""
    if (format := format_of(result)) and format.part:
        raise refuse("complex values have no derivative here")
    return bool(format and format.is_float)


def on_primals(plan: Plan) -> Plan:
    """Return a plan that was made for the primal types, as one that takes the duals."""
    return Plan(plan.result, lambda *values: plan.emit(*map(primal_of, values)), plan.needs_site)


_compiled = functools.cache(inlined)


def chained(plan: Plan, given: Sequence[types.Type], partials: Sequence[Partial]) -> Plan:
    """Apply the chain rule to a lane-wise `plan` for the primal types of the `given` arguments.

    The partials get vectors of one format, so that a literal in them brings in no float64. There
    is one for each of the first arguments, and with None that argument adds nothing.
    """
    if not is_differentiable(plan.result):
        return on_primals(plan)
    result = dual_like(plan.result, *given)
    if any(isinstance(t, Dual) for t in given[len(partials) :]):
        raise refuse("this argument has no derivative")
    wide: Format = FLOAT64 if result.format is FLOAT64 else FLOAT32
    lanes = Vector(wide, result.count)
    terms = {
        place: plan_call(_compiled(partial), *[lanes] * (2 + len(partials)))
        for place, partial in enumerate(partials)
        if partial and isinstance(given[place], Dual)
    }

    def emit(*values: Value) -> ir.Value:
        def widened(v: Registers) -> Value:
            return y.beside(lanes, convert(v, wide).repeated(result.count))

        primals = list(map(primal_of, values))
        y = values[0].beside(plan.result, plan.emit(*primals))
        known = [widened(v.registers()) for v in (y, *primals[: len(partials)])]
        added = []
        for place, term in terms.items():
            part = term.emit(widened(tangent_of(values[place])), *known)
            added.append(widened(y.beside(term.result, part).registers()).registers())
        total = functools.reduce(functools.partial(compute, "add"), added or [tangent_of(y)])
        return make_dual(result, y, total).llvm

    return Plan(result, emit)


def differentiable(rule: Callable[..., Plan], *partials: Partial) -> Callable[..., Plan]:
    """Return a lane-wise rule that also takes duals."""

    def either(*given: types.Type) -> Plan:
        plan = rule(*map(primal_type, given))
        return chained(plan, given, partials) if any(isinstance(t, Dual) for t in given) else plan

    return either
