"""Memory that every rank allocates alike, for an engine to reach from any of them."""

import math
import operator
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.core.formats import format_of_dtype
from typing_ext.vectors.classes import host_dtype

from ..memory.sizes import round_up
from ..runtime import arrays
from .agreement import agree
from .context import require_context
from .transports import Engine, seen_as_bytes

_PAGE_BYTES = 4096


def allocate_symmetric_memory(
    shape: Any, dtype: Any = np.float32, *, make_symmetric: bool = False, backend: str | None = None
) -> Any:
    """A Numba device array, not initialised, on NCCL or NVSHMEM. All ranks call it.

    Their shapes must agree; with `make_symmetric`, all get the one with the most elements.
    `backend` defaults to the first of those two that was initialised.
    """
    context = require_context()

    def prepare() -> tuple[Any, dict[str, Any]]:
        engines = [name for name, t in context._transports.items() if isinstance(t, Engine)]
        if (name := backend or next(iter(engines), None)) not in engines:
            raise ValueError('symmetric memory needs the backend "nccl" or "nvshmem", initialised')
        extents = [
            operator.index(n) for n in (shape if isinstance(shape, (tuple, list)) else [shape])
        ]
        if min(extents, default=0) < 0:
            raise ValueError(f"shape must have no negative extent, not {shape}")
        format = format_of_dtype(arrays.numpy_dtype(dtype))
        terms = {"backend": name, "dtype": str(format), "make_symmetric": bool(make_symmetric)}
        return (context._transports[name], host_dtype(format)), terms | {
            "own": extents,
            "shape": None if make_symmetric else extents,
        }

    (engine, element), shapes = agree(context.process_group, "allocate_symmetric_memory", prepare)
    largest = tuple(max(shapes, key=math.prod))
    size = round_up(max(1, math.prod(largest) * element.itemsize), _PAGE_BYTES)
    with context._on_device():
        address, allocation = engine.allocate(size)
        context._allocations[address] = next(context._numbers), engine, allocation
        whole = cuda.as_cuda_array(seen_as_bytes(address, size))
        strides = arrays.row_major_strides(largest, element.itemsize)
        array = cuda.devicearray.DeviceNDArray(largest, strides, element, gpu_data=whole.gpu_data)
    array._symmetric_address = address
    return array


def free_symmetric_memory(*symmetric_arrays: Any) -> None:
    """All ranks call it, with the same arrays. It waits for the GPU. Do not use them after."""
    context = require_context()

    def prepare() -> tuple[Any, dict[str, Any]]:
        addresses = [getattr(array, "_symmetric_address", 0) for array in symmetric_arrays]
        if not set(addresses) <= context._allocations.keys() or len(set(addresses)) < len(
            addresses
        ):
            raise ValueError("an array is not from allocate_symmetric_memory, or is freed twice")
        with context._on_device():
            cuda.synchronize()  # so that when all have agreed, none still uses it
        return addresses, {"arrays": hash(tuple(context._allocations[a][0] for a in addresses))}

    addresses, _ = agree(context.process_group, "free_symmetric_memory", prepare)
    with context._on_device():
        for array, address in zip(symmetric_arrays, addresses, strict=True):
            array._symmetric_address = 0
            _, engine, allocation = context._allocations.pop(address)
            engine.free(allocation)
