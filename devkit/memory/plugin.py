"""Numba's External Memory Management interface, over one arena a context."""

import ctypes
import functools
import threading
import weakref
from typing import Any

from numba import cuda

from .arena import Arena, Stats
from .driver import Driver


class MemoryManager(cuda.HostOnlyCUDAMemoryManager):
    """Device memory comes from the arena; pinned and managed memory stay with Numba."""

    interface_version = 1

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._arena: Arena | None = None
        self._creating = threading.Lock()
        if self.context is not None:
            _managers.add(self)

    def initialize(self) -> None:
        """Numba calls this on most API calls, so the arena waits for the first allocation."""

    def memalloc(self, size: int) -> Any:
        arena = self._arena or self._create_arena()
        block = arena.allocate(size)
        finalizer = functools.partial(arena.free, block)
        context = weakref.proxy(self.context)
        return cuda.MemoryPointer(context, ctypes.c_void_p(block[0]), size, finalizer=finalizer)

    def _create_arena(self) -> Arena:
        with self._creating:
            self._arena = self._arena or Arena(Driver(self.context.device.id, self.context.handle))
            return self._arena

    def get_memory_info(self) -> Any:
        """Cached chunks count as free, since an allocation can have them."""
        arena = self._arena or self._create_arena()
        return cuda.MemoryInfo(*arena.free_and_total_bytes())

    def get_ipc_handle(self, memory: Any) -> Any:
        raise NotImplementedError(
            "CUDA's IPC handles do not work on the virtual memory that devkit.memory allocates"
        )

    def reset(self) -> None:
        super().reset()
        arena, self._arena = self._arena, None
        if arena:
            arena.close()


_managers: "weakref.WeakSet[MemoryManager]" = weakref.WeakSet()


def install() -> None:
    """Make Numba allocate through devkit. Call it before Numba first uses a GPU."""
    # Listing the devices would start the driver, so look only at those that Numba has met.
    for device in cuda.cudadrv.driver.driver.devices.values():
        context = device.primary_context
        if context is not None and not isinstance(context.memory_manager, MemoryManager):
            raise RuntimeError(
                f"Numba already allocates on GPU {device.id} with another memory manager; call "
                "install() earlier, or set NUMBA_CUDA_MEMORY_MANAGER=devkit.memory"
            )
    cuda.set_memory_manager(MemoryManager)


def _current_arena() -> Arena | None:
    return getattr(cuda.current_context().memory_manager, "_arena", None) if _managers else None


def stats() -> Stats:
    """Of the current GPU. All zero if nothing has been allocated through devkit."""
    arena = _current_arena()
    return arena.stats() if arena else Stats()


def trim() -> int:
    """Give the current GPU's cached memory back to the driver, and return how many bytes."""
    arena = _current_arena()
    return arena.trim() if arena else 0
