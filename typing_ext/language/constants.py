"""Constant expressions, wherever a kernel needs a literal.

Numba types `2 * RADIUS` as a plain int64. When a rule refuses that, the call is typed again with
the expression's value as a literal. Nothing here acts on a kernel that compiles without it.
"""

import contextlib

import numpy as np
from numba import cuda

from ..compat import lowering_registry, types
from ..compat.inference import Call, Function, numba_ir, type_calls_through, when_typing_fails
from ..core.errors import KernelTypeError, NotConstantError, is_library_file
from .evaluation import Varies, evaluate, spelled
from .flattening import copy_turns, drop_dead_branches, loop_that_sets

_CAN_BE_LITERAL = (types.Integer, types.Boolean, types.SliceType, types.BaseTuple)
lowering_registry.lower_cast(types.SliceType, types.SliceLiteral)(lambda *args: args[-1])


def _literal(value: object) -> types.Type | None:
    if isinstance(value, tuple):
        items = [_literal(item) for item in value]
        return None if None in items else types.BaseTuple.from_types(items)
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        return types.literal(slice(*(None if n is None else int(n) for n in bounds)))
    is_whole = isinstance(value, (int, np.integer, np.bool_))
    return types.literal(np.asarray(value).item()) if is_whole else None


def _sorted_arguments(call: Call) -> tuple[dict[str, types.Type], dict[str, numba_ir.Var]]:
    """Return a literal type for each constant argument, and the part to blame in each other."""
    constant, varying = {}, {}
    for argument in call.arguments:
        given = call.function.type_of(argument)
        if isinstance(given, _CAN_BE_LITERAL) and not isinstance(given, types.Literal):
            try:
                if (literal := _literal(evaluate(call.function, argument))) is not None:
                    constant[argument.name] = literal
            except Varies as varies:
                varying[argument.name] = varies.variable
    return constant, varying


def _culprit(
    call: Call, known: dict[str, types.Type], varying: dict[str, numba_ir.Var], need: str
) -> numba_ir.Var | None:
    """Return what keeps the needed value from being constant, by trying each argument as one."""
    for argument in call.arguments:
        given = call.function.type_of(argument)
        if argument.name in varying and not isinstance(given, types.BaseTuple):
            sample = {types.Boolean: True, types.SliceType: slice(None)}.get(type(given), 1)
            known = known | {argument.name: types.literal(sample)}
            with contextlib.suppress(KernelTypeError):
                try:
                    call.resolve(known)
                except NotConstantError as error:
                    if error.need == need:
                        continue
            return varying[argument.name]
    return None


def _resolve_with_constants(call: Call) -> None:
    constant, varying = _sorted_arguments(call)
    try:
        call.resolve(constant)
    except NotConstantError as error:
        culprit = _culprit(call, constant, varying, error.need)
        if culprit is not None and not is_library_file(culprit.loc.filename):
            error = NotConstantError(error.need, spelled(call.function, culprit))
        error.culprit = culprit
        raise error from None


def _type_call(call: Call) -> None:
    try:
        if getattr(call.callee, "typing_key", None) in (cuda.shared.array, cuda.local.array):
            return _resolve_with_constants(call)
        with contextlib.suppress(NotConstantError):
            return call.resolve({})
        return _resolve_with_constants(call)
    except KernelTypeError as error:
        error.function = call.function
        raise


def _make_more_constant(error: Exception) -> bool:
    """Rewrite the function in which typing failed, and return whether anything changed."""
    function = vars(error).pop("function", None)
    culprit = vars(error).pop("culprit", None)
    if not isinstance(function, Function):
        return False
    if drop_dead_branches(function):
        return True
    header = None if culprit is None else loop_that_sets(function, culprit)
    if header is not None:
        copy_turns(function, header)
    return header is not None


type_calls_through(_type_call)
when_typing_fails(_make_more_constant)
