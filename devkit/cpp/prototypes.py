"""Turns the name and types that a user gives a C function into its prototype."""

import re
from typing import TypeAlias

from typing_ext.compat import types
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.types import Packed, scalar_type
from typing_ext.language.cpp_abi import Prototype
from typing_ext.vectors.classes import Complex, Vector

from ..runtime.arrays import DTypeLike, numpy_dtype

CppType: TypeAlias = DTypeLike | Vector | Complex | types.CPointer


def _numba_type(given: CppType) -> types.Type:
    named = getattr(given, "numba_type", given)
    if isinstance(named, (Packed, types.CPointer)):
        return named
    format = format_of_dtype(numpy_dtype(given), "a type of the function")
    return format.scalar or scalar_type(format)


def pointer(dtype: CppType) -> types.CPointer:
    """Return the type of a parameter that C++ declares as a pointer.

    Args:
        dtype: What it points to: a NumPy type, or one of devkit's vector and complex types.

    Raises:
        ValueError: devkit does not support that type.

    Example:
        >>> code = dk.cpp.compile(lambda p: p[0], np.int32, dk.cpp.pointer(np.int32), name="first")
    """
    return types.CPointer(_numba_type(dtype))


def prototype(name: object, result: CppType | None, parameters: tuple[CppType, ...]) -> Prototype:
    """Check a function's name and types, and return its prototype."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,255}", name, re.ASCII):
        raise ValueError(f"name must be a C identifier, not {name!r:.80}")
    returned = types.none if result is None else _numba_type(result)
    return Prototype(name, returned, list(map(_numba_type, parameters)))
