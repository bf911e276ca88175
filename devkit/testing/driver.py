"""A pretend CUDA driver on host memory, whose work is done when each call returns."""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import SupportsInt

from cuda.bindings import driver as api

from typing_ext.compat.pretend_device import CudaAPIError
from typing_ext.compat.pretend_kernels import Function

from ..emulator import heap, memory
from ..emulator.errors import EmulatorError
from ..runtime.device.architecture import occupancy
from ..runtime.device.target import EMULATOR
from . import card, real_memory

# With no queue, and no profiler or cache to set up, these calls have nothing left to do.
_ALREADY_DONE = {
    "cuCtxSynchronize",
    "cuEventDestroy",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuProfilerStart",
    "cuProfilerStop",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
}


def _error(code: str, what: str) -> CudaAPIError:
    return CudaAPIError(getattr(api.CUresult, f"CUDA_ERROR_{code}"), f"{what}: CUDA_ERROR_{code}")


def _total_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.stack: list[api.CUcontext] = []


class PretendDriver:
    """The driver's functions as Numba wraps them: each returns its result, or raises."""

    name = card.NAME

    def __init__(self) -> None:
        self.events: dict[int, float] = {}  # when each was last recorded
        self._contexts = _Contexts()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("cu"):
            raise AttributeError(name)

        def call(*_: object) -> None:
            if name not in _ALREADY_DONE:
                raise EmulatorError(f"the CPU emulator has no stand-in for the driver's {name}")

        return call

    def allocate(self, size: int) -> memory.Stretch:
        if size > _total_bytes():
            raise _error("OUT_OF_MEMORY", f"allocating {size} bytes")
        return memory.allocate(size)

    def pin(self, address: int, size: int, owner: object) -> memory.Stretch:
        return memory.Stretch(address, size, owner)

    def memory_info(self) -> tuple[int, int]:
        """Return the free and the total bytes. The device is as large as the host's memory."""
        return max(_total_bytes() - memory.used_bytes(), 0), _total_bytes()

    def run_heap_statistics(self, action: str, addresses: Sequence[int]) -> None:
        """Do the work of the kernel `NRT_MemSys_ACTION`, which is C++ of Numba's."""
        made, freed = heap.counts.allocations, heap.counts.frees
        words = {"alloc": made, "free": freed, "mi_alloc": made, "mi_free": freed}
        answers = {f"read_{name}": struct.pack("Q", count) for name, count in words.items()}
        answers["read"] = b"".join(answers.values())
        answers["stats_enabled"] = bytes([heap.counts.is_enabled])
        if action in answers:
            ctypes.memmove(addresses[0], answers[action], len(answers[action]))
        elif action in ("enable_stats", "disable_stats"):
            heap.counts.is_enabled = action == "enable_stats"
        else:
            print(*(f"{name}: {count}" for name, count in words.items()), sep="\n")

    def cuMemGetInfo(self) -> tuple[int, int]:
        return self.memory_info()

    def cuDriverGetVersion(self) -> int:
        return int(api.CUDA_VERSION)

    def cuDeviceGetCount(self) -> int:
        return 1

    def cuDeviceGetAttribute(self, attribute: api.CUdevice_attribute, device: int) -> int:
        return card.ATTRIBUTES.get(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    def cuCtxGetDevice(self) -> int:
        return 0

    def cuCtxGetCurrent(self) -> api.CUcontext:
        return self._contexts.stack[-1] if self._contexts.stack else api.CUcontext(0)

    def cuCtxPushCurrent(self, context: api.CUcontext) -> None:
        self._contexts.stack.append(context)

    def cuCtxPopCurrent(self) -> api.CUcontext:
        return self._contexts.stack.pop()

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, function: Function, threads: int, shared: int
    ) -> int:
        used = function.attrs
        return occupancy(EMULATOR.capability, threads, used.regs, used.shared + shared)[1]

    def cuPointerGetAttribute(
        self, attribute: api.CUpointer_attribute, address: SupportsInt
    ) -> int:
        answers = {"DEVICE_ORDINAL": 0, "DEVICE_POINTER": int(address)}
        name = attribute.name.removeprefix("CU_POINTER_ATTRIBUTE_")
        if name not in answers:
            raise EmulatorError(f"the CPU emulator does not know the {name} of a pointer")
        return answers[name]

    def cuMemHostGetDevicePointer(self, address: int, flags: int) -> api.CUdeviceptr:
        return api.CUdeviceptr(address)

    def cuMemGetAddressRange(self, address: SupportsInt) -> memory.Span:
        if (span := memory.span_around(int(address))) is None:
            raise _error("NOT_FOUND", f"no allocation holds the address {int(address):#x}")
        return span

    def _real_device(self, address: int, size: int) -> int | None:
        """Return the real GPU that holds device memory, or None if the pretend one does."""
        if memory.span_around(address, size):
            return None
        if (device := real_memory.device_of(address)) is None:
            raise _error("INVALID_VALUE", f"no allocation holds {size} bytes at {address:#x}")
        return device

    def _copy(self, target: int, source: int, size: int, *on_device: int) -> None:
        if size:
            devices = {self._real_device(address, size) for address in on_device}
            if (device := next((d for d in devices if d is not None), None)) is None:
                ctypes.memmove(target, source, size)
            else:
                real_memory.copy(target, source, size, device)

    def cuMemcpyHtoD(self, target: SupportsInt, source: int, size: int, *stream: object) -> None:
        self._copy(int(target), source, size, int(target))

    def cuMemcpyDtoH(self, target: int, source: SupportsInt, size: int, *stream: object) -> None:
        self._copy(target, int(source), size, int(source))

    def cuMemcpyDtoD(
        self, target: SupportsInt, source: SupportsInt, size: int, *stream: object
    ) -> None:
        self._copy(int(target), int(source), size, int(target), int(source))

    def cuMemcpy(
        self, target: SupportsInt, source: SupportsInt, size: int, *stream: object
    ) -> None:
        ends = int(target), int(source)
        self._copy(*ends, size, *(end for end in ends if real_memory.device_of(end) is not None))

    def cuMemsetD8(self, target: SupportsInt, byte: int, size: int, *stream: object) -> None:
        filled = ctypes.create_string_buffer(bytes([byte & 0xFF]) * size, size)
        self.cuMemcpyHtoD(target, ctypes.addressof(filled), size)

    cuMemcpyHtoDAsync, cuMemcpyDtoHAsync = cuMemcpyHtoD, cuMemcpyDtoH
    cuMemcpyDtoDAsync, cuMemcpyAsync, cuMemsetD8Async = cuMemcpyDtoD, cuMemcpy, cuMemsetD8

    def cuEventCreate(self, flags: int) -> int:
        """Return the one event with which devkit orders streams. Numba's are made elsewhere."""
        return 0

    def cuEventRecord(self, event: SupportsInt, stream: object) -> None:
        self.events[int(event)] = time.perf_counter()

    def cuEventElapsedTime(self, start: int, end: int) -> float:
        if not {start, end} <= self.events.keys():
            raise _error("INVALID_HANDLE", "an event has not been recorded")
        return (self.events[end] - self.events[start]) * 1e3


class PretendBindings:
    """`cuda.bindings.driver` over a pretend driver: each function returns a status first."""

    def __init__(self, driver: PretendDriver) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> object:
        if not name.startswith("cu"):
            return getattr(api, name)
        return lambda *args: (api.CUresult.CUDA_SUCCESS, getattr(self._driver, name)(*args))
