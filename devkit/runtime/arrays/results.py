"""New arrays, and views, of the caller's own kind."""

import functools
import operator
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

from ...memory.driver import checked
from ..device import driver
from . import tensors
from .array import Array, HostArray, Kind, Shape, row_major_strides

ADDRESS_OF: dict[Kind, Callable[[Any], int]] = {
    "numpy": operator.attrgetter("ctypes.data"),
    "numba": kernels.address_of,
    "cupy": operator.attrgetter("data.ptr"),
    "torch": operator.methodcaller("data_ptr"),
}


class Allocation(NamedTuple):
    """A row-major array. The caller gets the `view` of it, a shape and strides, if there is one."""

    shape: Shape
    format: Format
    view: tuple[Shape, Shape] | None = None

    def beside(self, like: Array, owner: object, address: int = 0) -> Array:
        """Describe the whole allocation, on the device and stream of `like`."""
        dtype = self.format.dtype
        strides = row_major_strides(self.shape, dtype.itemsize)
        return Array(
            owner, like.kind, address, self.shape, strides, dtype, like.device, like.stream
        )


def _numba_stream(like: Array) -> Any:
    if isinstance(like.owner, kernels.DeviceArray):
        return like.owner.stream
    return cuda.external_stream(like.stream) if like.stream else 0


def restrided(array: Array) -> Any:
    """Return an array of the owner's kind, on its memory, with the geometry and dtype described."""
    owner, shape, strides, dtype = array.owner, array.shape, array.strides, array.dtype
    if array.kind == "numpy":
        view = array.as_numpy()
        view.flags.writeable = array.writable
        return view
    if array.kind == "torch":
        steps, wanted = [step // dtype.itemsize for step in strides], tensors.to_torch_dtype(dtype)
        typed = owner if owner.dtype is wanted else owner.view(wanted)
        skipped = (array.address - owner.data_ptr()) // dtype.itemsize
        return typed.as_strided(shape, steps, typed.storage_offset() + skipped)
    if array.kind == "cupy":
        return sys.modules["cupy"].ndarray(
            shape, dtype, owner.data + (array.address - owner.data.ptr), strides
        )
    with driver.on_device(array.device) as context:
        size, pointer = array.span()[1] - array.address, api.CUdeviceptr(array.address)
        is_numbas = (
            isinstance(owner, kernels.DeviceArray) and kernels.address_of(owner) == array.address
        )
        memory = owner.gpu_data if is_numbas else cuda.MemoryPointer(context, pointer, size, owner)
        return cuda.devicearray.DeviceNDArray(shape, strides, dtype, _numba_stream(array), memory)


def maker(like: Array, allocation: Allocation) -> Callable[[], Any]:
    """Return a function that allocates beside `like`, on the current GPU. It holds no array."""
    shape, dtype = tuple(map(int, allocation.shape)), host_dtype(allocation.format)
    make: Callable[[], Any]
    if like.kind == "torch":
        make = tensors.maker(like, shape, allocation.format.dtype)
    elif like.kind == "numba":
        make = functools.partial(cuda.device_array, shape, dtype, stream=_numba_stream(like))
    else:
        make = functools.partial(sys.modules[like.kind].empty, shape, dtype)
    if not allocation.view:
        return make
    shown = replace(allocation.beside(like, None), shape=allocation.view[0])
    shown, address_of = replace(shown, strides=allocation.view[1]), ADDRESS_OF[like.kind]
    return lambda: restrided(replace(shown, owner=(whole := make()), address=address_of(whole)))


def empty_beside(like: Array, allocation: Allocation) -> Array:
    """Allocate with the kind, device and stream of `like`, and describe the whole allocation."""
    if like.device is None:
        made = maker(like, allocation)()
    else:
        with driver.on_device(like.device):
            made = maker(like, allocation)()
    return allocation.beside(like, made, ADDRESS_OF[like.kind](made))


def full_beside(like: Array, allocation: Allocation, byte: int) -> Array:
    """Allocate as `empty_beside` does, and set every byte."""
    made = empty_beside(like, allocation)
    if made.device is None:
        made.as_numpy().reshape(-1).view(np.uint8)[:] = byte
    elif size := made.size * made.dtype.itemsize:
        with driver.on_device(made.device):
            checked(api.cuMemsetD8Async, made.address, byte, size, made.stream)
    return made


def copy_beside(like: Array, values: HostArray) -> Any:
    """Return a copy of a NumPy array with the kind and device of `like`, and wait for it."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    made = empty_beside(like, Allocation(values.shape, format_of_dtype(values.dtype)))
    if made.device is None:
        made.as_numpy()[...] = values
    elif values.size:
        with driver.on_device(made.device):
            driver.copy(made.address, values.ctypes.data, values.nbytes, made.stream)
    return made.owner


def to_host(array: Array) -> HostArray:
    """Return a view of a host array, or a copy of a device array."""
    if array.device is None:
        return restrided(replace(array, kind="numpy"))
    start, end = array.span()
    copy = np.empty(end - start, np.uint8)
    if array.size:
        with driver.on_device(array.device):
            driver.copy(copy.ctypes.data, start, end - start, array.stream)
    return replace(array, owner=copy, address=copy.ctypes.data + array.address - start).as_numpy()
