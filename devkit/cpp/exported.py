"""A Python function under a C symbol."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from typing_ext.codegen.define import Plan, Value, device_function, inlined, plan_call
from typing_ext.compat import libraries, types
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
from .prototypes import prototype


@dataclass(frozen=True)
class Code:
    """`data` is the "ltoir" or "ptx" that `output` names. `declaration` is for C++ to include."""

    name: str
    output: str
    cc: tuple[int, int]
    declaration: str
    data: bytes = field(repr=False)
    _needed: tuple[Any, ...] = field(repr=False)

    def object_codes(self) -> list[Any]:
        """For cuda.core's Linker: the function, and the C++ that it calls."""
        return [compiler.object_code(file, architecture_for(self.cc)) for file in self._files()]

    def _files(self) -> list[Any]:
        return [compiler.linkable(self.name, self.data), *self._needed]


def converted(value: Value, numba_type: Any) -> Value:
    format = format_of(numba_type)
    if format is None or value.type == numba_type:
        return value
    return value.beside(numba_type, operand(value, format, count_of(numba_type)))


def converts(given: Any, wanted: Any) -> bool:
    source, target = format_of(given), format_of(wanted)
    if not (source and target):
        return bool(given == wanted)
    return count_of(given) in (1, count_of(wanted)) and bool(target.part or not source.part)


def _definer(function: Any, declared: Prototype) -> Any:
    is_plain = inspect.isfunction(function) and not hasattr(function, "__wrapped__")
    callee = inlined(function) if is_plain else function

    @device_function
    def define() -> Plan:
        call = plan_call(callee, *declared.parameters)
        if declared.result != types.none and not converts(call.result, declared.result):
            returned, wanted = describe(call.result), describe(declared.result)
            raise refuse(f"{declared.name} returns {returned}, and is declared to return {wanted}")

        def body(site: Value, *arguments: Value) -> Any:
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
    function: Any,
    result: Any,
    *parameters: Any,
    name: str | None = None,
    output: str = "ltoir",
    cc: tuple[int, int] | None = None,
) -> Code:
    """Compile a Python or device function, for C++ to call as `name`. Needs no GPU.

    `result` is a type, or None. Types are NumPy's, devkit's vectors and complex types, or a
    `pointer`. The result is converted to its type.
    """
    if not callable(function):
        raise TypeError(f"function must be a function, not {type(function).__name__}")
    checks.require_choice("output", output, ("ltoir", "ptx"))
    name = getattr(function, "__name__", None) if name is None else name
    declared, target = prototype(name, result, parameters), architecture_for(cc)

    def to_entry(compiled: tuple[bytes, list[Any]], _: Any) -> Entry:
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


def files_of(name: str, code: Any) -> list[Any]:
    """What to link for a `Code`, or for anything that `linkable` takes."""
    return code._files() if isinstance(code, Code) else [compiler.linkable(name, code)]
