"""The driver calls of the allocator, one a method, so that tests can stand in for them."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as api
from numba.cuda.cudadrv.driver import CudaAPIError

__all__ = ["OUT_OF_MEMORY", "CudaAPIError", "Driver", "check", "checked"]

OUT_OF_MEMORY = api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_FIRST_DRIVER_WITH_CONTEXT_EVENTS = 12050


def check(status: Any, action: str) -> None:
    if status:
        raise CudaAPIError(status, f"{action} failed with {status.name}")


def checked(function: Callable[..., Any], *args: Any) -> Any:
    """The result of a driver call. A failure raises Numba's usual error."""
    status, *results = function(*args)
    check(status, function.__name__)
    return results[0] if len(results) == 1 else results


class Driver:
    """For one device. Its context must be current for the fences."""

    def __init__(self, device: int, context: Any) -> None:
        supported = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        if not checked(api.cuDeviceGetAttribute, supported, device):
            raise RuntimeError(
                f"devkit.memory needs virtual memory management, which GPU {device} lacks"
            )
        self._context = context
        self._properties, self._access = api.CUmemAllocationProp(), api.CUmemAccessDesc()
        self._properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device
        minimum = api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granularity: int = checked(
            api.cuMemGetAllocationGranularity, self._properties, minimum
        )
        self.total_bytes: int = checked(api.cuDeviceTotalMem, device)
        self._has_context_events = (
            checked(api.cuDriverGetVersion) >= _FIRST_DRIVER_WITH_CONTEXT_EVENTS
        )

    def free_bytes(self) -> int:
        return int(checked(api.cuMemGetInfo)[0])

    def reserve(self, size: int) -> int:
        return int(checked(api.cuMemAddressReserve, size, 0, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        checked(api.cuMemAddressFree, address, size)

    def create(self, size: int) -> Any:
        return checked(api.cuMemCreate, size, self._properties, 0)

    def release(self, handle: Any) -> None:
        checked(api.cuMemRelease, handle)

    def map(self, address: int, size: int, handle: Any) -> None:
        checked(api.cuMemMap, address, size, 0, handle, 0)

    def allow_access(self, address: int, size: int) -> None:
        checked(api.cuMemSetAccess, address, size, [self._access], 1)

    def unmap(self, address: int, size: int) -> None:
        """Does not wait for kernels that use the range."""
        checked(api.cuMemUnmap, address, size)

    def create_event(self) -> Any:
        return checked(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def destroy_event(self, event: Any) -> None:
        checked(api.cuEventDestroy, event)

    def record(self, event: Any) -> None:
        """The event completes with all work queued so far, on every stream."""
        if self._has_context_events:
            checked(api.cuCtxRecordEvent, self._context, event)
        else:  # An event that was never recorded counts as complete.
            self.synchronize()

    def is_complete(self, event: Any) -> bool:
        (status,) = api.cuEventQuery(event)
        if status == api.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(status, "cuEventQuery")
        return True

    def wait(self, event: Any) -> None:
        checked(api.cuEventSynchronize, event)

    def synchronize(self) -> None:
        """Also when the context is not current, as in cuda.close()."""
        checked(api.cuCtxPushCurrent, self._context)
        try:
            checked(api.cuCtxSynchronize)
        finally:
            api.cuCtxPopCurrent()
