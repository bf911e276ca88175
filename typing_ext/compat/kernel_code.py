"""A kernel's IR, whether devkit had it lowered or Numba compiled it for a plain launch."""

import functools
import re
import urllib.parse
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numba import cuda
from numba.cuda import types
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.compiler import CUDACompileResult
from numba.cuda.cudadrv import nvvm
from numba.cuda.dispatcher import CUDADispatcher

from . import kernels, notes
from .workarounds import ASSUMED_CAPABILITY

ExceptionOf = Callable[[int], tuple[type[BaseException], tuple[object, ...]]]


def _exception_of(
    lowered: CUDACompileResult, status: int
) -> tuple[type[BaseException], tuple[object, ...]]:
    kind, args, _ = lowered.call_helper.get_exception(status)
    return kind, tuple(args or ())


def ir_modules(library: CUDACodeLibrary) -> list[str]:
    """Return the IR of a kernel, followed by that of everything that it calls."""
    return [nvvm.llvm_replace(text) for text in dict.fromkeys(library.llvm_strs)]


@dataclass(frozen=True)
class KernelCode:
    """A kernel's library, in which the function called `entry` is the kernel.

    An entry that Numba has only lowered takes a pointer for a result before its parameters, and
    returns a status. In a debug kernel, `exception_of` gives the exception that a status stands
    for. An entry that Numba has compiled returns nothing, and leaves exceptions in variables.
    """

    name: str
    library: CUDACodeLibrary
    entry: str
    exception_of: ExceptionOf | None = None

    @classmethod
    def of_dispatcher(
        cls, kernel: CUDADispatcher, parameters: Sequence[types.Type]
    ) -> "KernelCode":
        """Lower a kernel, unless Numba has compiled it on the pretend device already."""
        is_debug = kernel.targetoptions.get("debug")
        loaded = kernel.overloads.get(tuple(parameters))
        if getattr(loaded, "is_for_emulator", False) and not is_debug:
            return cls.compiled(loaded.library)
        with notes.taking_notes:
            lowered = kernels.lower(kernel, parameters, ASSUMED_CAPABILITY)
        exception_of = functools.partial(_exception_of, lowered) if is_debug else None
        entry = kernels.entry_function(lowered).name
        return cls(kernel.__name__, lowered.library, entry, exception_of)

    @classmethod
    def compiled(cls, library: CUDACodeLibrary) -> "KernelCode":
        """Return the code of a kernel that Numba has compiled."""
        return cls(library.name.rpartition(".")[2], library, library._entry_name)

    def modules(self) -> list[str]:
        return ir_modules(self.library)

    def linked_sources(self) -> list[str]:
        """Return the C++ that Numba would link in, such as its shims for half precision."""
        files = self.library._linking_files
        return [f.data for f in files if isinstance(f, cuda.CUSource) and isinstance(f.data, str)]

    def source_file(self) -> str | None:
        """Return the file that the kernel's lines count in, or None if it has no notes."""
        found = re.search(rf"(?m)^ +; {notes.SOURCE_PREFIX}(\S+)", self.library.llvm_strs[0])
        return urllib.parse.unquote(found[1], errors="surrogateescape") if found else None

    def launch_bound(self) -> int | None:
        """Return the most threads that `launch_bounds` allows a compiled kernel's blocks."""
        found = re.search(r'!"maxntidx", i32 (\d+)', self.library.llvm_strs[0])
        return int(found[1]) if found else None
