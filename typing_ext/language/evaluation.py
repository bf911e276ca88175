"""The value of an expression in a kernel, where that is known when compiling."""

import math
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from ..compat import types
from ..compat.inference import Function, numba_ir

_PURE_FUNCTIONS = (abs, bool, divmod, int, len, max, min, pow, round, slice)
_PURE_FUNCTIONS += (math.ceil, math.floor, math.gcd, math.log2, math.sqrt)  # type: ignore[assignment]
_SYMBOLS = {"getitem": "{}[...]", "static_getitem": "{}[...]", "call": "{}(...)"}


class Varies(Exception):
    """An expression has no one value. `variable` is the part of it that is to blame."""

    def __init__(self, variable: numba_ir.Var) -> None:
        self.variable = variable


def _value_in(numba_type: types.Type | None) -> object:
    """Return the value that a type holds, or None if it holds none."""
    if isinstance(numba_type, types.BaseTuple):
        items = tuple(map(_value_in, numba_type))
        return None if None in items else items
    return getattr(numba_type, "literal_value", None)


def _is_pure(function: object) -> bool:
    is_integer_class = isinstance(function, type) and issubclass(function, np.integer)
    return is_integer_class or any(function is pure for pure in _PURE_FUNCTIONS)


def evaluate(function: Function, variable: numba_ir.Var) -> Any:
    """Return a variable's value, or raise `Varies`. Integers are int64, as they are in kernels."""
    source = function.definitions.get(variable.name, (0, None))[1]
    value: object
    if isinstance(source, numba_ir.Var):
        return evaluate(function, source)
    if isinstance(source, (numba_ir.Const, numba_ir.Global, numba_ir.FreeVar)):
        value = source.value
    elif getattr(source, "op", None) == "phi":  # Its type may be that of its first input alone.
        raise Varies(variable)
    elif (value := _value_in(function.type_of(variable))) is None:
        try:
            with np.errstate(all="raise"):
                value = _computed(function, variable, source)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise Varies(variable) from None
    is_integer = isinstance(value, (int, np.integer)) and not isinstance(value, bool)
    if isinstance(function.type_of(variable), types.Integer) and not isinstance(value, Integral):
        raise Varies(variable)  # On the host, `cuda.threadIdx.x` is a stub.
    return np.int64(value) if is_integer and abs(int(value)) < 2**63 else value  # type: ignore[arg-type, call-overload]


def _computed(function: Function, variable: numba_ir.Var, source: Any) -> object:
    def of(operand: numba_ir.Var) -> Any:
        return evaluate(function, operand)

    def call() -> object:
        callee = of(source.func)
        if not _is_pure(callee) or source.kws or source.vararg:
            raise Varies(variable)
        if callee is len and isinstance(items := function.type_of(source.args[0]), types.BaseTuple):
            return len(items)
        return callee(*map(of, source.args))

    def part(take: Callable[[Any], object]) -> object:
        try:
            whole = of(source.value)
        except Varies:
            raise Varies(variable) from None
        return take(whole)

    def attribute() -> object:
        owner = function.type_of(source.value)
        if isinstance(owner, types.Array) and source.attr == "ndim":
            return owner.ndim
        return part(operator.attrgetter(source.attr))

    rules: dict[object, Callable[[], object]] = {
        "binop": lambda: source.fn(of(source.lhs), of(source.rhs)),
        "inplace_binop": lambda: source.immutable_fn(of(source.lhs), of(source.rhs)),
        "unary": lambda: source.fn(of(source.value)),
        "build_tuple": lambda: tuple(map(of, source.items)),
        "exhaust_iter": lambda: of(source.value),
        "static_getitem": lambda: part(operator.itemgetter(source.index)),
        "getitem": lambda: part(operator.itemgetter(of(source.index))),
        "getattr": attribute,
        "call": call,
    }
    if (rule := rules.get(getattr(source, "op", None))) is None:
        raise Varies(variable)
    return rule()


def spelled(function: Function, variable: numba_ir.Var) -> str:
    """Return a variable's name, or else roughly the expression that the user wrote for it."""
    if not variable.is_temp:
        return str(variable.unversioned_name).partition(".")[0]
    for name, (_, source) in function.definitions.items():
        if isinstance(source, numba_ir.Var) and source.name == variable.name:
            return spelled(function, variable.scope.get_exact(name))
    expression: Any = function.definitions.get(variable.name, (0, None))[1]
    kind = getattr(expression, "op", "")
    if kind == "getattr":
        return f"{spelled(function, expression.value)}.{expression.attr}"
    if kind in _SYMBOLS:
        subject = expression.func if kind == "call" else expression.value
        return _SYMBOLS[kind].format(spelled(function, subject))
    return "..." if kind else str(getattr(expression, "name", "..."))
