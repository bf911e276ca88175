"""Every attribute of numba-cuda-mlir that the bridge replaces, in one table.

None changes a kernel that uses nothing of devkit's.
"""

from numba_cuda_mlir import extending
from numba_cuda_mlir.descriptor import MLIRDispatcher

from typing_ext.codegen.define import jitted
from typing_ext.compat.extensions import type_values_as
from typing_ext.compat.patches import Patch, apply

from ..runtime.launch.steps import OTHER_COMPILERS
from . import inference, kernels, lowering, memory

_TYPING = "numba_cuda_mlir.descriptor:MLIRTypingContext"
_LOWERING = "numba_cuda_mlir.mlir_lowering:MLIRLower"
_WRAPPERS = (
    (_TYPING, "resolve_value_type", inference.type_value),
    (_TYPING, "resolve_function_type", inference.type_call),
    (_TYPING, "resolve_getattr", inference.type_attribute),
    (_TYPING, "resolve_setitem", inference.type_assignment),
    (_LOWERING, "lower_function_body", lowering.lower_body),
    (_LOWERING, "lower_assign", lowering.lower_assignment),
    (_LOWERING, "lower_setitem", lowering.lower_store),
    (_LOWERING, "allocate_stack_space_for_vars_with_multiple_assigns", lowering.allocate_variables),
    ("numba_cuda_mlir.descriptor:_ArgMarshaller", "_call_impl", kernels.launch_plainly),
    (
        "numba_cuda_mlir.numba_cuda.cudadrv.driver:NumbaCUDAMemoryManager",
        "memalloc",
        memory.allocate,
    ),
)


def install() -> None:
    for owner, attribute, wrapper in _WRAPPERS:
        apply(Patch(owner, attribute, wrapper, "import", why=wrapper.__doc__ or ""))
    OTHER_COMPILERS[MLIRDispatcher] = kernels.COMPILER
    # A stage is compiled by numba-cuda, and so are the device functions that it calls.
    type_values_as(MLIRDispatcher, lambda function: jitted(function.py_func)._numba_type_)
    extending.refresh_registries(include_uninitialized_cuda=False)
