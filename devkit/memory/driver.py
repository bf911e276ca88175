"""The driver calls of the allocator, one a method, so that tests can stand in for them."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cuda.bindings import driver as api
from numba.cuda.cudadrv.driver import CudaAPIError

__all__ = ["OUT_OF_MEMORY", "CudaAPIError", "Driver", "check", "checked"]

OUT_OF_MEMORY = api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_NOT_READY = api.CUresult.CUDA_ERROR_NOT_READY
_BLOCKING_STREAM_CAPTURES = api.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_CAPTURE_INVALIDATED = api.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
_DESCRIPTOR = api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_RELAXED = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_LEGACY_STREAM = api.CUstream(api.CU_STREAM_LEGACY)
_FIRST_DRIVER_WITH_CONTEXT_EVENTS = 12050
_USUAL_GRANULARITY = 2 << 20


def check(status: Any, action: str) -> None:
    if status:
        raise CudaAPIError(status, f"{action} failed with {status.name}")


def checked(function: Callable[..., Any], *args: Any) -> Any:
    """The result of a driver call. A failure raises Numba's usual error."""
    status, *results = function(*args)
    check(status, function.__name__)
    return results[0] if len(results) == 1 else results


def _located(description: Any, device: int) -> Any:
    description.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = device
    return description


@functools.cache
def _access_for(device: int) -> Any:
    access = _located(api.CUmemAccessDesc(), device)
    access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


class Driver:
    """For one device and its context."""

    def __init__(self, device: int, context: Any) -> None:
        self.device, self._context = device, api.CUcontext(int(context))
        self.total_bytes: int = checked(api.cuDeviceTotalMem, device)
        self.has_vmm = self._supports("VIRTUAL_MEMORY_MANAGEMENT")
        self._properties = _located(api.CUmemAllocationProp(), device)
        self._properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        if self._supports("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"):
            self._properties.requestedHandleTypes = _DESCRIPTOR
        self.granularity = _USUAL_GRANULARITY
        if self.has_vmm:
            least = api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self.granularity = checked(api.cuMemGetAllocationGranularity, self._properties, least)
        version = checked(api.cuDriverGetVersion)
        self._has_context_events = version >= _FIRST_DRIVER_WITH_CONTEXT_EVENTS

    def _supports(self, feature: str) -> bool:
        attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{feature}_SUPPORTED")
        return bool(checked(api.cuDeviceGetAttribute, attribute, self.device))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Calls inside go to this context, and a graph capture on any stream lets them pass."""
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
        with self.current():
            return int(checked(api.cuMemGetInfo)[0])

    def allocate_segment(self, size: int) -> int:
        return int(checked(api.cuMemAlloc, size))

    def free_segment(self, address: int) -> None:
        checked(api.cuMemFree, address)

    def reserve(self, size: int) -> int:
        return int(checked(api.cuMemAddressReserve, size, 0, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        checked(api.cuMemAddressFree, address, size)

    def create(self, size: int) -> Any:
        return checked(api.cuMemCreate, size, self._properties, 0)

    def release(self, handle: Any) -> None:
        checked(api.cuMemRelease, handle)

    def export_descriptor(self, handle: Any) -> int:
        return int(checked(api.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))

    def import_descriptor(self, descriptor: int) -> Any:
        return checked(api.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)

    def map(self, address: int, size: int, handle: Any) -> None:
        checked(api.cuMemMap, address, size, 0, handle, 0)

    def allow_access(self, address: int, size: int, devices: Iterable[int]) -> None:
        access = [_access_for(device) for device in devices]
        checked(api.cuMemSetAccess, address, size, access, len(access))

    def unmap(self, address: int, size: int) -> None:
        """Does not wait for kernels that use the range."""
        checked(api.cuMemUnmap, address, size)

    def create_event(self) -> Any:
        with self.current():
            return checked(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def destroy_event(self, event: Any) -> None:
        checked(api.cuEventDestroy, event)

    def record(self, event: Any) -> None:
        """The event completes with all work queued so far, on every stream."""
        if not self._has_context_events:  # An event that was never recorded counts as complete.
            self.synchronize()
        elif status := api.cuCtxRecordEvent(self._context, event)[0]:
            if status == _CAPTURE_INVALIDATED:
                message = "a graph is being captured; do that inside `with dk.memory.hold()`"
                raise CudaAPIError(status, message)
            check(status, "cuCtxRecordEvent")

    def is_complete(self, event: Any) -> bool:
        status = api.cuEventQuery(event)[0]
        if status and status != _NOT_READY:
            check(status, "cuEventQuery")
        return not status

    def wait(self, event: Any) -> None:
        checked(api.cuEventSynchronize, event)

    def synchronize(self) -> None:
        with self.current():
            checked(api.cuCtxSynchronize)

    def is_capturing(self) -> bool:
        """On a blocking stream, or on torch's or CuPy's current one. No call shows the others."""
        if api.cuStreamIsCapturing(_LEGACY_STREAM)[0] == _BLOCKING_STREAM_CAPTURES:
            return True
        torch, cupy = sys.modules.get("torch.cuda"), sys.modules.get("cupy.cuda")
        try:
            return bool(
                (torch and torch.is_initialized() and torch.is_current_stream_capturing())
                or (cupy and cupy.get_current_stream().is_capturing())
            )
        except AttributeError:  # another thread is importing it
            return False
