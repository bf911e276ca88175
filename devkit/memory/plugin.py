"""Numba's External Memory Management interface, over one arena a context."""

import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import SupportsIndex, TypeVar

from numba import cuda
from numba.cuda.cudadrv.driver import Context, IpcHandle, MemoryInfo, MemoryPointer

from . import hooks
from .arena import Arena
from .driver import Driver
from .pointer import Pointer
from .settings import Settings

T = TypeVar("T")

# An array that outlives a reset must not alias a new one, so its addresses stay reserved. There
# is not the address space to do that for ever.
_MOST_RETIRED = 4

_arguments: dict[str, int | str] = {}
_managers: "weakref.WeakValueDictionary[int, MemoryManager]" = weakref.WeakValueDictionary()
_retired: list[Arena] = []


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):
    """The plugin class, which Numba builds once for each context. `install` sets it.

    Device memory comes from devkit's pool. Pinned and managed memory stay with Numba.
    """

    interface_version = 1

    def __init__(self, *args: object, **keywords: object) -> None:
        super().__init__(*args, **keywords)
        self._arena: Arena | None = None
        self._creating = threading.RLock()
        self._peers: dict[int, Driver] = {}
        self._weak_context: Context | None = None

    def initialize(self) -> None:
        """Act on the frees that are queued. Numba calls this on most of its API calls."""
        if arena := self._arena:
            arena.tidy()
        elif self._weak_context is None:
            self._weak_context = weakref.proxy(self.context)
            if isinstance(device := self.context.device, cuda.driver.Device):  # A test's is not.
                _managers[device.id] = self
                hooks.route_host_copies(device)
                hooks.forward_peer_access(self.context, allow_access)

    def memalloc(self, size: SupportsIndex) -> Pointer:
        """Return the owner of `size` new bytes, or raise CudaAPIError with the figures."""
        arena, size = self._arena or self._require_arena(), operator.index(size)
        return Pointer(self._weak_context, arena.allocate(size), size, arena.free)

    def get_memory_info(self) -> MemoryInfo:
        """Return the free and total bytes. The cache counts as free, and the limit as the total."""
        return MemoryInfo(*self._require_arena().free_and_total_bytes())

    def get_ipc_handle(self, memory: MemoryPointer) -> IpcHandle:
        """Return a handle that another process of the same user can open."""
        from .ipc import share  # Few programs need its sockets.

        return share(self._require_arena(), memory, self.context) or super().get_ipc_handle(memory)

    def reset(self) -> None:
        """Give back all memory, which ends every array of this context."""
        try:
            super().reset()
        finally:
            self._close_arena()

    def _attempt_allocation(self, allocator: Callable[[], T]) -> T:
        """Allocate managed or mapped memory, giving back the cache first if that is needed."""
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


def _driver_of(context: Context) -> Driver:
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

    Sizes are bytes, or text such as "80%", "2G" and "512 MiB", and hold for each GPU: `limit`
    is the most to map, `cache` the most to keep beyond live arrays, and `initial` what to map at
    first. `guard` makes overruns fault, and `trace` records allocation sites and a timeline.
    A later call changes the settings that it names. The DEVKIT_MEMORY_* variables give the rest.

    Raises ValueError for a bad setting, and RuntimeError if Numba already uses another allocator.

        dk.memory.install(limit="80%", cache="2G")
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


def is_chosen() -> bool:
    """Return whether `install` or the environment has chosen this allocator."""
    cuda.cudadrv.driver._ensure_memory_manager()
    return cuda.cudadrv.driver._memory_manager is MemoryManager


def manager_of(context: Context) -> MemoryManager:
    """Return the context's plugin, or raise RuntimeError if it is not devkit's."""
    if not isinstance(manager := context.memory_manager, MemoryManager):
        raise RuntimeError(
            "devkit's allocator is off; call dk.memory.install() before Numba first uses a GPU, "
            "or set NUMBA_CUDA_MEMORY_MANAGER=devkit.memory"
        )
    return manager


def current_arena() -> Arena | None:
    """Return the current GPU's arena, or None if it has none yet. This never starts the driver."""
    return getattr(cuda.current_context().memory_manager, "_arena", None) if _managers else None


def allow_access(owner: int, reader: int) -> None:
    """Let GPU `reader` reach the arrays of GPU `owner`, if devkit allocates there."""
    if manager := _managers.get(owner):
        peer = _driver_of(cuda.gpus[reader].get_primary_context())
        manager._require_arena().add_peer(peer)
        manager._peers[reader] = peer


def _forget_the_parents_memory() -> None:
    """Drop every arena, since a forked child cannot use CUDA and may inherit a held lock."""
    for manager in list(_managers.values()):
        manager._arena, manager._creating = None, threading.RLock()
    _managers.clear()
    _retired.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_memory)
