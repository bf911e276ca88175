"""New arrays, and views, of the caller's own kind."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as api
from numba import cuda

from typing_ext.compat import kernels
from typing_ext.core.formats import Format, format_of_dtype
from typing_ext.vectors.classes import host_dtype

from ..memory.driver import checked
from .arrays import Array, row_major_strides
from .device import driver


class Allocation(NamedTuple):
    """A row-major array. The caller gets the `view` of it, a shape and strides, if there is one."""

    shape: tuple[int, ...]
    format: Format
    view: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    is_zeroed: bool = False


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    name = str(format_of_dtype(dtype)) if dtype.names else dtype.name
    return getattr(sys.modules["torch"], name)


def _numba_stream(like: Array) -> Any:
    if isinstance(like.owner, kernels.DeviceArray):
        return like.owner.stream
    return cuda.external_stream(like.stream) if like.stream else 0


def restrided(array: Array) -> Any:
    """An array of the owner's kind, on its memory, with the shape, strides and dtype described."""
    owner, shape, strides, dtype = array.owner, array.shape, array.strides, array.dtype
    if array.kind == "numpy":
        view = array.as_numpy()
        view.flags.writeable = array.writable
        return view
    if array.kind == "torch":
        steps = [stride // dtype.itemsize for stride in strides]
        wanted = _torch_dtype(dtype)
        return (owner if owner.dtype is wanted else owner.view(wanted)).as_strided(shape, steps)
    if array.kind == "cupy":
        return sys.modules["cupy"].ndarray(shape, dtype, owner.data, strides)
    with driver.on_device(array.device):
        base = owner if isinstance(owner, kernels.DeviceArray) else cuda.as_cuda_array(owner)
        stream = _numba_stream(array)
        return cuda.devicearray.DeviceNDArray(shape, strides, dtype, stream, base.gpu_data)


def empty_beside(like: Array, allocation: Allocation) -> Array:
    """Of the same kind, device and stream. It describes the whole, whatever its owner shows."""
    made: Any
    shape, format, view, is_zeroed = allocation
    if like.kind == "numpy":
        made = np.empty(shape, host_dtype(format))
        address = made.ctypes.data
    elif like.kind == "torch":
        made = like.owner.new_empty(shape, dtype=_torch_dtype(format.dtype))
        address = made.data_ptr()
    elif like.kind == "cupy":
        with like.owner.device:
            made = sys.modules["cupy"].empty(shape, host_dtype(format))
        address = made.data.ptr
    else:
        with driver.on_device(like.device):
            made = cuda.device_array(shape, host_dtype(format), stream=_numba_stream(like))
        address = kernels.address_of(made)
        made._devkit_location = address, like.device
    strides = row_major_strides(shape, format.dtype.itemsize)
    array = Array(made, like.kind, address, shape, strides, format.dtype, like.device, like.stream)
    if is_zeroed:
        fill_bytes(array, 0)
    if view:
        array.owner = restrided(replace(array, shape=view[0], strides=view[1]))
    return array


def maker_beside(like: Array, allocation: Allocation) -> Callable[[Any], tuple[Any, int]]:
    """`empty_beside` for repeated calls: from an owner to a new one, and its address."""
    like, shape = replace(like, owner=None), allocation.shape

    def make(owner: Any) -> tuple[Any, int]:
        like.owner = owner
        try:
            array = empty_beside(like, allocation)
        finally:
            like.owner = None
        return array.owner, array.address

    if like.kind != "torch" or allocation.view or allocation.is_zeroed:
        return make
    dtype = _torch_dtype(allocation.format.dtype)
    # By keyword, torch parses the shape a microsecond sooner.
    return lambda owner: (made := owner.new_empty(size=shape, dtype=dtype), made.data_ptr())


def copy_beside(like: Array, values: np.ndarray[Any, Any]) -> Any:
    """A NumPy array's copy of the same kind and device as `like`. Blocks."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    made = empty_beside(like, Allocation(values.shape, format_of_dtype(values.dtype)))
    if made.device is None:
        made.as_numpy()[...] = values
    elif values.size:
        with driver.on_device(made.device):
            driver.copy(made.address, values.ctypes.data, values.nbytes, made.stream)
    return made.owner


def fill_bytes(array: Array, byte: int) -> None:
    """Of a row-major array, on its stream."""
    size = array.size * array.dtype.itemsize
    if array.device is None:
        array.as_numpy().reshape(-1).view(np.uint8)[:] = byte
    elif size:
        with driver.on_device(array.device):
            checked(api.cuMemsetD8Async, array.address, byte, size, array.stream)


def to_host(array: Array) -> np.ndarray[Any, Any]:
    """A view of a host array, or a copy of a device array."""
    if array.device is None:
        return restrided(replace(array, kind="numpy"))  # type: ignore[no-any-return]
    start, end = array.span()
    copy = np.empty(end - start, np.uint8)
    if array.size:
        with driver.on_device(array.device):
            driver.copy(copy.ctypes.data, start, end - start, array.stream)
    return replace(array, owner=copy, address=copy.ctypes.data + array.address - start).as_numpy()
