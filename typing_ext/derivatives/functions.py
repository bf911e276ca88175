"""Gives the lane-wise functions of Python, NumPy and devkit their rules for duals."""

import builtins
import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from ..codegen.define import (
    DeviceFunction,
    Operation,
    Plan,
    Rule,
    Value,
    add_diversion,
    extend,
    inlined,
    plan_call,
    template_for,
)
from ..compat import AbstractTemplate, types
from ..compat.extensions import type_scalar_constructors
from ..core.types import describe
from ..language.widening import plus, precise, times
from ..vectors.arithmetic import fma
from ..vectors.duals import Dual, Partial, chained, on_primals, primal_type
from ..vectors.functions import FUNCTIONS
from ..vectors.masks import where
from .slopes import ALIASES, PARTIALS

_TESTS = (
    "lt le gt ge eq ne truth not_ bool int len isnan isinf isfinite signbit "
    "less less_equal greater greater_equal equal not_equal"
)
_IN_PLACE = "add sub mul truediv floordiv mod pow"


def primal_call(function: Callable[..., object], *given: types.Type) -> Plan:
    """Plan the call on the arguments' values alone."""
    return plan_call(function, *map(primal_type, given))


def lifted(function: Callable[..., object], partials: tuple[Partial, ...]) -> Rule:
    return lambda *given: chained(primal_call(function, *given), given, partials)


def divert(function: Callable[..., object], rule: Rule, is_ours: bool = False) -> None:
    """Make calls of `function` with a dual argument follow `rule`."""
    add_diversion(function, rule)
    if not is_ours:
        extend(function, Dual)(rule)


def by_code(body: DeviceFunction) -> Rule:
    """Return the rule that compiles `body` for the duals."""
    compiled = inlined(body)
    return lambda *given: plan_call(compiled, *map(types.unliteral, given))


def _extreme(function: Callable[..., object], of_lanes: DeviceFunction) -> Rule:
    of_two, of_one = lifted(function, PARTIALS["max"]), by_code(of_lanes)

    def rule(*given: types.Type) -> Plan | None:
        if len(given) < 3:
            return (of_one if len(given) == 1 else of_two)(*given)
        first = plan_call(function, *given[:-1])
        last = plan_call(function, first.result, given[-1])
        return Plan(
            last.result, lambda *v: last.emit(v[0].beside(first.result, first.emit(*v[:-1])), v[-1])
        )

    return rule


def _power(function: Callable[..., object]) -> Rule:
    of_any = lifted(function, PARTIALS["pow"])
    of_two = lifted(function, (lambda t, y, a, b: t * (a + a), None))
    return lambda a, b: (of_two if getattr(b, "literal_value", None) == 2 else of_any)(a, b)


def _logarithm(function: Callable[..., object]) -> Rule:
    natural, in_base = lifted(function, PARTIALS["log"]), lifted(function, PARTIALS["log_in_base"])

    def rule(x: types.Type, *base: types.Type) -> Plan | None:
        if base and base[0] != types.none:
            return in_base(x, *base)
        plan = natural(x)
        return plan and Plan(plan.result, lambda x, *_: plan.emit(x))

    return lambda *given: rule(*given)


def _test(function: Callable[..., object]) -> Rule:
    return lambda *given: on_primals(primal_call(function, *given))


def _rule_for(function: Callable[..., object], name: str) -> Rule:
    special = {"pow": _power, "log": _logarithm}.get(name := ALIASES.get(name, name))
    return special(function) if special else lifted(function, PARTIALS[name])


def divert_ours(functions: dict[str, DeviceFunction]) -> None:
    """Give device functions the rules that the table has under their names."""
    for name, function in functions.items():
        divert(
            function, _test(function) if name in _TESTS.split() else _rule_for(function, name), True
        )


_RULES: dict[Callable[..., object], Rule] = {
    found: _test(found) if name in _TESTS.split() else _rule_for(found, name)
    for name in (*PARTIALS, *ALIASES, *_TESTS.split())
    for module in (builtins, operator, math, np)
    if callable(found := vars(module).get(name))
    and (module is not np or isinstance(found, np.ufunc) or name in ("clip", "round", "where"))
}
_RULES |= {getattr(operator, f"i{n}"): _RULES[getattr(operator, n)] for n in _IN_PLACE.split()}
_RULES |= {
    max: _extreme(max, lambda v: v.max()),
    min: _extreme(min, lambda v: v.min()),
    sum: by_code(lambda v: v.sum()),
    divmod: by_code(lambda a, b: (a // b, a % b)),
    math.modf: by_code(lambda x: (x - np.trunc(x), np.trunc(x))),
}
for _function, _rule in _RULES.items():
    divert(_function, _rule)
divert_ours({n: f for n, f in FUNCTIONS.items() if n != "dot"} | {"fma": fma, "where": where})
divert(FUNCTIONS["dot"], by_code(lambda a, b: (a * b).sum()), True)
for _function, _name in (plus, "add"), (times, "mul"), (precise, "pos"):
    divert(_function, lifted(_function, PARTIALS[_name]), True)


@functools.cache
def _constructor(target: types.Type) -> type[AbstractTemplate]:
    """Return the template for np.float32(x) and the like."""

    def rule(x: Dual) -> Plan:
        def emit(x: Value) -> ir.Value:
            return x.cast(target)

        return chained(Plan(target, emit), [x], PARTIALS["pos"])

    def claims(*args: types.Type) -> bool:
        return (
            len(args) == 1
            and isinstance(args[0], Dual)
            and isinstance(args[0].primal, types.Number)
        )

    return template_for(target, describe(target), Operation(rule), claims)


type_scalar_constructors(_constructor)
