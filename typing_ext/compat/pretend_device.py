"""Putting a pretend driver under Numba's own arrays, streams, events and device queries.

Numba's finalizers look the driver's functions up when they run, which may be on either side of
the change. So a pretend object never frees itself through the driver, and the functions that free
real objects are never replaced.
"""

import contextlib
import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from cuda.bindings import driver as api
from numba.cuda.cudadrv import devicearray, devices, driver
from numba.cuda.memory_management.nrt import rtsys

from . import workarounds
from .temporary import replaced, wrapped

CudaAPIError = driver.CudaAPIError
_FREEING = {
    "cuMemFree",
    "cuMemFreeHost",
    "cuMemHostUnregister",
    "cuEventDestroy",
    "cuStreamDestroy",
    "cuLibraryUnload",
}


class Stretch(Protocol):
    """Memory that lasts as long as this object does."""

    address: int
    size: int


class Backend(Protocol):
    """The pretend card. It also has the driver's functions, which return results or raise."""

    name: str
    events: dict[int, float]

    def allocate(self, size: int) -> Stretch: ...

    def pin(self, address: int, size: int, owner: object) -> Stretch: ...

    def memory_info(self) -> tuple[int, int]: ...

    def run_heap_statistics(self, action: str, addresses: Sequence[int]) -> None: ...


class _MemoryManager(driver.NumbaCUDAMemoryManager):
    """Gives out Numba's own kinds of pointer, to the backend's memory."""

    def __init__(self, context: driver.Context, backend: Backend) -> None:
        super().__init__(context=context)
        self._backend = backend
        self._live: dict[int, tuple[object, Stretch]] = {}

    def _own(self, kind: type, stretch: Stretch, pointer: object) -> Any:
        release = functools.partial(self._live.pop, id(stretch), None)
        memory = kind(weakref.proxy(self.context), pointer, stretch.size, finalizer=release)
        self._live[id(stretch)] = memory, stretch
        return memory.own()

    def _on_host(self, stretch: Stretch, is_mapped: bool) -> Any:
        if is_mapped:
            return self._own(driver.MappedMemory, stretch, stretch.address)
        return driver.PinnedMemory(self.context, stretch.address, stretch.size, owner=stretch)

    def memalloc(self, size: int) -> driver.OwnedPointer:
        stretch = self._backend.allocate(size)
        return self._own(driver.AutoFreePointer, stretch, api.CUdeviceptr(stretch.address))

    def memallocmanaged(self, size: int, attach_global: bool) -> driver.OwnedPointer:
        stretch = self._backend.allocate(size)
        return self._own(driver.ManagedMemory, stretch, api.CUdeviceptr(stretch.address))

    def memhostalloc(
        self, size: int, mapped: bool = False, portable: bool = False, wc: bool = False
    ) -> Any:
        return self._on_host(self._backend.allocate(size), mapped)

    def mempin(self, owner: object, pointer: int, size: int, mapped: bool = False) -> Any:
        return self._on_host(self._backend.pin(pointer, size, owner), mapped)

    def get_memory_info(self) -> driver.MemoryInfo:
        return driver.MemoryInfo(*self._backend.memory_info())

    def initialize(self) -> None:
        """There is no cache of freed memory to size."""


class _Context(driver.Context):
    def __init__(self, device: "PretendDevice", backend: Backend) -> None:
        # Numba's constructor would settle which memory manager the whole process uses.
        self.device, self.handle, self._backend = device, api.CUcontext(1), backend
        self.allocations: dict[object, object] = {}
        self.modules: dict[object, object] = {}
        self.extras: dict[object, object] = {}
        self.deallocations = driver._PendingDeallocs()
        self.memory_manager = _MemoryManager(self, backend)
        self.streams: weakref.WeakSet[driver.Stream] = weakref.WeakSet()
        self._handles = itertools.count(0x1000)

    def create_stream(self) -> driver.Stream:
        stream = self.device.lasting[driver.Stream](api.CUstream(next(self._handles)))
        self.streams.add(stream)
        return stream

    def create_event(self, timing: bool = True) -> driver.Event:
        handle = next(self._handles)
        forget = functools.partial(self._backend.events.pop, handle, None)
        return self.device.lasting[driver.Event](api.CUevent(handle), forget)

    def create_module_image(self, image: object, *callbacks: object) -> object:
        return driver.driver.cuLibraryLoadData(image)  # The backend says that it cannot.

    def get_max_potential_block_size(self, func: Any, *_: object, **__: object) -> tuple[int, int]:
        return api.CUresult.CUDA_SUCCESS, func.most_threads


_ARRAY_METHODS = "copy_to_host copy_to_device __getitem__ __setitem__"
_LASTING_METHODS = {
    devicearray.DeviceNDArray: _ARRAY_METHODS,
    devicearray.DeviceRecord: _ARRAY_METHODS,
    driver.Stream: "synchronize",
    driver.Event: "query record synchronize wait elapsed_time",
}


def _lasting(base: type, names: str, scope: contextlib.AbstractContextManager[None]) -> type:
    """Return a subclass whose methods called `names` enter `scope`, and so work after it ends."""

    def method(name: str) -> Callable[..., object]:
        def call(self: object, *args: object, **keywords: object) -> object:
            with contextlib.nullcontext() if workarounds.is_pretending else scope:
                return getattr(super(subclass, self), name)(*args, **keywords)

        return call

    subclass: Any = type(base.__name__, (base,), {name: method(name) for name in names.split()})
    return subclass


class PretendDevice(driver.Device):
    """Numba's device for a backend. `scope` is the context that puts it in place."""

    def __init__(self, backend: Backend, scope: contextlib.AbstractContextManager[None]) -> None:
        self.id, self.name, self.backend = 0, backend.name, backend
        self.uuid = "GPU-00000000-0000-0000-0000-000000000000"
        self.compute_capability = workarounds.ASSUMED_CAPABILITY
        self.lasting = {base: _lasting(base, n, scope) for base, n in _LASTING_METHODS.items()}
        self.primary_context = _Context(self, backend)

    def reset(self) -> None:
        self.primary_context.reset()

    def _adopt(
        self, original: Callable[..., None], array: Any, *args: Any, **keywords: Any
    ) -> None:
        """Construct a device array, which on pretend memory stays readable after the scope."""
        original(array, *args, **keywords)
        if isinstance(getattr(array.gpu_data, "context", None), _Context):
            array.__class__ = self.lasting.get(type(array), type(array))

    def _driver_state(self) -> dict[str, object]:
        real = driver.driver

        def function(name: str) -> Callable[..., object]:
            if name not in _FREEING:
                return getattr(self.backend, name)
            binding = getattr(api, name)
            return functools.wraps(binding)(
                lambda *x: real._check_cuda_python_error(name, binding(*x))
            )

        return {
            "devices": {0: self},
            "is_initialized": True,
            "initialization_error": None,
            "pid": None,
            "_cuda_python_wrap_fn": function,
        }

    def _runtime_state(self) -> dict[str, object]:
        """Return the state of Numba's runtime (NRT), with its statistics kept by the backend."""

        def launch(module: object, stream: object, name: str, params: Sequence[Any] = ()) -> None:
            addresses = [pointer.value for pointer in params]
            self.backend.run_heap_statistics(name.removeprefix("NRT_MemSys_"), addresses)

        state = dict.fromkeys(("ensure_allocated", "ensure_initialized"), lambda *_: None)
        return {**state, "_memsys_module": None, "_single_thread_launch": launch}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Make this Numba's only device, in every thread. Real contexts are left untouched."""
        workarounds.has_gpu()  # Its answer is kept, and must be the real driver's.
        logger = vars(driver).get("_logger") or logging.getLogger(driver.__name__)
        with (
            replaced(workarounds, "is_pretending", True),
            replaced(driver, "_logger", logger),
            replaced(driver.driver, "__dict__", self._driver_state()),
            replaced(rtsys, "__dict__", self._runtime_state()),
            replaced(driver._ActiveContext, "_tls_cache", threading.local()),
            replaced(devices._runtime, "_tls", threading.local()),
            # The one context exists already, and a lock could be held at the time of a fork.
            replaced(devices._runtime, "_lock", contextlib.nullcontext()),
            replaced(devices._DeviceList, "lst", [devices._DeviceContextManager(self)]),
            wrapped(devicearray.DeviceNDArrayBase, "__init__", self._adopt),
        ):
            try:
                yield
            finally:
                for stream in self.primary_context.streams:  # A real driver would crash on these.
                    stream.handle = api.CUstream(0)
