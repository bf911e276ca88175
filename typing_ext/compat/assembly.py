"""Compiling a kernel in order to inspect it, which needs no GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cuda.core import LinkerOptions
from llvmlite import ir as llvm_ir
from numba.cuda import dispatcher, types
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.compiler import CUDACompileResult, kernel_fixup
from numba.cuda.core import ir
from numba.cuda.core.annotations.type_annotations import TypeAnnotation
from numba.cuda.cudadrv import driver, nvvm

from .kernels import Architecture, entry_function, lower


class _VerboseLinker(driver._Linker):
    def _get_linker_options(self, ptx: bool) -> LinkerOptions:
        options = super()._get_linker_options(ptx)
        options.verbose = options.no_cache = True
        options.__post_init__()
        return options


@dataclass(frozen=True)
class Assembly:
    """A kernel's code at each step, and the assembler's `report` on it.

    `ptx` is what Numba made, and `linked_ptx` is that with any linked C++ inlined.
    """

    ptx: str
    linked_ptx: str
    report: str
    cubin: bytes


def lower_as_kernel(
    kernel: dispatcher.CUDADispatcher,
    parameters: Sequence[types.Type],
    cc: Architecture,
    lines: bool = False,
) -> CUDACompileResult:
    """Lower a kernel, and turn its function into an entry point with its launch bounds."""
    options, lowered = kernel.targetoptions, lower(kernel, parameters, cc, lines)
    entry = entry_function(lowered)
    entry.capability = cc[:2]
    kernel_fixup(entry, options.get("debug"))
    nvvm.set_launch_bounds(entry, options.get("launch_bounds"))
    return lowered


def capability_of(entry: llvm_ir.Function) -> tuple[int, int]:
    """Return the compute capability that a kernel's function is being finished for.

    That is the current device's, unless `lower_as_kernel` was given another.
    """
    return getattr(entry, "capability", None) or dispatcher.get_current_device().compute_capability


def _linker_of(library: CUDACodeLibrary, cc: Architecture) -> _VerboseLinker:
    linker = _VerboseLinker(library._max_registers, cc=cc, lto=library._lto)
    library._link_all(linker, cc)
    return linker


def link_report(library: CUDACodeLibrary, cc: Architecture) -> str:
    """Link a compiled kernel, and return the assembler's report on it."""
    linker = _linker_of(library, cc)
    linker.complete()
    return str(linker.info_log)


def assemble(
    kernel: dispatcher.CUDADispatcher, parameters: Sequence[types.Type], cc: Architecture
) -> Assembly:
    """Compile a kernel, and link it as a launch would."""
    options, lowered = kernel.targetoptions, lower_as_kernel(kernel, parameters, cc)
    library = lowered.library
    library.needs_cudadevrt = library.use_cooperative
    ptx = linked_ptx = library.get_asm_str(cc)
    files = list(options.get("link") or ())
    if any(name in ptx for name in dispatcher.reshape_funcs):
        files.append(os.path.join(os.path.dirname(dispatcher.__file__), "reshape_funcs.cu"))
    for file in files:
        library.add_linking_file(file)
    linker = _linker_of(library, cc)
    cubin, report = bytes(linker.complete().code), linker.info_log
    if library._linking_files and all(code.code_type == "ltoir" for code in linker._object_codes):
        linked_ptx = bytes(linker.get_linked_ptx()).decode()
    return Assembly(ptx, linked_ptx, report, cubin)


def assemble_ptx(ptx: str, cc: Architecture, max_registers: int | None) -> Assembly:
    """Assemble the linked PTX that another compiler made."""
    linker = _VerboseLinker(max_registers, cc=cc)
    linker.add_ptx(ptx.encode())
    cubin = bytes(linker.complete().code)
    return Assembly(ptx, ptx, linker.info_log, cubin)


def keep_the_types(
    original: Callable[..., CUDACompileResult], *args: Any, **keywords: Any
) -> CUDACompileResult:
    """Compile a device function, and leave its types on its library for `typed_steps`."""
    lowered = original(*args, **keywords)
    lowered.library.typed = lowered.type_annotation
    return lowered


@dataclass(frozen=True)
class Step:
    """One operator or call in a kernel. `literals` has each constant operand's value, or None."""

    file: str
    line: int
    result: types.Type
    operands: tuple[types.Type, ...]
    literals: tuple[object, ...]


def _steps_of(typed: TypeAnnotation) -> Iterator[Step]:
    assignments = [step for block in typed.blocks.values() for step in block.find_insts(ir.Assign)]
    constants = {
        step.target.name: step.value.value
        for step in assignments
        if isinstance(step.value, (ir.Const, ir.Global, ir.FreeVar))
    }
    for step in assignments:
        kind = getattr(step.value, "op", None)
        if kind in ("binop", "inplace_binop", "call") and (call := typed.calltypes.get(step.value)):
            given = step.value.args if kind == "call" else (step.value.lhs, step.value.rhs)
            yield Step(
                step.loc.filename,
                step.loc.line,
                call.return_type,
                tuple(typed.typemap[variable.name] for variable in given),
                tuple(constants.get(variable.name) for variable in given),
            )


def typed_steps(lowered: CUDACompileResult) -> Iterator[Step]:
    """Yield the operators and calls of a kernel, and of the device functions that it calls."""
    libraries = dict.fromkeys(lowered.library.linking_libraries)
    for typed in (lowered.type_annotation, *(getattr(lib, "typed", None) for lib in libraries)):
        yield from _steps_of(typed) if typed else ()
