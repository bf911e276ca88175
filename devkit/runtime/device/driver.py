"""The driver calls around a launch."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as api
from numba import cuda

from ...memory.driver import checked


def device_of(address: int) -> int:
    """The GPU that holds an address; for an empty array, the current one."""
    current = cuda.get_current_device().id  # also gives this thread a context
    if not address:
        return int(current)
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(checked(api.cuPointerGetAttribute, attribute, address))


@contextlib.contextmanager
def on_device(device: int | None) -> Iterator[Any]:
    """Numba's context for a device, current for the block. None means the current device."""
    context = cuda.current_context()
    if device is None or context.device.id == device:
        yield context
    else:
        with cuda.gpus[device]:
            yield cuda.current_context()


def torch_on_stream(stream: int, device: int) -> Any:
    """A context in which torch's current stream is that one."""
    streams = sys.modules["torch"].cuda
    return streams.stream(
        streams.ExternalStream(stream, device) if stream else streams.default_stream(device)
    )


def stream_handle(stream: Any) -> int:
    """Of a Numba, CuPy, torch or cuda.core stream, or of an integer."""
    if isinstance(stream, int):
        return stream
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, api.CUstream):
        return int(stream)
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
    """Between any two addresses, after the stream's work. Blocks."""
    checked(api.cuMemcpyAsync, target, source, size, stream)
    synchronize(stream)


def synchronize(stream: int) -> None:
    checked(api.cuStreamSynchronize, stream)


def is_capturing(stream: int) -> bool:
    """Whether work on it goes into a graph."""
    status, capture = api.cuStreamIsCapturing(stream)
    return not status and bool(capture)
