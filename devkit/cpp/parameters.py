"""The parameters of a C++ kernel, as the compiler sees them, and arguments packed to match."""

import enum
import numbers
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.vectors.classes import Constant

from ..runtime import arrays
from ..runtime.arguments import Call, Parameter


class Kind(enum.IntEnum):
    POINTER, CONST_POINTER, SIGNED, UNSIGNED, FLOAT, OTHER = range(6)


class Declared(NamedTuple):
    """For a pointer, `size` and `alignment` are its target's, and `target` is that one's kind."""

    kind: int
    target: int
    size: int
    alignment: int


# One number a parameter ends up in the mangled name of a variable.
DESCRIBER = f"""
namespace devkit_describe {{
template <class T> constexpr int kind = {Kind.OTHER:d};
#define DEVKIT_KIND(T, k) template <> constexpr int kind<T> = k;
#define DEVKIT_INTEGER(T) \\
  DEVKIT_KIND(signed T, {Kind.SIGNED:d}) DEVKIT_KIND(unsigned T, {Kind.UNSIGNED:d})
DEVKIT_INTEGER(char) DEVKIT_INTEGER(short) DEVKIT_INTEGER(int) DEVKIT_INTEGER(long)
DEVKIT_INTEGER(long long) DEVKIT_KIND(char, {Kind.SIGNED:d}) DEVKIT_KIND(bool, {Kind.UNSIGNED:d})
DEVKIT_KIND(float, {Kind.FLOAT:d}) DEVKIT_KIND(double, {Kind.FLOAT:d})
template <class T, int k> constexpr long long sized =
    ((long long) sizeof(T) << 24) + (alignof(T) << 8) + (kind<T> << 4) + k;
template <int k> constexpr long long sized<void, k> = sized<char, k>;
template <class T> constexpr long long number = sized<T, kind<T>>;
template <class T> constexpr long long number<T*> = sized<T, {Kind.POINTER:d}>;
template <class T> constexpr long long number<const T*> = sized<T, {Kind.CONST_POINTER:d}>;
template <long long...> struct numbers {{}};
template <class... A> __device__ numbers<number<A>...> of(void (*)(A...));
template <class T> __device__ char variable;
}}
"""


def describing(kernel: str) -> str:
    """The expression whose mangled name `declared_in` reads."""
    return f"&devkit_describe::variable<decltype(devkit_describe::of(&{kernel}))>"


def declared_in(mangled: str) -> list[Declared]:
    codes = map(int, re.findall(r"Lx(\d+)E", mangled))
    return [Declared(n & 15, n >> 4 & 15, n >> 24, n >> 8 & 0xFFFF) for n in codes]


def _pointer(name: str, declared: Declared, value: Any) -> Parameter:
    if value is None:
        return "constant", bytes(8)
    array = arrays.require(name, value)
    if not (array.is_contiguous("C") or array.is_contiguous("F")):
        raise ValueError(f"{name} is not contiguous, and C++ gets only its address")
    is_float = array.dtype.kind not in "iub"
    is_typed = declared.target != Kind.OTHER and declared.size > 1  # char* takes any bytes
    size = array.dtype.itemsize // (2 if array.dtype.kind == "c" else 1)
    if is_typed and (size, is_float) != (declared.size, declared.target == Kind.FLOAT):
        target = (
            f"{8 * declared.size}-bit {'floats' if declared.target == Kind.FLOAT else 'integers'}"
        )
        raise DTypeError(f"{name} has dtype {array.dtype}, and the kernel points to {target}")
    if array.address % declared.alignment:
        raise ValueError(
            f"{name} is not aligned to the {declared.alignment} bytes that C++ assumes"
        )
    if declared.kind == Kind.CONST_POINTER:
        return "record", replace(array, writable=False)
    if not array.writable:
        raise ValueError(f"{name} is read-only, and the kernel's pointer is not const")
    return "record", array


def _number(name: str, declared: Declared, value: Any) -> Parameter:
    if declared.kind == Kind.FLOAT:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
        return "f" if declared.size == 4 else "d", value
    if not isinstance(value, (numbers.Integral, np.bool_)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    dtype = np.dtype(f"{'i' if declared.kind == Kind.SIGNED else 'u'}{declared.size}")
    if not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
        raise OverflowError(f"{name} is {value}, which does not fit the kernel's {dtype}")
    return dtype.char, int(value)


def _struct(name: str, declared: Declared, value: Any) -> list[Parameter]:
    held = value._components if isinstance(value, Constant) else value
    if not isinstance(held, (np.generic, np.ndarray)) or held.nbytes != declared.size:
        raise TypeError(f"{name} must be a devkit or NumPy value of {declared.size} bytes")
    if isinstance(value, Constant):
        return [(word.dtype.char, word) for word in value._words]
    return [("constant", held.tobytes())]


def pack(kernel: str, parameters: Sequence[Declared], args: Sequence[Any]) -> Call:
    if len(args) != len(parameters):
        raise TypeError(f"{kernel} takes {len(parameters)} arguments, and got {len(args)}")
    leaves: list[Parameter] = []
    for place, (declared, value) in enumerate(zip(parameters, args, strict=True), 1):
        name = f"argument {place} of {kernel}"
        if declared.kind == Kind.OTHER:
            padding = -len(Call(leaves, [], []).packed()) % declared.alignment
            leaves += [("constant", bytes(padding))] * bool(padding) + _struct(
                name, declared, value
            )
        else:
            leaves.append(
                (_number if declared.kind > Kind.CONST_POINTER else _pointer)(name, declared, value)
            )
    return Call(leaves, [], [])
