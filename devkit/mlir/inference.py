"""Hooks into numba-cuda-mlir's type inference, which hand opaque operations to numba-cuda."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from numba_cuda_mlir.numba_cuda import types as mlir_types
from numba_cuda_mlir.numba_cuda.core.errors import NumbaError, TypingError
from numba_cuda_mlir.numba_cuda.types import Type
from numba_cuda_mlir.numba_cuda.typing.templates import Signature

from typing_ext.compat import types
from typing_ext.compat.extensions import PlainFunction
from typing_ext.core.errors import refuse
from typing_ext.language.unroll import unroll

from .. import tile
from . import operations
from .opaque import BFLOAT16_TYPES, Opaque, is_opaque, to_mlir, to_numba, type_of_global

_TILE_NAMES = {id(getattr(tile, name)): name for name in tile.__all__}


def type_value(original: Callable[..., Type], context: object, value: object) -> Type:
    """Return the type of a global. numba-cuda types whatever the other compiler does not know."""
    if value is unroll:
        return original(context, range)
    if callable(value) and id(value) in _TILE_NAMES:
        raise refuse(
            f"dk.tile.{_TILE_NAMES[id(value)]} does not work under numba-cuda-mlir; "
            "compile this kernel with numba.cuda.jit"
        )
    if not isinstance(getattr(value, "_numba_type_", None), types.Type):
        try:
            return original(context, value)
        except (ValueError, NumbaError):
            # An undecorated function can be handed to devkit, such as to a reduction.
            is_theirs = callable(value) and str(getattr(value, "__module__", "")).startswith(
                "numba_cuda_mlir"
            )
            if is_theirs or (type_of_global(value) is None and not inspect.isfunction(value)):
                raise
    inner = type_of_global(value)
    return Opaque(PlainFunction(value) if inner is None else inner)  # type: ignore[arg-type]


def is_bridged(callee: object, args: Sequence[Type]) -> bool:
    """Return whether numba-cuda compiles a call. Tuples and device functions only carry values."""
    if isinstance(callee, Opaque):
        return True
    builtins = mlir_types.Function, mlir_types.BoundFunction, mlir_types.NumberClass
    return isinstance(callee, builtins) and any(isinstance(arg, Opaque) for arg in args)


def is_bridged_operator(function: object, args: Sequence[Type]) -> bool:
    if function is operator.getitem and isinstance(args[0], mlir_types.BaseTuple):
        return False
    return any(isinstance(arg, Opaque) for arg in args)


def is_bridged_store(given: Sequence[Type]) -> bool:
    """Return whether numba-cuda compiles `target[index] = value`, given those three types.

    The MLIR compiler has two bfloat16 types, and cannot store one in an array of the other.
    """
    both = {getattr(given[0], "dtype", None), given[-1]}
    return both == BFLOAT16_TYPES or any(isinstance(t, Opaque) for t in given)


def _refuse_to_call(function: Callable[..., object]) -> NoReturn:
    if function.__module__.partition(".")[0] == "devkit":
        raise refuse(f"devkit's {function.__name__} runs on the host, not inside a kernel")
    raise TypingError(f"Untyped global name '{function.__name__}': it needs @cuda.jit to be called")


def type_call(
    original: Callable[..., Signature | None],
    context: object,
    callee: object,
    args: Sequence[Type],
    keywords: Mapping[str, Type],
) -> Signature | None:
    names, given = tuple(keywords), (*args, *dict(keywords).values())
    if callee == "static_getitem" and isinstance(args[0], Opaque):
        if not isinstance(args[1], (int, slice)):
            return None  # The index is then typed as a variable.
        index = types.literal(args[1])
        return to_mlir(operations.builtin(operator.getitem, (args[0].inner, index)).result)(*args)
    if isinstance(callee, Opaque) and isinstance(callee.inner, PlainFunction):
        _refuse_to_call(callee.inner.function)
    key = getattr(callee, "typing_key", callee)
    if key is print and any(map(is_opaque, given)):
        raise refuse("numba-cuda-mlir cannot print devkit's values; print their lanes, as v[0]")
    if inspect.isbuiltin(callee) and is_bridged_operator(callee, given):
        plan = operations.builtin(callee, tuple(map(to_numba, given)))
    elif is_bridged(callee, given):
        plan = operations.call(to_numba(callee), tuple(map(to_numba, given)), names)
    else:
        return original(context, callee, args, keywords)
    return to_mlir(plan.result)(*given)


def type_attribute(
    original: Callable[..., Type | None], context: object, owner: Type, name: str
) -> Type | None:
    if isinstance(owner, Opaque):
        return to_mlir(operations.attribute(owner.inner, name).result)
    return original(context, owner, name)


def type_assignment(
    original: Callable[..., Signature | None], context: object, *given: Type
) -> Signature | None:
    """Type `target[index] = value`."""
    if not is_bridged_store(given):
        return original(context, *given)
    operations.builtin(operator.setitem, tuple(map(to_numba, given)))
    return mlir_types.none(*given)
