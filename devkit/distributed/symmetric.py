"""Memory that every rank allocates alike, for an engine to reach from any of them."""

import math
import operator
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.compat.kernels import DeviceArray
from typing_ext.core.formats import format_of_dtype
from typing_ext.vectors.classes import host_dtype

from ..memory.sizes import round_up
from ..runtime import arrays
from ..runtime.arrays import DTypeLike
from .agreement import Terms, agree
from .context import SymmetricBlock, require_context
from .transports import Backend, Engine, seen_as_bytes

_PAGE_BYTES = 4096


def allocate_symmetric_memory(
    shape: int | tuple[int, ...] | list[int],
    dtype: DTypeLike = np.float32,
    *,
    make_symmetric: bool = False,
    backend: Backend | None = None,
) -> DeviceArray:
    """Return a Numba device array, not initialised, on NCCL or NVSHMEM. All ranks call it.

    Their `shape` and `dtype` must agree; with `make_symmetric`, all get the largest shape.
    `backend` defaults to the first of those two that was initialised.

    Raises RuntimeError before `initialize`, and ValueError on every rank if the ranks disagree or
    neither backend was initialised.

        x = distributed.allocate_symmetric_memory((4096, 1024), np.float16)
    """
    context = require_context()

    def prepare() -> tuple[tuple[Engine[Any], np.dtype[Any]], Terms]:
        engines = {name: t for name, t in context._transports.items() if isinstance(t, Engine)}
        name = next(iter(engines), "") if backend is None else backend
        if name not in engines:
            raise ValueError('symmetric memory needs the backend "nccl" or "nvshmem", initialised')
        extents = [
            operator.index(n) for n in (shape if isinstance(shape, (tuple, list)) else [shape])
        ]
        if min(extents, default=0) < 0:
            raise ValueError(f"shape must have no negative extent, not {shape}")
        format = format_of_dtype(arrays.numpy_dtype(dtype))
        terms: Terms = {
            "backend": name,
            "dtype": str(format),
            "make_symmetric": bool(make_symmetric),
        }
        return (engines[name], host_dtype(format)), terms | {
            "own": extents,
            "shape": None if make_symmetric else extents,
        }

    (engine, element), shapes = agree(context.process_group, "allocate_symmetric_memory", prepare)
    largest = tuple(max(shapes, key=math.prod))
    size = round_up(max(1, math.prod(largest) * element.itemsize), _PAGE_BYTES)
    with context._on_device():
        address, allocation = engine.allocate(size)
        context._allocations[address] = SymmetricBlock(next(context._numbers), engine, allocation)
        whole = cuda.as_cuda_array(seen_as_bytes(address, size))
        strides = arrays.row_major_strides(largest, element.itemsize)
        array = cuda.devicearray.DeviceNDArray(largest, strides, element, gpu_data=whole.gpu_data)
    array._symmetric_address = address
    return array


def free_symmetric_memory(*symmetric_arrays: DeviceArray) -> None:
    """Wait for the GPU, and free the arrays. All ranks call it, with the same ones.

    Raises ValueError on every rank if they differ, or if one is not from
    `allocate_symmetric_memory` or has been freed. Do not use the arrays afterwards.

        distributed.free_symmetric_memory(x, y)
    """
    context = require_context()

    def prepare() -> tuple[list[int], Terms]:
        addresses = [getattr(array, "_symmetric_address", 0) for array in symmetric_arrays]
        if len(context._allocations.keys() & addresses) < len(addresses):
            raise ValueError("an array is not from allocate_symmetric_memory, or is freed twice")
        with context._on_device():
            cuda.synchronize()  # Once all have agreed, none may still be using them.
        return addresses, {"arrays": hash(tuple(context._allocations[a].number for a in addresses))}

    addresses, _ = agree(context.process_group, "free_symmetric_memory", prepare)
    with context._on_device():
        for array, address in zip(symmetric_arrays, addresses, strict=True):
            array._symmetric_address = 0
            block = context._allocations.pop(address)
            block.engine.free(block.memory)
