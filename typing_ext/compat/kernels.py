"""Compiling, loading and launching kernels by Numba's private paths."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from numba import cuda
from numba.cuda import types, utils
from numba.cuda.compiler import compile_cuda
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import devicearray, driver, nvvm
from numba.cuda.descriptor import cuda_target
from numba.cuda.typing import signature

DeviceArray, DeviceRecord = devicearray.DeviceNDArrayBase, devicearray.DeviceRecord


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The state that Numba's typing expects, for use outside a compile."""
    with global_compiler_lock, utils.numba_target_override():
        cuda_target.target_context.refresh()
        yield


def parameter_types(kernel: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The types that the kernel takes `given` as: itself, unless it has explicit signatures."""
    if kernel._can_compile:
        return given
    declared = vars(kernel).get("_declared_types") or list(kernel.overloads)
    cases = [signature(types.void, *parameters) for parameters in declared]
    with compiling():
        chosen = cuda_target.typing_context.resolve_overload(kernel.py_func, cases, given, {})
    if chosen is None:
        raise TypeError(f"{kernel.__name__} is declared for {declared}, and got {given}")
    return tuple(chosen.args)


def lower(kernel: Any, parameters: Sequence[Any], cc: tuple[Any, ...], lines: bool = False) -> Any:
    """Type and lower a kernel with its own options. Needs no GPU."""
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


def entry_function(lowered: Any) -> Any:
    """The kernel's llvmlite function: a pointer for the result, then the parameters."""
    return lowered.library.get_function(lowered.fndesc.llvm_func_name)


def ir_modules(lowered: Any) -> list[str]:
    """The IR of a kernel and all that it calls, the kernel's own first."""
    return [nvvm.llvm_replace(text) for text in dict.fromkeys(lowered.library.llvm_strs)]


def linked_sources(lowered: Any) -> list[str]:
    """The C++ that Numba would link in, such as its shims for half precision."""
    files = lowered.library._linking_files
    return [f.data for f in files if isinstance(f, cuda.CUSource) and isinstance(f.data, str)]


def raised_exception(lowered: Any, status: int) -> tuple[type[BaseException], tuple[Any, ...]]:
    kind, args, _ = lowered.call_helper.get_exception(status)
    return kind, tuple(args or ())


def libdevice_bitcode() -> bytes:
    return bytes(nvvm.LibDevice().get())


def host_helper_address(name: str) -> int | None:
    """Numba's CPU build of a C helper that it links into kernels."""
    from numba import _helperlib

    return _helperlib.c_helpers.get(name.removeprefix("numba_"))


def handle_of(loaded: Any) -> int:
    """A CUkernel."""
    loaded.bind()
    return int(loaded._codelibrary.get_cufunc().handle)


def launch_through_numba(
    loaded: Any, values: list[Any], grid: Any, block: Any, stream: int, shared: int
) -> None:
    """For debug and cooperative kernels. `values` are the parameters, as ctypes objects."""
    marshalled = SimpleNamespace(
        **vars(loaded),
        argument_types=[None],
        _prepare_args=lambda _type, given, _stream, _cleanups, out: out.extend(given),
    )
    core_stream = driver._to_core_stream(cuda.external_stream(stream) if stream else 0)
    type(loaded).launch(marshalled, [values], grid, block, core_stream, shared)


def address_of(array: Any) -> int:
    return int(array.device_ctypes_pointer.value or 0)


def plain_launch_array(address: int, shape: Any, strides: Any, dtype: Any, size: int) -> Any:
    """What an ArgHint hands to a plain launch."""
    layout = SimpleNamespace(strides_in_bytes=strides, is_contiguous_c=True, is_contiguous_f=False)
    return SimpleNamespace(ptr=address, shape=shape, dtype=dtype, size=size, _layout=layout)
