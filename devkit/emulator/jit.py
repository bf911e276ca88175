"""LLVM for this machine."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from .errors import EmulatorError

_serial_numbers = itertools.count()


@functools.cache
def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(
        llvm.get_host_cpu_name(), features, opt=1, reloc="pic", codemodel="small"
    )


@functools.cache
def _engine() -> Any:
    """ORC raises for a symbol that it cannot find, where MCJIT would abort the process."""
    _machine()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def parse(text: str) -> Any:
    header = (
        f'target triple = "{_machine().triple}"\ntarget datalayout = "{_machine().target_data}"\n'
    )
    try:
        return llvm.parse_assembly(header + text)
    except RuntimeError as error:
        raise EmulatorError(f"the CPU emulator cannot read this kernel's IR: {error}") from None


def transform(module: Any, *passes: str) -> None:
    manager = llvm.create_new_module_pass_manager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))


def load(
    text: str,
    exports: Sequence[str],
    imports: dict[str, int] | None = None,
    beside: Any = None,
    passes: Sequence[str] = (),
) -> Any:
    """Machine code, as a mapping from each export to its address."""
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
