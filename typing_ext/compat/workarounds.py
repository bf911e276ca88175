"""Wrappers that work around faults of numba-cuda 0.30. `patches.py` says where and why."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.core import sigutils
from numba.cuda.core.base import BaseContext
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv.driver import Device
from numba.cuda.cudadrv.error import CudaSupportError
from numba.cuda.datamodel.models import DataModel
from numba.cuda.debuginfo import DIBuilder
from numba.cuda.dispatcher import CUDADispatcher, _Kernel
from numba.cuda.typing.templates import Signature, make_concrete_template

ASSUMED_CAPABILITY = (9, 0)
is_pretending = False  # This is true while `pretend_device` stands in for the driver.


@functools.cache
def has_gpu() -> bool:
    """Return whether the driver finds a device. The first call initialises the driver."""
    return bool(cuda.is_available())


def assume_a_device(original: Callable[[], Device]) -> Device | SimpleNamespace:
    """Return the current device, or without a GPU a stand-in that has only a capability."""
    if is_pretending or has_gpu():
        return original()
    return SimpleNamespace(compute_capability=ASSUMED_CAPABILITY)


def _refuse_plain_launch(*_: object) -> NoReturn:
    raise CudaSupportError("there is no GPU; devkit.launch runs a kernel on the CPU instead")


def compile_or_declare(
    original: Callable[..., _Kernel],
    kernel: CUDADispatcher,
    sig: Signature | str | tuple[types.Type, ...],
) -> _Kernel | None:
    """Compile the kernel. Without a GPU, only record a signature that `cuda.jit` was given."""
    if is_pretending or has_gpu():
        return original(kernel, sig)
    caller = sys._getframe(2)  # Frame 1 is the function that `patches` put around this one.
    if caller.f_globals["__name__"] != "numba.cuda.decorators":
        _refuse_plain_launch()
    argument_types, _ = sigutils.normalize_signature(sig)
    vars(kernel).setdefault("_declared_types", []).append(argument_types)
    kernel.call = _refuse_plain_launch
    return None


def compile_declared(kernel: CUDADispatcher) -> None:
    """Compile the signatures that were only recorded, now that there is a pretend device."""
    if "_declared_types" not in vars(kernel):
        return
    with global_compiler_lock:
        state = kernel._can_compile, kernel._specialized
        kernel._can_compile, kernel._specialized = True, False
        try:
            for argument_types in vars(kernel).get("_declared_types", ()):
                kernel.compile(argument_types)
        finally:
            kernel._can_compile, kernel._specialized = state
        vars(kernel).pop("call", None)
        vars(kernel).pop("_declared_types", None)


def disable_compile_of_declared(
    original: Callable[..., None], kernel: CUDADispatcher, val: bool = True
) -> None:
    """Disable compiling, also for a kernel whose signatures were only recorded."""
    if "_declared_types" in vars(kernel):
        kernel._can_compile = not val
    else:
        original(kernel, val)


def prefer_the_same_types(
    original: Callable[..., tuple[Any, ...]],
    function: CUDADispatcher,
    args: Sequence[types.Type],
    kws: Mapping[str, types.Type],
) -> tuple[Any, ...]:
    """Narrow a device function's overloads to the one for exactly these types, if it has one."""
    template, parameters, args, kws = original(function, args, kws)
    if same := [case for case in template.cases if case.args == tuple(args)]:
        template = make_concrete_template(template.__name__, template.key, same)
    return template, parameters, args, kws


def view_ml_dtypes_as_integers(original: Callable[[object], object], host: object) -> object:
    """Return a host buffer in a form that the buffer protocol can export."""
    if isinstance(host, np.ndarray) and host.dtype.type.__module__ == "ml_dtypes":
        return host.view(f"u{host.itemsize}")
    return original(host)


def describe_empty_tuples(
    original: Callable[..., ir.DIValue],
    builder: DIBuilder,
    lltype: ir.Type,
    size: int,
    datamodel: DataModel | None = None,
) -> ir.DIValue:
    """Return a variable's debug type, which for an array of size zero is an empty struct."""
    if isinstance(lltype, ir.ArrayType) and not size:
        return original(builder, ir.LiteralStructType([]), size)
    return original(builder, lltype, size, datamodel)


def allocate_bfloat16_as_float16(
    original: Callable[..., ir.Value],
    context: BaseContext,
    builder: ir.IRBuilder,
    shape: Sequence[int],
    dtype: types.Type,
    *args: Any,
    **keywords: Any,
) -> ir.Value:
    """Allocate a shared or local array. In the IR, bfloat16 and float16 are the same type."""
    dtype = types.float16 if dtype == types.bfloat16 else dtype
    return original(context, builder, shape, dtype, *args, **keywords)
