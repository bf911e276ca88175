"""Linking one host module for a kernel, with a body for everything that it calls."""

import functools
from collections.abc import Iterable

import llvmlite.binding as llvm
from llvmlite import ir

from typing_ext.compat import kernels
from typing_ext.compat.kernel_code import KernelCode

from . import definitions, half_operations, heap, jit, math_operations, thread_operations
from .errors import EmulatorError
from .rewrite import for_host

__all__ = [
    "exception_variables",
    "heap",
    "host_module",
    "thread_operations",
]  # Some fill the table.


def _undefined(module: llvm.ModuleRef) -> list[str]:
    names = [function.name for function in module.functions if function.is_declaration]
    return [n for n in names if not (n.startswith(("llvm.", "emu.")) or math_operations.is_libm(n))]


def _prune(module: llvm.ModuleRef, kept: Iterable[str], *passes: str) -> None:
    for value in (*module.functions, *module.global_variables):
        if (
            not value.is_declaration
            and value.name not in kept
            and not value.name.startswith("llvm.")
        ):
            value.linkage = llvm.Linkage.internal
    jit.transform(module, "global_dead_code_eliminate", *passes, "global_dead_code_eliminate")


@functools.lru_cache(maxsize=64)
def _from_libdevice(names: frozenset[str]) -> str:
    module = llvm.parse_bitcode(kernels.libdevice_bitcode())
    _prune(module, names)
    return for_host(str(module))


def _bodies(names: list[str], sources: list[str]) -> list[str]:
    """Return modules that define as many of the functions as the emulator knows."""
    module, in_libdevice = ir.Module(), set()
    for name in names:
        if definition := definitions.lookup(name) or half_operations.shim(name, sources):
            definition.add_to(module, name)
        elif name.startswith("__nv_"):
            in_libdevice.add(name)
    texts = [for_host(str(module))] if module.globals else []
    return texts + ([_from_libdevice(frozenset(in_libdevice))] if in_libdevice else [])


def _described(name: str) -> str:
    if name.startswith("ptx."):
        return f"the inline PTX `{' '.join(name[4:].rpartition(' :: ')[0].split())[:120]}`"
    if name.startswith("NRT_"):
        return f"allocation inside a kernel, by {name}"
    return (
        f"the intrinsic llvm.{name}"
        if name.startswith("nvvm.")
        else f"the external function {name}"
    )


def exception_variables(module: llvm.ModuleRef, entry: str) -> list[str]:
    """Return the names of the variables in which a debug kernel leaves an exception for Numba."""
    names = (variable.name for variable in module.global_variables)
    return [name for name in names if name.startswith(f"{entry}__") and name.endswith("__")]


def host_module(code: KernelCode, kernel_name: str) -> tuple[llvm.ModuleRef, dict[str, int]]:
    """Return the module, and the addresses of the C helpers that it still needs."""
    entry, sources = code.entry, code.linked_sources()
    module = jit.parse("")
    texts = [for_host(text, traced=entry) for text in code.modules()]
    tried: set[str] = set()
    while texts:
        for text in texts:
            module.link_in(jit.parse(text))
        # Folding drops the branches that are for a GPU, with their PTX.
        _prune(module, [entry, *exception_variables(module, entry)], "sroa", "sccp", "simplify_cfg")
        missing = _undefined(module)
        texts = [] if tried.issuperset(missing) else _bodies(missing, sources)
        tried.update(missing)

    helpers = {name: kernels.host_helper_address(name) or 0 for name in _undefined(module)}
    if unknown := sorted({_described(name) for name, address in helpers.items() if not address}):
        raise EmulatorError(
            f"the CPU emulator cannot run {kernel_name}: it uses {', '.join(unknown)}"
        )
    return module, helpers
