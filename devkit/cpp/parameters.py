"""Asks the compiler for a C++ kernel's parameters, and packs arguments to match them."""

import enum
import numbers
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.vectors.classes import Constant

from ..runtime import arrays
from ..runtime.arrays.array import ALIGNMENT, Scalar
from ..runtime.launch.parameters import Encoder, Parameters


class Kind(enum.IntEnum):
    POINTER, CONST_POINTER, SIGNED, UNSIGNED, FLOAT, OTHER = range(6)


class Declared(NamedTuple):
    """One parameter. For a pointer, `target`, `size` and `alignment` describe its pointee."""

    kind: int
    target: int
    size: int
    alignment: int


# This C++ encodes each parameter as one number in the mangled name of a variable.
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
    """Return the expression whose mangled name `declared_in` reads."""
    return f"&devkit_describe::variable<decltype(devkit_describe::of(&{kernel}))>"


def declared_in(mangled: str) -> list[Declared]:
    """Return the parameters that the mangled name of a `describing` expression encodes."""
    codes = map(int, re.findall(r"Lx(\d+)E", mangled))
    return [Declared(n & 15, n >> 4 & 15, n >> 24, n >> 8 & 0xFFFF) for n in codes]


def _add_pointer(parameters: Parameters, name: str, declared: Declared, value: object) -> None:
    if value is None:
        return parameters.add_constant(bytes(8))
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
    is_const = declared.kind == Kind.CONST_POINTER
    if not (is_const or array.writable):
        raise ValueError(f"{name} is read-only, and the kernel's pointer is not const")

    def encode(address: int) -> bytes:
        if address % declared.alignment:
            raise ValueError(
                f"{name} is not aligned to the {declared.alignment} bytes that C++ assumes"
            )
        return struct.pack("Q", address)

    # A plan knows an address only modulo ALIGNMENT, so each run checks a stricter alignment.
    if declared.alignment <= ALIGNMENT:
        encode(array.address)
    checked = encode if declared.alignment > ALIGNMENT else None
    parameters.add_address(replace(array, writable=not is_const), encode=checked)


def _number_encoder(name: str, declared: Declared, kind: type) -> Encoder:
    if declared.kind == Kind.FLOAT:
        if not issubclass(kind, numbers.Real):
            raise TypeError(f"{name} must be a real number, not {kind.__name__}")
        return struct.Struct("f" if declared.size == 4 else "d").pack
    if not issubclass(kind, (numbers.Integral, np.bool_)):
        raise TypeError(f"{name} must be an integer, not {kind.__name__}")
    is_signed = declared.kind == Kind.SIGNED

    def encode(value: int) -> bytes:
        try:
            return int(value).to_bytes(declared.size, "little", signed=is_signed)
        except OverflowError:
            dtype = f"{'' if is_signed else 'u'}int{8 * declared.size}"
            raise OverflowError(
                f"{name} is {value}, which does not fit the kernel's {dtype}"
            ) from None

    return encode


def as_struct(value: object) -> bytes | None:
    """Return the bytes of a value that a kernel takes as a struct, or None if it has none."""
    held = value._components if isinstance(value, Constant) else value
    return held.tobytes() if isinstance(held, (np.generic, np.ndarray)) else None


def _struct_encoder(name: str, declared: Declared) -> Callable[[bytes | None], bytes]:
    def encode(data: bytes | None) -> bytes:
        if data is None or len(data) != declared.size:
            raise TypeError(f"{name} must be a devkit or NumPy value of {declared.size} bytes")
        return data

    return encode


def lay_out(kernel: str, declarations: Sequence[Declared], args: Sequence[object]) -> Parameters:
    """Check the specs of a call's arguments against the kernel's parameters, and lay them out."""
    if len(args) != len(declarations):
        raise TypeError(f"{kernel} takes {len(declarations)} arguments, and got {len(args)}")
    parameters = Parameters()
    for place, (declared, value) in enumerate(zip(declarations, args, strict=True), 1):
        name = f"argument {place} of {kernel}"
        if declared.kind == Kind.OTHER:
            encode = _struct_encoder(name, declared)
            parameters.add_scalar(value, declared.size, encode, declared.alignment)
        elif declared.kind <= Kind.CONST_POINTER:
            _add_pointer(parameters, name, declared, value)
        else:
            kind = value.kind if isinstance(value, Scalar) else type(value)
            parameters.add_scalar(value, declared.size, _number_encoder(name, declared, kind))
    return parameters
