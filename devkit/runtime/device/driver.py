"""The driver calls around a launch."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Protocol

from cuda.bindings import driver as api
from numba import cuda

from ...memory.driver import checked


class _NumbaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class _TorchStream(Protocol):
    cuda_stream: int


class _CuPyStream(Protocol):
    ptr: int


StreamLike = int | _NumbaStream | _TorchStream | _CuPyStream


@functools.cache
def library() -> ctypes.CDLL:
    """Return the driver's C functions, which are quicker to call than cuda.bindings."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def device_count() -> int:
    return int(checked(api.cuDeviceGetCount))


def device_of(address: int) -> int:
    """Return the GPU that holds an address, or the current GPU for a null one."""
    current = cuda.get_current_device().id  # This also gives the thread a context.
    if not address:
        return int(current)
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(checked(api.cuPointerGetAttribute, attribute, address))


@contextlib.contextmanager
def on_device(device: int | None) -> Iterator[cuda.driver.Context]:
    """Make Numba's context for a device current for the block. None means the current device."""
    context = cuda.current_context()
    if device is None or context.device.id == device:
        yield context
    else:
        with cuda.gpus[device]:
            yield cuda.current_context()


def torch_on_stream(stream: int, device: int) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `stream` is torch's current stream."""
    streams = sys.modules["torch"].cuda
    chosen = streams.ExternalStream(stream, device) if stream else streams.default_stream(device)
    return streams.stream(chosen)


def stream_handle(stream: StreamLike) -> int:
    """Return the driver's handle for a Numba, CuPy, torch or cuda.core stream."""
    if hasattr(stream, "__index__") or isinstance(stream, api.CUstream):
        return int(stream)  # type: ignore[arg-type]
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")


def order_after(stream: int, earlier: int) -> None:
    """Make what comes next on `stream` wait for what is queued on `earlier`."""
    event = checked(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        checked(api.cuEventRecord, event, earlier)
        checked(api.cuStreamWaitEvent, stream, event, 0)
    finally:
        api.cuEventDestroy(event)


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Copy between any two addresses after the stream's work, and wait for the copy."""
    checked(api.cuMemcpyAsync, target, source, size, stream)
    synchronize(stream)


def synchronize(stream: int) -> None:
    checked(api.cuStreamSynchronize, stream)


def is_capturing(stream: int) -> bool:
    """Return whether work on the stream goes into a graph. The default stream's never does."""
    status, capture = api.cuStreamIsCapturing(stream) if stream else (0, 0)
    return not status and bool(capture)
