"""Faults of numba-cuda 0.30 that stop devkit. Each patch only turns an error into a result."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import debuginfo, dispatcher
from numba.cuda.cudadrv import driver
from numba.cuda.cudadrv.error import CudaSupportError

ASSUMED_CAPABILITY = (9, 0)


@functools.cache
def has_gpu() -> bool:
    """Whether the driver finds a device. The first call initialises the driver."""
    return bool(cuda.is_available())


def install() -> None:
    _restore_row_stack()
    _compile_without_a_device()
    _copy_ml_dtypes_arrays()
    _describe_tuples_of_nothing()


def _restore_row_stack() -> None:
    """NumPy 2.5 removed this alias, which numba-cuda reads on its first compile."""
    vars(np).setdefault("row_stack", np.vstack)


def _compile_without_a_device() -> None:
    """Lowering asks the current device for a capability that the IR does not depend on."""
    current_device = dispatcher.get_current_device
    compile_and_load = dispatcher.CUDADispatcher.compile
    assumed = SimpleNamespace(compute_capability=ASSUMED_CAPABILITY)
    dispatcher.get_current_device = lambda: current_device() if has_gpu() else assumed

    def refuse_plain_launch(*_: Any) -> None:
        raise CudaSupportError("there is no GPU; devkit.launch runs a kernel on the CPU instead")

    @functools.wraps(compile_and_load)
    def compile_or_declare(self: Any, signature: Any) -> Any:
        if has_gpu():
            return compile_and_load(self, signature)
        # A kernel with an explicit signature is loaded as it is decorated.
        if sys._getframe(1).f_globals["__name__"] != "numba.cuda.decorators":
            refuse_plain_launch()
        argument_types, _ = dispatcher.sigutils.normalize_signature(signature)
        vars(self).setdefault("_declared_types", []).append(argument_types)
        self.call = refuse_plain_launch
        return None

    def disable_compile(self: Any, val: bool = True) -> None:
        self._can_compile = not val

    disable_when_loaded = dispatcher.CUDADispatcher.disable_compile
    dispatcher.CUDADispatcher.compile = compile_or_declare
    dispatcher.CUDADispatcher.disable_compile = lambda self, val=True: (
        disable_compile if "_declared_types" in vars(self) else disable_when_loaded
    )(self, val)


def _copy_ml_dtypes_arrays() -> None:
    """Copies go through the buffer protocol, which has no code for bfloat16 or FP8."""
    exportable = driver._workaround_for_datetime

    def as_integers(host: Any) -> Any:
        if isinstance(host, np.ndarray) and host.dtype.type.__module__ == "ml_dtypes":
            return host.view(f"u{host.itemsize}")
        return exportable(host)

    driver._workaround_for_datetime = as_integers


def _describe_tuples_of_nothing() -> None:
    """Line information divides by the size of a tuple's items, and an epilog may have none."""
    describe = debuginfo.DIBuilder._var_type

    def as_empty_struct(self: Any, lltype: Any, size: int, datamodel: Any = None) -> Any:
        if isinstance(lltype, ir.ArrayType) and not size:
            return describe(self, ir.LiteralStructType([]), size)
        return describe(self, lltype, size, datamodel)

    debuginfo.DIBuilder._var_type = as_empty_struct
