"""A device array that grows in place."""

import math
import operator
from typing import Any

import numpy as np
from numba import cuda

from .plugin import manager_of
from .pointer import Pointer


class GrowableArray:
    """A row-major device array whose first axis can grow, without moving and without a copy.

    Views of it stay valid as it grows and shrinks. New rows hold no particular values. It keeps
    the memory of its largest size until it and its views are gone.
    """

    def __init__(self, shape: int | tuple[int, ...], dtype: Any = np.float64) -> None:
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
    def array(self) -> Any:
        """A Numba array of the present rows."""
        return self._array

    @property
    def address(self) -> int:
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
        """If there is not the memory, the array stays as it was."""
        self._array = self._rows(0, operator.index(rows))

    def append(self, rows: Any, stream: Any = 0) -> None:
        """Add host rows, which are converted, or contiguous device rows of the same dtype."""
        if not hasattr(rows, "__cuda_array_interface__"):
            rows = np.asarray(rows).astype(self._dtype, order="C", casting="same_kind", copy=False)
        elif not hasattr(rows, "gpu_data"):
            rows = cuda.as_cuda_array(rows)
        if not rows.ndim or tuple(rows.shape[1:]) != self._row_shape:
            expected = ", ".join(map(str, ("n", *self._row_shape)))
            raise ValueError(f"rows has shape {rows.shape}, and must have shape ({expected})")
        end = len(self) + rows.shape[0]
        self._rows(len(self), end).copy_to_device(rows, stream=stream)
        self.resize(end)

    def _rows(self, first: int, end: int) -> Any:
        if end < 0:
            raise ValueError(f"rows must not be negative, and is {end}")
        row_bytes = self._strides[0]
        self._arena.extend_growable(self.address, end * row_bytes)
        memory = self._memory.view(first * row_bytes, end * row_bytes)
        shape = end - first, *self._row_shape
        return cuda.devicearray.DeviceNDArray(shape, self._strides, self._dtype, gpu_data=memory)
