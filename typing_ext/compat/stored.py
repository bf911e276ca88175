"""Taking the cubin out of a compiled kernel, and making a kernel of a cubin."""

import functools
from collections.abc import Callable
from typing import Any

from cuda.core import ObjectCode
from numba import cuda
from numba.cuda import types, utils
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.dispatcher import _Kernel
from numba.cuda.typing import signature

compiler_lock = global_compiler_lock
forget_linked_files = utils.cached_file_read.cache_clear  # Numba reads each once a process.


def current_architecture() -> tuple[Any, ...]:
    major, minor = cuda.current_context().device.compute_capability
    return major, minor, "a" if major >= 9 else ""


def cubin_of(loaded: Any) -> tuple[str, bytes] | None:
    """With the entry's name. None if a launch needs more than those."""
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
    compiled: Callable[[], Any]

    def get_cufunc(self) -> Any:
        if current_architecture() in self._cubin_cache:
            return super().get_cufunc()
        return self.compiled()._codelibrary.get_cufunc()


def kernel_of(entry: str, cubin: bytes) -> Any:
    """For the current GPU's architecture."""
    library = _StoredLibrary(None, entry, entry)
    library._cubin_cache[current_architecture()] = ObjectCode.from_cubin(cubin)
    return _Kernel._rebuild(False, entry, None, library, False, False, None, [])


def restore(kernel: Any, parameters: tuple[Any, ...], entry: str, cubin: bytes) -> Any:
    """Add it to the kernel, for plain launches too. What needs more than the cubin compiles."""
    options, loaded = kernel.targetoptions, kernel_of(entry, cubin)
    library = loaded._codelibrary
    library.compiled = functools.cache(lambda: _Kernel(kernel.py_func, parameters, **options))
    loaded.signature = signature(types.void, *parameters)
    loaded.lineinfo, loaded.extensions = options.get("lineinfo"), options.get("extensions") or []
    if (carveout := options.get("shared_memory_carveout")) is not None:
        loaded.shared_memory_carveout = loaded._parse_carveout(carveout)

    def inspect(name: str, *args: Any, **keywords: Any) -> Any:
        return getattr(library.compiled(), name)(*args, **keywords)

    for name in ("inspect_llvm", "inspect_asm", "inspect_lto_ptx", "inspect_types"):
        setattr(loaded, name, functools.partial(inspect, name))
    loaded.bind()
    kernel.add_overload(loaded, parameters)
    return loaded
