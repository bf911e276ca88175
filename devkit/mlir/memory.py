"""Serving numba-cuda-mlir's arrays from the pool that serves numba-cuda's."""

from collections.abc import Callable

from numba import cuda
from numba_cuda_mlir.numba_cuda.cudadrv import driver

from ..memory import plugin


def allocate(
    original: Callable[..., driver.MemoryPointer], manager: driver.NumbaCUDAMemoryManager, size: int
) -> driver.MemoryPointer:
    """Allocate for that compiler's default memory manager, through devkit's if that is on."""
    if not plugin.is_chosen():
        return original(manager, size)
    with cuda.gpus[manager.context.device.id]:
        block = cuda.current_context().memalloc(size)
    return driver.MemoryPointer(manager.context, block.device_pointer, size, finalizer=block.free)
