"""Compiling IR into machine code for this host, with llvmlite."""

import functools
import itertools
from collections.abc import Sequence

import llvmlite.binding as llvm

from .errors import EmulatorError

_serial_numbers = itertools.count()


@functools.cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(
        llvm.get_host_cpu_name(), features, opt=1, reloc="pic", codemodel="small"
    )


@functools.cache
def _engine() -> llvm.LLJIT:
    """Return ORC's engine, which raises for a missing symbol where MCJIT would abort."""
    _machine()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def parse(text: str) -> llvm.ModuleRef:
    header = (
        f'target triple = "{_machine().triple}"\ntarget datalayout = "{_machine().target_data}"\n'
    )
    try:
        return llvm.parse_assembly(header + text)
    except RuntimeError as error:
        raise EmulatorError(f"the CPU emulator cannot read this kernel's IR: {error}") from None


def transform(module: llvm.ModuleRef, *passes: str) -> None:
    """Run the passes, which are named as in llvmlite's `add_NAME_pass`."""
    manager = llvm.create_new_module_pass_manager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))


def load(
    text: str,
    exports: Sequence[str],
    imports: dict[str, int] | None = None,
    beside: llvm.ResourceTracker | None = None,
    passes: Sequence[str] = (),
) -> llvm.ResourceTracker:
    """Compile IR, and return a mapping from each export to its address.

    The code may call this process's functions, the `imports`, and the library `beside`.
    """
    module = parse(text)
    builder = llvm.JITLibraryBuilder().add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    if beside is not None:
        builder.add_jit_library(beside.name)
    try:
        module.verify()
        if passes:
            transform(module, *passes)
        builder.add_object_img(_machine().emit_object(module))
        return builder.link(_engine(), f"devkit{next(_serial_numbers)}")
    except RuntimeError as error:
        raise EmulatorError(f"the CPU emulator cannot compile this kernel: {error}") from None
