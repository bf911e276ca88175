"""The two places where numba-cuda 0.30 goes around a memory manager that has to know."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as api
from numba.cuda.cudadrv.driver import Context, Device, MemoryPointer

from .driver import checked

if TYPE_CHECKING:
    from cuda import core


class _CoreDevice:
    """Numba asks cuda.core's device for the copy of a host array that is passed to a kernel.

    That memory comes from another pool, which a full cache of ours would starve.
    """

    def __init__(self, device: "core.Device", memalloc: Callable[[int], MemoryPointer]) -> None:
        self.device: core.Device = device.device if isinstance(device, _CoreDevice) else device
        self._memalloc = memalloc

    def __getattr__(self, name: str) -> Any:
        return getattr(self.device, name)

    def allocate(self, size: int, stream: object = None) -> "core.Buffer":
        from cuda.core import Buffer

        pointer = self._memalloc(size)
        return Buffer.from_handle(int(pointer.device_pointer), size, owner=pointer)


def route_host_copies(device: Device) -> None:
    """Make the copies of a launch's host arrays come from the device's memory manager."""
    device._dev = _CoreDevice(device._dev, lambda size: device.primary_context.memalloc(size))


def forward_peer_access(context: Context, allow: Callable[[int, int], None]) -> None:
    """Make `enable_peer_access` call `allow(owner, reader)` too, as mapped memory ignores it."""
    enable = type(context).enable_peer_access

    def enable_peer_access(peer_context: api.CUcontext, flags: int = 0) -> None:
        enable(context, peer_context, flags)
        checked(api.cuCtxPushCurrent, peer_context)
        try:
            owner = int(checked(api.cuCtxGetDevice))
        finally:
            api.cuCtxPopCurrent()
        allow(owner, context.device.id)

    context.enable_peer_access = enable_peer_access
