"""A C function's name and types, as users give them."""

import re
from typing import Any

from typing_ext.compat import types
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.types import Packed, scalar_type
from typing_ext.language.cpp_abi import Prototype

from ..runtime.arrays import numpy_dtype


def _numba_type(given: Any) -> Any:
    named = getattr(given, "numba_type", given)
    if isinstance(named, (Packed, types.CPointer)):
        return named
    format = format_of_dtype(numpy_dtype(given), "a type of the function")
    return format.scalar or scalar_type(format)


def pointer(dtype: Any) -> Any:
    """The type of a parameter that C++ declares as a pointer to `dtype`."""
    return types.CPointer(_numba_type(dtype))


def prototype(name: Any, result: Any, parameters: tuple[Any, ...]) -> Prototype:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,255}", name, re.ASCII):
        raise ValueError(f"name must be a C identifier, not {name!r:.80}")
    returned = types.none if result is None else _numba_type(result)
    return Prototype(name, returned, list(map(_numba_type, parameters)))
