"""Compiles a Python function under a C symbol, for C++ to call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from cuda.core import ObjectCode
from llvmlite import ir

from typing_ext.codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    inlined,
    plan_call,
)
from typing_ext.compat import libraries, types
from typing_ext.compat.dependencies import LinkableCode
from typing_ext.core.errors import refuse
from typing_ext.core.types import count_of, describe, format_of
from typing_ext.language.cpp_abi import Prototype
from typing_ext.vectors.arithmetic import operand

from ..cache.compiled import through_cache
from ..cache.origins import Uncacheable
from ..cache.store import Entry
from ..runtime.arrays import checks
from ..runtime.device.architecture import architecture_for
from . import compiler
from .prototypes import CppType, prototype

Output = Literal["ltoir", "ptx"]


@dataclass(frozen=True)
class Code:
    """A Python function that `compile` has compiled for C++ to call.

    Attributes:
        name: The function's C symbol.
        output: Whether `data` is LTO-IR or PTX.
        cc: The compute capability that it was compiled for.
        declaration: C++ that declares the function and the types that it needs.
        data: The compiled code.
    """

    name: str
    output: Output
    cc: tuple[int, int]
    declaration: str
    data: bytes = field(repr=False)
    _needed: tuple[LinkableCode, ...] = field(repr=False)

    def object_codes(self) -> list[ObjectCode]:
        """Return the function, and the C++ that it calls, as inputs for cuda.core's `Linker`."""
        return [compiler.object_code(file, architecture_for(self.cc)) for file in self._files()]

    def _files(self) -> list[LinkableCode]:
        return [compiler.linkable(self.name, self.data), *self._needed]


def converted(value: Value, numba_type: types.Type) -> Value:
    """Return the value as that type, which `converts` must allow."""
    format = format_of(numba_type)
    if format is None or value.type == numba_type:
        return value
    return value.beside(numba_type, operand(value, format, count_of(numba_type)))


def converts(given: types.Type, wanted: types.Type) -> bool:
    """Return whether a value of the type `given` may be passed or returned as `wanted`."""
    source, target = format_of(given), format_of(wanted)
    if not (source and target):
        return bool(given == wanted)
    return count_of(given) in (1, count_of(wanted)) and bool(target.part or not source.part)


def _definer(function: Callable[..., object], declared: Prototype) -> DeviceFunction:
    """Return a device function that adds the C function's definition to its caller's module."""
    is_plain = inspect.isfunction(function) and not hasattr(function, "__wrapped__")
    callee = inlined(function) if is_plain else function

    @device_function
    def define() -> Plan:
        call = plan_call(callee, *declared.parameters)
        if declared.result != types.none and not converts(call.result, declared.result):
            returned, wanted = describe(call.result), describe(declared.result)
            raise refuse(f"{declared.name} returns {returned}, and is declared to return {wanted}")

        def body(site: Value, *arguments: Value) -> ir.Value:
            result = site.beside(call.result, call.emit(*arguments, site=site))
            return (
                site.llvm
                if declared.result == types.none
                else converted(result, declared.result).llvm
            )

        def emit(site: Value) -> None:
            declared.define(site.context, site.builder.module, body)

        return Plan(types.none, emit, needs_site=True)

    return define


def compile(
    function: Callable[..., object],
    result: CppType | None,
    *parameters: CppType,
    name: str | None = None,
    output: Output = "ltoir",
    cc: tuple[int, int] | None = None,
) -> Code:
    """Compile a Python or device function for C++ to call. This needs no GPU.

    Args:
        function: A Python function, a `@cuda.jit` device function, or one of devkit's.
        result: The type that its result is converted to, or None for void.
        *parameters: The type of each parameter. Types are NumPy's, devkit's vector and complex
            types, or a `pointer`.
        name: The C symbol. The default is the function's name.
        output: Whether to make LTO-IR, which the linker can inline, or PTX.
        cc: The compute capability, such as (9, 0). The default is that of the current GPU.

    Returns:
        The code and its declaration, for `kernel` or for cuda.core's `Linker`.

    Raises:
        TypeError: The function does not compile for these types, or returns another type.
        ValueError: `name` is no C identifier, or a type, `output` or `cc` is not supported.

    Example:
        >>> code = dk.cpp.compile(lambda v: dk.gelu(v), dk.float32x4, dk.float32x4, name="gelu4")
    """
    if not callable(function):
        raise TypeError(f"function must be a function, not {type(function).__name__}")
    checks.require_choice("output", output, ("ltoir", "ptx"))
    name = getattr(function, "__name__", None) if name is None else name
    declared, target = prototype(name, result, parameters), architecture_for(cc)

    def to_entry(compiled: tuple[bytes, list[LinkableCode]], _: object) -> Entry:
        if compiled[1]:
            raise Uncacheable("it links other files")
        return Entry({"kind": output}, compiled[0])

    data, needed = through_cache(
        declared.name,
        (function, declared, target, output),
        lambda: libraries.compile_beside(_definer(function, declared), target, output),
        to_entry,
        lambda entry: (entry.data, []),
    )
    declaration = f'{declared.preamble()}extern "C" __device__ {declared.spelled(declared.name)};\n'
    return Code(declared.name, output, target[:2], declaration, data, tuple(needed))


def files_of(name: str, code: Code | compiler.Linkable) -> list[LinkableCode]:
    """Return the files to link for a `Code`, or for anything that `linkable` takes."""
    return code._files() if isinstance(code, Code) else [compiler.linkable(name, code)]
