"""Numba's External Memory Management interface, over one arena a context."""

import operator
import os
import threading
import weakref
from typing import Any

from numba import cuda

from . import hooks
from .arena import Arena
from .driver import Driver
from .pointer import Pointer
from .settings import Settings

# An array that outlives a reset must not alias a new one, so its addresses stay reserved. There
# is not the address space to do that for ever.
_MOST_RETIRED = 4

_arguments: dict[str, Any] = {}
_managers: "weakref.WeakValueDictionary[int, MemoryManager]" = weakref.WeakValueDictionary()
_retired: list[Arena] = []


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):
    """Device memory comes from the arena; pinned and managed memory stay with Numba."""

    interface_version = 1

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._arena: Arena | None = None
        self._creating = threading.RLock()
        self._peers: dict[int, Driver] = {}
        self._weak_context: Any = None

    def initialize(self) -> None:
        """Numba calls this on most API calls, which is the chance to act on queued frees."""
        if arena := self._arena:
            arena.tidy()
        elif self._weak_context is None:
            self._weak_context = weakref.proxy(self.context)
            if isinstance(device := self.context.device, cuda.driver.Device):  # unless hand-made
                _managers[device.id] = self
                hooks.route_host_copies(device)
                hooks.forward_peer_access(self.context, allow_access)

    def memalloc(self, size: int) -> Any:
        arena, size = self._arena or self._require_arena(), operator.index(size)
        return Pointer(self._weak_context, arena.allocate(size), size, arena.free)

    def get_memory_info(self) -> Any:
        """The cache counts as free, since an allocation can have it, and the limit as total."""
        return cuda.MemoryInfo(*self._require_arena().free_and_total_bytes())

    def get_ipc_handle(self, memory: Any) -> Any:
        from .ipc import share  # not at import: few programs need sockets

        return share(self._require_arena(), memory, self.context) or super().get_ipc_handle(memory)

    def reset(self) -> None:
        try:
            super().reset()
        finally:
            self._close_arena()

    def _attempt_allocation(self, allocator: Any) -> Any:
        """Managed and mapped memory."""
        try:
            return super()._attempt_allocation(allocator)
        except cuda.driver.CudaAPIError:
            if not (self._arena and self._arena.trim()):
                raise
        return allocator()

    def _require_arena(self) -> Arena:
        with self._creating:
            if self._arena is None:
                self.initialize()
                settings, deallocations = Settings.read(**_arguments), self.deallocations
                arena = Arena(_driver_of(self.context), lambda: deallocations.is_disabled)
                try:
                    for peer in self._peers.values():
                        arena.add_peer(peer)
                    arena.configure(settings)
                except BaseException:
                    arena.close()
                    arena.unreserve()
                    raise
                deallocations.memory_capacity = arena.driver.total_bytes
                self._arena = arena
            return self._arena

    def _close_arena(self) -> None:
        managers = dict(_managers)
        for device in [device for device in managers if managers[device] is self]:
            for other in managers.values():
                if other._peers.pop(device, None) and other._arena:
                    other._arena.remove_peer(device)
        with self._creating:
            arena, self._arena = self._arena, None
        if arena:
            arena.close()
            _retired.append(arena)
        in_use = [arena for arena in _retired if arena.stats().live_blocks][-_MOST_RETIRED:]
        for arena in [arena for arena in _retired if arena not in in_use]:
            _retired.remove(arena)
            arena.unreserve()


def _driver_of(context: Any) -> Driver:
    return Driver(context.device.id, context.handle)


def install(
    *,
    limit: int | str | None = None,
    cache: int | str | None = None,
    initial: int | str | None = None,
    guard: bool | None = None,
    trace: bool | None = None,
) -> None:
    """Make Numba allocate through devkit. Call it before Numba first uses a GPU.

    Sizes are bytes, or text such as "80%", "2 GiB" and "512mb", and hold for each GPU: `limit`
    is the most to map, `cache` the most to keep beyond live arrays, and `initial` what to map at
    first. `guard` makes overruns fault, and `trace` records allocation sites and a timeline.
    A later call changes the settings that it names.
    """
    given = {"limit": limit, "cache": cache, "initial": initial, "guard": guard, "trace": trace}
    arguments = _arguments | {name: value for name, value in given.items() if value is not None}
    settings = Settings.read(**arguments)
    # Listing the devices would start the driver, so look only at those that Numba has met.
    for device in cuda.cudadrv.driver.driver.devices.values():
        context = device.primary_context
        if context is not None and not isinstance(context.memory_manager, MemoryManager):
            raise RuntimeError(
                f"Numba already allocates on GPU {device.id} with another memory manager; call "
                "install() earlier, or set NUMBA_CUDA_MEMORY_MANAGER=devkit.memory"
            )
    if arguments != _arguments:
        for manager in list(_managers.values()):
            if manager._arena:
                manager._arena.configure(settings)
    _arguments.update(arguments)
    cuda.set_memory_manager(MemoryManager)


def manager_of(context: Any) -> MemoryManager:
    if not isinstance(manager := context.memory_manager, MemoryManager):
        raise RuntimeError(
            "devkit's allocator is off; call dk.memory.install() before Numba first uses a GPU, "
            "or set NUMBA_CUDA_MEMORY_MANAGER=devkit.memory"
        )
    return manager


def current_arena() -> Arena | None:
    """None if nothing has been allocated through devkit. Never starts the driver."""
    return getattr(cuda.current_context().memory_manager, "_arena", None) if _managers else None


def allow_access(owner: int, reader: int) -> None:
    if manager := _managers.get(owner):
        peer = _driver_of(cuda.gpus[reader].get_primary_context())
        manager._require_arena().add_peer(peer)
        manager._peers[reader] = peer


def _forget_the_parents_memory() -> None:
    """A forked child cannot use CUDA, and may have inherited a held lock."""
    for manager in list(_managers.values()):
        manager._arena, manager._creating = None, threading.RLock()
    _managers.clear()
    _retired.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_memory)
