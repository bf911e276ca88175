"""Numba's IPC handle, for mapped memory, on which CUDA's own handles fail."""

import contextlib
from types import SimpleNamespace

from numba import cuda
from numba.cuda.cudadrv.driver import Context, MemoryPointer

from .arena import Arena
from .driver import Driver
from .exports import offer, redeem
from .pointer import Pointer


def map_shared(driver: Driver, ticket: bytes) -> tuple[int, contextlib.ExitStack]:
    """Map a ticket's array, and return its address and what unmaps it. A failure undoes it all."""
    with contextlib.ExitStack() as undo, driver.current():
        start = address = 0
        with contextlib.closing(redeem(ticket)) as chunks:
            for offset, size, span, descriptor in chunks:
                if not start:
                    start = driver.reserve(span)
                    undo.callback(driver.unreserve, start, span)
                    address = start - offset
                handle = driver.import_descriptor(descriptor)
                undo.callback(driver.release, handle)
                driver.map(address + offset, size, handle)
                undo.callback(driver.unmap, address + offset, size)
        driver.allow_access(start, span, [driver.device])
        undo.callback(driver.synchronize)  # Unmapping does not wait for kernels.
        return address, undo.pop_all()


class SharedHandle(cuda.IpcHandle):
    """A handle that holds a ticket. As in the base class, `close` closes `_impl`."""

    _impl: contextlib.ExitStack | None

    def __init__(
        self, base: MemoryPointer | None, ticket: bytes, size: int, source_info: dict[str, int]
    ) -> None:
        super().__init__(base, SimpleNamespace(reserved=ticket), size, source_info)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SharedHandle, (None, self.handle.reserved, self.size, self.source_info)

    def open_direct(self, context: Context) -> Pointer:
        if self.base is not None:
            raise ValueError("opening IpcHandle from original process")
        if self._impl is not None:
            raise ValueError("IpcHandle is already opened")
        driver = Driver(context.device.id, context.handle)
        address, mapping = map_shared(driver, self.handle.reserved)
        self._impl = mapping
        return Pointer(context, address, self.size, lambda _: None)

    def open_staged(self, context: Context) -> MemoryPointer:
        """Return a copy of the array, for a GPU that has no path to the owner's."""
        owner = cuda.cudadrv.driver.Device.from_identity(self.source_info)
        shared = self.open_direct(owner.get_primary_context())
        try:
            copy = context.memalloc(self.size)
            cuda.driver.device_to_device(copy, shared, self.size)
            context.synchronize()
        finally:
            self.close()
        self._impl = contextlib.ExitStack()
        return copy


def share(arena: Arena, memory: MemoryPointer, context: Context) -> SharedHandle | None:
    """Return a handle for other processes, or None if the arena has not mapped this memory."""
    address = int(memory.device_pointer)
    for start, (size, serial) in arena.live_blocks().items() if arena.driver.has_vmm else ():
        if start <= address < start + size:
            ticket = offer(arena, start, serial, address, min(memory.size, start + size - address))
            return SharedHandle(memory, ticket, memory.size, context.device.get_device_identity())
    return None
