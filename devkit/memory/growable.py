"""A device array that grows in place."""

import math
import operator
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numpy.typing import ArrayLike, DTypeLike

from .plugin import manager_of
from .pointer import Pointer


class DeviceRows(Protocol):
    @property
    def __cuda_array_interface__(self) -> Mapping[str, Any]: ...


class GrowableArray:
    """A row-major device array whose first axis can grow, without moving and without a copy.

    Views of it stay valid as it grows and shrinks. New rows hold no particular values. It keeps
    the memory of its largest size until it and its views are gone.

    `shape` is its first shape. Raises ValueError for a negative extent or a `dtype` that holds
    objects, and RuntimeError if devkit's allocator is off or the GPU lacks virtual memory.

        log = dk.memory.GrowableArray((0, 128), np.float32)
        log.append(np.ones((10, 128), np.float32))
    """

    def __init__(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> None:
        extents = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
        self._dtype, self._row_shape = np.dtype(dtype), extents[1:]
        if not extents or min(extents) < 0:
            raise ValueError(f"shape must have one or more extents, none negative, not {shape}")
        if self._dtype.hasobject or not self._dtype.itemsize:
            raise ValueError(f"dtype {self._dtype} cannot be held on a GPU")
        self._strides = tuple(
            self._dtype.itemsize * math.prod(extents[axis + 1 :]) for axis in range(len(extents))
        )
        context = cuda.current_context()
        self._arena = arena = manager_of(context)._require_arena()
        capacity = arena.driver.total_bytes
        self._memory = Pointer(context, arena.open_growable(capacity), capacity, arena.free)
        self.resize(extents[0])

    @property
    def array(self) -> DeviceNDArray:
        """A Numba array of the present rows."""
        return self._array

    @property
    def address(self) -> int:
        """The address of the first row, which never changes."""
        return self._memory.address

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dict(self._array.__cuda_array_interface__)

    def __len__(self) -> int:
        return self.shape[0]

    def resize(self, rows: int) -> None:
        """Make the first axis `rows` long.

        Raises ValueError if `rows` is negative, and Numba's CudaAPIError when out of memory. The
        array then stays as it was.
        """
        self._array = self._rows(0, operator.index(rows))

    def append(self, rows: ArrayLike | DeviceRows, stream: "cuda.driver.Stream | int" = 0) -> None:
        """Add host rows, which are converted, or contiguous device rows of the same dtype.

        The copy runs on the Numba stream `stream`. Raises ValueError if the other axes of `rows`
        differ from this array's, and Numba's CudaAPIError when out of memory.
        """
        if not hasattr(rows, "__cuda_array_interface__"):
            new = np.asarray(rows).astype(self._dtype, order="C", casting="same_kind", copy=False)
        else:
            new = rows if hasattr(rows, "gpu_data") else cuda.as_cuda_array(rows)  # type: ignore[assignment]
        if not new.ndim or tuple(new.shape[1:]) != self._row_shape:
            expected = ", ".join(map(str, ("n", *self._row_shape)))
            raise ValueError(f"rows has shape {new.shape}, and must have shape ({expected})")
        end = len(self) + new.shape[0]
        self._rows(len(self), end).copy_to_device(new, stream=stream)
        self.resize(end)

    def _rows(self, first: int, end: int) -> DeviceNDArray:
        if end < 0:
            raise ValueError(f"rows must not be negative, and is {end}")
        row_bytes = self._strides[0]
        self._arena.extend_growable(self.address, end * row_bytes)
        memory = self._memory.view(first * row_bytes, end * row_bytes)
        shape = end - first, *self._row_shape
        return DeviceNDArray(shape, self._strides, self._dtype, gpu_data=memory)
