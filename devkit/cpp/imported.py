"""Lets a Python kernel call a C++ device function."""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import cuda

from typing_ext.codegen.asm import OLDEST_ARCHITECTURE, is_at_least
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
from typing_ext.core.types import describe
from typing_ext.language.cpp_abi import Prototype
from typing_ext.memory.transfer import branch

from ..runtime.device.architecture import architecture_for
from . import compiler
from .exported import Code, converted, converts, files_of
from .prototypes import CppType, prototype

# Types that are passed alike count as one: long and long long, and all pointers.
_SAME_SIGNATURE = """
namespace devkit_check {
template <class T> struct passed { using as = T; };
template <class T> struct passed<T*> { using as = void*; };
template <> struct passed<long> { using as = long long; };
template <> struct passed<unsigned long> { using as = unsigned long long; };
template <> struct passed<char> { using as = signed char; };
template <class R, class... A>
__device__ auto signature(R (*)(A...)) -> typename passed<R>::as (*)(typename passed<A>::as...);
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
}
"""
# Two functions from one source must not link it twice.
_copies: dict[str | bytes, LinkableCode] = {}


@functools.lru_cache(maxsize=256)
def _check(source: str, name: str, preamble: str, signature: str) -> None:
    """Raise CompileError unless the source compiles and defines the function as declared.

    Numba would link a function of other types, and would report errors without the compiler's log.
    """
    ours = "devkit_check::signature((devkit_declared*) nullptr)"
    checks = (
        f"{preamble}{_SAME_SIGNATURE}using devkit_declared = {signature};\n"
        f'extern "C" __device__ decltype({name}) {name};\n'
        f"static_assert(devkit_check::same<decltype(devkit_check::signature({name})), "
        f'decltype({ours})>,\n  "Python declares {name} as {signature}");\n'
    )
    compiler.compile_source(
        f'{source}\n#line 1 "declared"\n{checks}', f"{name}.cu", architecture_for(None)
    )


def _fits(given: types.Type, parameter: types.Type) -> bool:
    if isinstance(given, types.Array) and isinstance(parameter, types.CPointer):
        return bool(given.dtype == parameter.dtype)
    return converts(given, parameter)


def _argument(value: Value, parameter: types.Type) -> Value:
    if not isinstance(value.type, types.Array):
        return converted(value, parameter)
    fields = value.context.make_array(value.type)(value.context, value.builder, value.llvm)
    return value.beside(parameter, fields.data)


def _plan(
    declared: Prototype,
    files: list[LinkableCode],
    fallback: DeviceFunction | None,
    given: tuple[types.Type, ...],
) -> Plan:
    parameters = declared.parameters
    if len(given) != len(parameters) or not all(map(_fits, given, parameters)):
        expected, got = (", ".join(map(describe, listed)) for listed in (parameters, given))
        raise refuse(f"{declared.name} takes ({expected}), and got ({got})")
    if isinstance(files[0], cuda.CUSource):
        text = files[0].data if isinstance(files[0].data, str) else files[0].data.decode()
        _check(text, declared.name, declared.preamble(), declared.spelled())
    portable = plan_call(fallback, *parameters) if fallback else None

    def emit(site: Value, *values: Value) -> ir.Value:
        for file in files:
            libraries.link_with(site.context, file)
        arguments = list(map(_argument, values, parameters))

        def native() -> list[ir.Value]:
            return [declared.call(site, arguments) or site.llvm]

        def emulated() -> list[ir.Value]:
            assert portable
            result = site.beside(portable.result, portable.emit(*arguments, site=site))
            return [
                site.llvm
                if declared.result == types.none
                else converted(result, declared.result).llvm
            ]

        if not portable:
            return native()[0]
        return branch(
            site.builder, is_at_least(site.builder, OLDEST_ARCHITECTURE), native, emulated
        )[0]

    return Plan(declared.result, emit, needs_site=True)


def function(
    code: Code | compiler.Linkable,
    name: str,
    result: CppType | None,
    *parameters: CppType,
    portable: Callable[..., object] | None = None,
) -> DeviceFunction:
    """Return a function through which kernels call an `extern "C"` device function.

    Args:
        code: C++ source, LTO-IR, PTX or a `Code` that defines it.
        name: Its C symbol.
        result: The type of its result, or None for void.
        *parameters: The type of each parameter, as for `compile`. A `pointer` takes an array.
        portable: A Python function that runs in its place on the emulator.

    Raises:
        TypeError: `code` or `portable` is none of these.
        ValueError: `name` is no C identifier, a type is not supported, or bytes are neither LTO-IR
            nor PTX. Errors in C++ source are raised when a kernel that calls it is compiled.

    Example:
        >>> source = 'extern "C" __device__ float twice(float x) { return 2 * x; }'
        >>> twice = dk.cpp.function(source, "twice", np.float32, np.float32)
    """
    if portable is not None and not callable(portable):
        raise TypeError(f"portable must be a function, not {type(portable).__name__}")
    declared, files = prototype(name, result, parameters), files_of("code", code)
    if not isinstance(code, LinkableCode):
        files[0] = _copies.setdefault(files[0].data, files[0])
    fallback = portable and inlined(getattr(portable, "py_func", portable))

    def call_cpp(*given: types.Type) -> Plan:
        return _plan(declared, files, fallback, given)

    call_cpp.__name__ = name
    return device_function(call_cpp)
