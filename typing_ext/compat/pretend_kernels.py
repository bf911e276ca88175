"""Putting a pretend loader and launcher under Numba's own dispatcher.

Numba still types, lowers, caches and marshals. Only linking for a card, loading and the launch
itself are replaced, so a kernel that was compiled here also runs on a real GPU afterwards.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from cuda.core._utils.cuda_utils import CUDAError
from numba.cuda import config, dispatcher
from numba.cuda.args import ArgHint
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.cudadrv import devicearray, driver
from numba.cuda.np.numpy_support import strides_from_shape

from . import assembly, workarounds
from .kernel_code import KernelCode
from .temporary import replaced, wrapped

_MOST_THREADS, _REGISTERS = 1024, 65536
_CONSTANT = re.compile(r"(?m)^(?:\.\w+ )?\.const .*?\.[bfsu](\d+) [^\s\[]+(?:\[(\d+)\])?")
_RESOURCES = {
    "regs": r"used (\d+) registers",
    "shared": r"(\d+) bytes smem",
    "local": r"(\d+) (?:bytes )?stack",
}


class InvalidLaunch(CUDAError, ValueError):
    """A launch's geometry is one that a GPU refuses, where cuda.core raises its CUDAError."""


class Runnable(Protocol):
    """A kernel on the pretend device."""

    def launch(
        self, grid: Sequence[int], block: Sequence[int], shared: int, values: Sequence[object]
    ) -> None: ...

    def address_of(self, variable: str) -> int: ...


class Function:
    """Stands in for Numba's loaded function, and for its module."""

    initialized = True

    def __init__(self, library: CUDACodeLibrary, load: Callable[[KernelCode], Runnable]) -> None:
        self._code = _code_of(library)
        self.name, self.kernel = self._code.entry, load(self._code)
        self.most_threads = self._code.launch_bound() or _MOST_THREADS
        self.module = self.handle = self

    @functools.cached_property
    def attrs(self) -> driver.FuncAttr:
        """The resources that the kernel takes on a GPU, for which it is really linked."""
        architecture = *workarounds.ASSUMED_CAPABILITY, "a"
        report = assembly.link_report(self._code.library, architecture)
        used = {
            name: max(map(int, re.findall(pattern, report, re.IGNORECASE)), default=0)
            for name, pattern in _RESOURCES.items()
        }
        constants = _CONSTANT.findall(self._code.library.get_asm_str(architecture))
        used["const"] = sum(int(bits) // 8 * int(count or 1) for bits, count in constants)
        fitting = _REGISTERS // max(used["regs"] + -used["regs"] % 8, 1) // 128 * 128
        return driver.FuncAttr(**used, maxthreads=min(self.most_threads, fitting))

    def get_global_symbol(self, name: str) -> tuple[driver.MemoryPointer, int]:
        """Return one of the 32-bit variables in which a debug kernel leaves an exception."""
        address = driver.binding.CUdeviceptr(self.kernel.address_of(name))
        return driver.MemoryPointer(None, address, 4), 4


def to_device(value: object, stream: object, copy: bool) -> tuple[devicearray.DeviceNDArray, bool]:
    """Return a kernel's argument as a device array, and whether that is a new one."""
    return devicearray.auto_device(value, stream=stream, copy=copy)


def copy_back(array: devicearray.DeviceNDArray, host: object) -> None:
    """Copy the bytes of an array that `to_device` made to the array or record that it came from."""
    driver.device_to_host(host, array, array.alloc_size)


def geometry_of(view: Any) -> tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any]]:
    """Return the address, shape, strides and dtype of what a hint's `to_device` returns."""
    layout, shape = view._layout, tuple(view.shape)
    strides = layout.strides_in_bytes or strides_from_shape(
        shape=shape,
        itemsize=view.dtype.itemsize,
        c_contiguous=layout.is_contiguous_c,
        f_contiguous=layout.is_contiguous_f,
    )
    return view.ptr or 0, shape, tuple(strides), view.dtype


def _bind_and_launch(reference: weakref.ref[dispatcher._Kernel], *args: Any) -> None:
    kernel: Any = reference()
    if not workarounds.is_pretending:
        del kernel.launch
        kernel.bind()
    type(kernel).launch(kernel, *args)


def _bind_later(kernel: dispatcher._Kernel) -> None:
    """Leave a kernel's set-up, such as its carveout, to its first launch on a real GPU."""
    kernel.is_for_emulator = True
    has_carveout = kernel.shared_memory_carveout is not None
    if has_carveout or kernel.library._setup_functions or config.CUDA_NRT_STATS:
        kernel.launch = functools.partial(_bind_and_launch, weakref.ref(kernel))


def _prepare(original: Callable[..., object], kernel: Any, *args: Any, **keywords: Any) -> object:
    """Configure a launch, for a dispatcher that may have been made before the pretence began."""
    workarounds.compile_declared(kernel)
    for parameters, loaded in list(kernel.overloads.items()):
        if isinstance(loaded, dispatcher._Kernel) and not hasattr(loaded.library, "compile_again"):
            loaded.library.compile_again = functools.partial(
                dispatcher._Kernel, kernel.py_func, parameters, **kernel.targetoptions
            )
    return original(kernel, *args, **keywords)


def _code_of(library: CUDACodeLibrary) -> KernelCode:
    """Return a kernel's code. One that was compiled for a real GPU may lack notes, or any IR."""
    code = KernelCode.compiled(library)
    if code.source_file() is None and hasattr(library, "compile_again"):
        return KernelCode.compiled(library.compile_again().library)
    return code


def _launch(stream: object, shape: SimpleNamespace, kernel: Runnable, *values: object) -> None:
    kernel.launch(shape.grid, shape.block, shape.shmem_size, values)


@contextlib.contextmanager
def loading_with(
    load: Callable[[KernelCode], Runnable], adapt: Callable[[ArgHint], ArgHint]
) -> Iterator[None]:
    """Send each plain launch to what `load` returns, with `adapt` around each array's hint."""

    def function_of(library: CUDACodeLibrary) -> Function:
        if load not in library._cufunc_cache:
            library._cufunc_cache[load] = Function(library, load)
        return library._cufunc_cache[load]

    kernels = dispatcher.CUDADispatcher
    forget_configurations = kernels.configure.cache_clear  # They hold the handles of streams.
    with (
        replaced(CUDACodeLibrary, "get_cufunc", function_of),
        replaced(dispatcher._Kernel, "bind", _bind_later),
        replaced(dispatcher, "LaunchConfig", SimpleNamespace),
        replaced(dispatcher, "launch", _launch),
        wrapped(dispatcher, "wrap_arg", lambda original, value: adapt(original(value))),
        wrapped(kernels, "__getitem__", _prepare),
        wrapped(kernels, "forall", _prepare),
    ):
        try:
            yield
        finally:
            forget_configurations()
