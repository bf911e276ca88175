"""Compiling, loading and launching kernels by Numba's private paths.

A `kernel` is what `cuda.jit` returns. For one set of parameter types, `lowered` is its IR, and
`loaded` is its compiled code.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types, utils
from numba.cuda.compiler import CUDACompileResult, compile_cuda
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import devicearray, driver, nvvm
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher, _Kernel
from numba.cuda.typing import signature

DeviceArray, DeviceRecord = devicearray.DeviceNDArrayBase, devicearray.DeviceRecord
Architecture = tuple[int, int] | tuple[int, int, str]  # such as (8, 0) or (9, 0, "a")


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Set up the state that Numba's typing expects, for use outside a compile."""
    with global_compiler_lock, utils.numba_target_override():
        cuda_target.target_context.refresh()
        yield


def parameter_types(
    kernel: CUDADispatcher, given: tuple[types.Type, ...]
) -> tuple[types.Type, ...]:
    """Return the explicit signature that accepts `given`, or `given` if the kernel has none."""
    if kernel._can_compile:
        return given
    declared = vars(kernel).get("_declared_types") or list(kernel.overloads)
    cases = [signature(types.void, *parameters) for parameters in declared]
    with compiling():
        chosen = cuda_target.typing_context.resolve_overload(kernel.py_func, cases, given, {})
    if chosen is None:
        raise TypeError(f"{kernel.__name__} is declared for {declared}, and got {given}")
    return tuple(chosen.args)


def lower(
    kernel: CUDADispatcher, parameters: Sequence[types.Type], cc: Architecture, lines: bool = False
) -> CUDACompileResult:
    """Type and lower a kernel with its own options. This needs no GPU."""
    options = kernel.targetoptions
    debug = bool(options.get("debug"))
    nvvm_options = {"fastmath": options.get("fastmath"), "opt": 3 if options.get("opt") else 0}
    with global_compiler_lock, warnings.catch_warnings():
        if lines:  # The user asked for no line numbers, and need not hear that some are missing.
            warnings.filterwarnings("ignore", "Could not find source for function")
        return compile_cuda(
            kernel.py_func,
            types.void,
            tuple(parameters),
            debug=debug,
            lineinfo=not debug and (lines or bool(options.get("lineinfo"))),
            fastmath=options.get("fastmath"),
            nvvm_options=nvvm_options | ({"g": None} if debug else {}),
            cc=cc[:2],
            max_registers=options.get("max_registers"),
            lto=options.get("lto"),
        )


def entry_function(lowered: CUDACompileResult) -> ir.Function:
    """Return the kernel's function, which takes a pointer for the result, then the parameters."""
    return lowered.library.get_function(lowered.fndesc.llvm_func_name)


def libdevice_bitcode() -> bytes:
    return bytes(nvvm.LibDevice().get())


def host_helper_address(name: str) -> int | None:
    """Return the address of Numba's CPU build of a C helper that it links into kernels."""
    from numba import _helperlib

    return _helperlib.c_helpers.get(name.removeprefix("numba_"))


def handle_of(loaded: _Kernel) -> int:
    """Load the kernel if necessary, and return its CUkernel handle."""
    loaded.bind()
    return int(loaded._codelibrary.get_cufunc().handle)


def launch_through_numba(
    loaded: _Kernel,
    values: Sequence[object],
    grid: Sequence[int],
    block: Sequence[int],
    stream: int,
    shared: int,
) -> None:
    """Launch a debug or cooperative kernel. `values` are its parameters, as ctypes objects."""
    marshalled = SimpleNamespace(
        **vars(loaded),
        argument_types=[None],
        _prepare_args=lambda _type, given, _stream, _cleanups, out: out.extend(given),
    )
    core_stream = driver._to_core_stream(cuda.external_stream(stream) if stream else 0)
    type(loaded).launch(marshalled, [values], grid, block, core_stream, shared)


def address_of(array: devicearray.DeviceNDArrayBase) -> int:
    return int(array.device_ctypes_pointer.value or 0)


def plain_launch_array(
    address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any], size: int
) -> SimpleNamespace:
    """Describe device memory in the form that an ArgHint must hand to a plain launch."""
    layout = SimpleNamespace(strides_in_bytes=strides, is_contiguous_c=True, is_contiguous_f=False)
    return SimpleNamespace(ptr=address, shape=shape, dtype=dtype, size=size, _layout=layout)
