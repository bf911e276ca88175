"""Reaching arrays that were made on a real GPU before `emulated()` began, or by another library."""

from cuda.bindings import driver as api

from typing_ext.compat.workarounds import has_gpu

from ..memory.driver import checked


def device_of(address: int) -> int | None:
    """Return the real GPU whose driver knows this address, if there is one."""
    if not has_gpu():
        return None
    ordinal = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, device = api.cuPointerGetAttribute(ordinal, address)
    return None if status else int(device)


def copy(target: int, source: int, size: int, device: int) -> None:
    """Copy after all the work that is queued on a real GPU, and wait for the copy."""
    checked(api.cuCtxPushCurrent, checked(api.cuDevicePrimaryCtxRetain, device))
    try:
        checked(api.cuCtxSynchronize)
        checked(api.cuMemcpy, target, source, size)
        checked(api.cuCtxSynchronize)
    finally:
        api.cuCtxPopCurrent()
        api.cuDevicePrimaryCtxRelease(device)
