"""Taking the cubin out of a compiled kernel, and making a kernel of a cubin."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from cuda.core import ObjectCode
from numba import cuda
from numba.cuda import types, utils
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv.driver import CudaPythonFunction
from numba.cuda.dispatcher import CUDADispatcher, _Kernel
from numba.cuda.typing import signature

CompiledKernel: TypeAlias = _Kernel
compiler_lock = global_compiler_lock
forget_linked_files = utils.cached_file_read.cache_clear  # Numba reads each file only once.


def current_architecture() -> tuple[int, int, str]:
    major, minor = cuda.current_context().device.compute_capability
    return major, minor, "a" if major >= 9 else ""


def cubin_of(loaded: _Kernel) -> tuple[str, bytes] | None:
    """Return the kernel's entry name and cubin, or None if a launch needs more than those."""
    library = loaded._codelibrary
    callbacks = *library._setup_functions, *library._teardown_functions
    if (
        loaded.debug
        or loaded.cooperative
        or loaded.launch_config_sensitive
        or library.referenced_objects
        or any(getattr(file, "nrt", False) for file in library._linking_files)
        or not all(getattr(f, "__module__", "").startswith("numba.cuda.") for f in callbacks)
    ):
        return None
    return loaded.entry_name, bytes(library.get_cubin().code)


class _StoredLibrary(CUDACodeLibrary):
    """A library that holds only a cubin, and compiles the kernel for any other architecture."""

    compiled: Callable[[], _Kernel]

    def get_cufunc(self) -> CudaPythonFunction:
        if current_architecture() in self._cubin_cache:
            return super().get_cufunc()
        return self.compiled()._codelibrary.get_cufunc()


def kernel_of(entry: str, cubin: bytes) -> _Kernel:
    """Make a kernel from a cubin that was built for the current GPU's architecture."""
    library = _StoredLibrary(None, entry, entry)
    library._cubin_cache[current_architecture()] = ObjectCode.from_cubin(cubin)
    return _Kernel._rebuild(False, entry, None, library, False, False, None, [])


def restore(
    kernel: CUDADispatcher, parameters: tuple[types.Type, ...], entry: str, cubin: bytes
) -> _Kernel:
    """Add a stored cubin to the kernel as its overload for `parameters`, for plain launches too.

    Anything that needs more than the cubin, such as `inspect_asm`, compiles the kernel after all.
    """
    options, loaded = kernel.targetoptions, kernel_of(entry, cubin)
    library = loaded._codelibrary
    library.compiled = functools.cache(lambda: _Kernel(kernel.py_func, parameters, **options))
    loaded.signature = signature(types.void, *parameters)
    loaded.lineinfo, loaded.extensions = options.get("lineinfo"), options.get("extensions") or []
    if (carveout := options.get("shared_memory_carveout")) is not None:
        loaded.shared_memory_carveout = loaded._parse_carveout(carveout)

    def inspect(name: str, *args: Any, **keywords: Any) -> object:
        return getattr(library.compiled(), name)(*args, **keywords)

    for name in ("inspect_llvm", "inspect_asm", "inspect_lto_ptx", "inspect_types"):
        setattr(loaded, name, functools.partial(inspect, name))
    loaded.bind()
    kernel.add_overload(loaded, parameters)
    return loaded
