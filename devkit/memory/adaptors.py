"""CuPy and torch, allocating from the same pool as Numba."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from numba import cuda

from .driver import CudaAPIError
from .journal import logger
from .plugin import install, manager_of
from .pointer import Pointer

if TYPE_CHECKING:
    import cupy
    import torch

_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _allocate(device: int, size: int) -> Pointer:
    manager = manager_of(cuda.gpus[device].get_primary_context())
    manager.initialize()
    return manager.memalloc(size)


def cupy_allocator(size: int) -> "cupy.cuda.MemoryPointer":
    """Return `size` bytes of devkit's pool on CuPy's current GPU, as CuPy's allocators do.

    Raises RuntimeError if devkit's allocator is off, and Numba's CudaAPIError when out of memory.

        dk.memory.install()
        cupy.cuda.set_allocator(dk.memory.cupy_allocator)
    """
    import cupy

    device = cupy.cuda.get_device_id()
    block = _allocate(device, size)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size, block, device), 0)


@functools.cache
def _torch_allocator() -> "torch._C._cuda_CUDAAllocator":
    import torch

    blocks: dict[int, Pointer] = {}

    @ctypes.CFUNCTYPE(_POINTER, _SIZE, _INT, _POINTER)
    def allocate(size: int, device: int, stream: int) -> int:
        try:
            block = _allocate(device, size)
        except (CudaAPIError, RuntimeError, ValueError) as error:
            logger.info("torch got no memory: %s", error)
            return 0  # torch then raises its own error.
        blocks[block.address] = block
        return int(block.address)

    @ctypes.CFUNCTYPE(None, _POINTER, _SIZE, _INT, _POINTER)
    def free(address: int, size: int, device: int, stream: int) -> None:
        del blocks[address]

    allocator = torch._C._cuda_customAllocator(
        *(ctypes.cast(callback, _POINTER).value for callback in (allocate, free))
    )
    # torch may call back while the interpreter takes its modules apart.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((allocator, allocate, free)))
    return allocator


@contextlib.contextmanager
def use_for_torch() -> Iterator[None]:
    """Return a context in which this thread's new tensors on torch's current GPU use the pool.

    torch caches what they free until the block ends, and `torch.cuda.empty_cache()` returns
    the memory of those that outlive it. Raises what `install`, which it calls, raises.

        with dk.memory.use_for_torch():
            y = torch.ones(1000, device="cuda")
    """
    import torch

    install()
    torch.cuda.init()
    # A bad setting must be raised here, and not inside a callback.
    manager_of(cuda.gpus[torch.cuda.current_device()].get_primary_context())._require_arena()
    with torch.cuda.use_mem_pool(torch.cuda.MemPool(_torch_allocator())):
        yield
