"""The driver calls of the allocator, one a method, so that tests can stand in for them."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, SupportsInt, TypeAlias

from cuda.bindings import driver as api
from numba.cuda.cudadrv.driver import CudaAPIError

__all__ = ["INVALID_VALUE", "OUT_OF_MEMORY", "CudaAPIError", "Driver", "check", "checked"]

Handle: TypeAlias = api.CUmemGenericAllocationHandle
Event: TypeAlias = api.CUevent

INVALID_VALUE = api.CUresult.CUDA_ERROR_INVALID_VALUE
OUT_OF_MEMORY = api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_NOT_READY = api.CUresult.CUDA_ERROR_NOT_READY
_BLOCKING_STREAM_CAPTURES = api.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_CAPTURE_INVALIDATED = api.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
_DESCRIPTOR = api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_RELAXED = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_LEGACY_STREAM = api.CUstream(api.CU_STREAM_LEGACY)
_FIRST_DRIVER_WITH_CONTEXT_EVENTS = 12050
_USUAL_GRANULARITY = 2 << 20
_MEMINFO = Path("/proc/meminfo")


def check(status: api.CUresult, action: str) -> None:
    """Raise Numba's usual error if a driver call has failed."""
    if status:
        raise CudaAPIError(status, f"{action} failed with {status.name}")


def checked(function: Callable[..., Any], *args: object) -> Any:
    """Make a driver call and return its results. A failure raises Numba's usual error."""
    status, *results = function(*args)
    check(status, function.__name__)
    return results[0] if len(results) == 1 else results


def _available_host_bytes() -> int:
    """Return Linux's estimate of the memory that it can give without swapping, or 0 elsewhere."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^MemAvailable: *(\d+) kB", _MEMINFO.read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return 0


def _locate(location: api.CUmemLocation, device: int) -> None:
    location.type, location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device


@functools.cache
def _access_for(device: int) -> api.CUmemAccessDesc:
    access = api.CUmemAccessDesc()
    _locate(access.location, device)
    access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


class Driver:
    """The calls for one device and its context."""

    def __init__(self, device: int, context: SupportsInt) -> None:
        self.device, self._context = device, api.CUcontext(int(context))
        self.total_bytes: int = checked(api.cuDeviceTotalMem, device)
        self.has_vmm = self._supports("VIRTUAL_MEMORY_MANAGEMENT")
        self._shares_host_memory = self._has("INTEGRATED")
        self._is_rdma_untried = self._supports("GPU_DIRECT_RDMA_WITH_CUDA_VMM")
        self._properties = api.CUmemAllocationProp()
        _locate(self._properties.location, device)
        self._properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        if self._supports("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"):
            self._properties.requestedHandleTypes = _DESCRIPTOR
        self.granularity = _USUAL_GRANULARITY
        if self.has_vmm:
            least = api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self.granularity = checked(api.cuMemGetAllocationGranularity, self._properties, least)
        version = checked(api.cuDriverGetVersion)
        self._has_context_events = version >= _FIRST_DRIVER_WITH_CONTEXT_EVENTS

    def _has(self, name: str) -> bool:
        attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return bool(checked(api.cuDeviceGetAttribute, attribute, self.device))

    def _supports(self, feature: str) -> bool:
        return self._has(f"{feature}_SUPPORTED")

    def _can_map_a_chunk(self) -> bool:
        size = self.granularity
        try:
            with contextlib.ExitStack() as undo:
                undo.callback(self.unreserve, address := self.reserve(size), size)
                handle = checked(api.cuMemCreate, size, self._properties, 0)
                undo.callback(self.release, handle)
                self.map(address, size, handle)
                undo.callback(self.unmap, address, size)
                self.allow_access(address, size, [self.device])
        except CudaAPIError:
            return False
        return True

    def _try_rdma(self) -> None:
        """Mark chunks as capable of GPUDirect RDMA, unless that makes them unusable.

        Some virtual GPUs report support and then refuse the flag, under WSL only when access is
        set. If a chunk fails without the flag too, the cause is another, and the next one tries.
        """
        for flag in (1, 0):
            self._properties.allocFlags.gpuDirectRDMACapable = flag
            if self._can_map_a_chunk():
                self._is_rdma_untried = False
                return

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Send the calls inside to this context, and let them pass a capture on any stream."""
        checked(api.cuCtxPushCurrent, self._context)
        try:
            mode = checked(api.cuThreadExchangeStreamCaptureMode, _RELAXED)
            try:
                yield
            finally:
                api.cuThreadExchangeStreamCaptureMode(mode)
        finally:
            api.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        """Return the bytes that can still be allocated, which may include the host's page cache.

        For a card that shares the host's memory, the driver counts that cache as used, though
        the system gives it up on demand.
        """
        with self.current():
            free = int(checked(api.cuMemGetInfo)[0])
        if self._shares_host_memory:
            return max(free, min(_available_host_bytes(), self.total_bytes))
        return free

    def allocate_segment(self, size: int) -> int:
        return int(checked(api.cuMemAlloc, size))

    def free_segment(self, address: int) -> None:
        checked(api.cuMemFree, address)

    def reserve(self, size: int) -> int:
        return int(checked(api.cuMemAddressReserve, size, 0, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        checked(api.cuMemAddressFree, address, size)

    def create(self, size: int) -> Handle:
        if self._is_rdma_untried:
            self._try_rdma()
        return checked(api.cuMemCreate, size, self._properties, 0)

    def release(self, handle: Handle) -> None:
        checked(api.cuMemRelease, handle)

    def export_descriptor(self, handle: Handle) -> int:
        return int(checked(api.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))

    def import_descriptor(self, descriptor: int) -> Handle:
        return checked(api.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)

    def map(self, address: int, size: int, handle: Handle) -> None:
        checked(api.cuMemMap, address, size, 0, handle, 0)

    def allow_access(self, address: int, size: int, devices: Iterable[int]) -> None:
        access = [_access_for(device) for device in devices]
        checked(api.cuMemSetAccess, address, size, access, len(access))

    def unmap(self, address: int, size: int) -> None:
        """Unmap a range at once, without waiting for the kernels that use it."""
        checked(api.cuMemUnmap, address, size)

    def create_event(self) -> Event:
        with self.current():
            return checked(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def destroy_event(self, event: Event) -> None:
        checked(api.cuEventDestroy, event)

    def record(self, event: Event) -> None:
        """Make the event complete with all work queued so far, on every stream."""
        if not self._has_context_events:  # An event that was never recorded counts as complete.
            self.synchronize()
        elif status := api.cuCtxRecordEvent(self._context, event)[0]:
            if status == _CAPTURE_INVALIDATED:
                message = "a graph is being captured; do that inside `with dk.memory.hold()`"
                raise CudaAPIError(status, message)
            check(status, "cuCtxRecordEvent")

    def is_complete(self, event: Event) -> bool:
        status = api.cuEventQuery(event)[0]
        if status and status != _NOT_READY:
            check(status, "cuEventQuery")
        return not status

    def wait(self, event: Event) -> None:
        checked(api.cuEventSynchronize, event)

    def synchronize(self) -> None:
        with self.current():
            checked(api.cuCtxSynchronize)

    def is_capturing(self) -> bool:
        """Return whether a blocking stream, or torch's or CuPy's current one, is capturing.

        No call shows a capture on any other stream.
        """
        if api.cuStreamIsCapturing(_LEGACY_STREAM)[0] == _BLOCKING_STREAM_CAPTURES:
            return True
        torch, cupy = sys.modules.get("torch.cuda"), sys.modules.get("cupy.cuda")
        try:
            return bool(
                (torch and torch.is_initialized() and torch.is_current_stream_capturing())
                or (cupy and cupy.get_current_stream().is_capturing())
            )
        except AttributeError:  # Another thread is importing it.
            return False
