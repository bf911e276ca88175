"""The owner of a block, as Numba sees it."""

import ctypes
import functools
from collections.abc import Callable
from typing import NoReturn

from cuda.bindings.driver import CUdeviceptr
from numba.cuda.cudadrv.driver import Context, MemoryPointer


class Pointer(MemoryPointer):
    """Calls `release(address)` once, when it is freed or collected.

    It skips Numba's constructor, whose weakref.finalize costs more than an allocation.
    """

    is_managed, refct, _owner = True, 1, None
    _release: Callable[[int], None] | None = None

    def __init__(
        self, context: Context, address: int, size: int, release: Callable[[int], None]
    ) -> None:
        self.context = context
        self.address = address
        self.size = size
        self._release = release

    def __del__(self) -> None:
        if self._release:
            self._release(self.address)

    def free(self) -> None:
        release, self._release = self._release, None
        if not release:
            raise RuntimeError("Freeing dead memory")
        release(self.address)

    def own(self) -> MemoryPointer:
        return self.view(0)

    @property
    def device_pointer(self) -> CUdeviceptr:
        return CUdeviceptr(self.address)

    handle = device_pointer

    @functools.cached_property
    def device_ctypes_pointer(self) -> ctypes.c_size_t:
        return ctypes.c_size_t(self.address)

    @property
    def _cuda_memsize_(self) -> int:
        return self.size

    def __reduce__(self) -> NoReturn:
        """Refuse to be copied, since a copy would free the block twice."""
        raise TypeError("device memory cannot be pickled or copied this way; use get_ipc_handle()")
