"""Launching on a GPU, straight through the driver."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver as api
from numba import cuda

from typing_ext.compat import kernels
from typing_ext.core.formats import UINT8

from ...cache import compiled
from ...memory.driver import check, checked
from ..arrays import staging
from ..arrays.array import Array
from ..arrays.results import Allocation, empty_beside
from ..device import driver, graphs
from ..device.geometry import PORTABLE_CLUSTER, Geometry
from ..device.target import Target
from .parameters import Values
from .steps import Arrays, ForeignKernel, Launch

_CLUSTER_DIMENSION, _EARLY_START = 4, 6  # These number a CUlaunchAttribute.


@functools.cache
def _attributes(is_early: bool, cluster: int) -> ctypes.Array[ctypes.Array[ctypes.c_uint32]]:
    """Return a launch's attributes. They stay alive, since recorded launches point to them."""
    rows: list[tuple[int, ...]] = [(_EARLY_START, 0, 1)] * is_early
    rows += [(_CLUSTER_DIMENSION, 0, cluster, 1, 1)] * bool(cluster)
    return (ctypes.c_uint32 * 18 * len(rows))(*rows)  # type: ignore[misc]


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid_block_shared", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Loaded(NamedTuple):
    """Numba's compiled kernel, and its CUfunction. That is 0 if only Numba can launch it."""

    kernel: Any
    function: int


class GpuLauncher:
    """Runs on `stream`, ordered with the `others`. The target's context must be current."""

    def __init__(
        self, target: Target, stream: int, others: list[int], capture: graphs.Capture | None
    ) -> None:
        self.target, self.stream, self.others, self.capture = target, stream, others, capture
        self._workspace: object = None

    def load(self, launch: Launch) -> Loaded:
        kernel, shared = launch.kernel, launch.geometry.shared
        is_foreign = isinstance(kernel, ForeignKernel)
        loaded: Any = kernel._load() if is_foreign else compiled.load(kernel, launch.signature)
        handle, device = api.CUkernel(kernels.handle_of(loaded)), self.target.device
        limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        is_allowed = not shared or shared <= checked(
            api.cuKernelGetAttribute, limit, handle, device
        )
        if not is_allowed and api.cuKernelSetAttribute(limit, shared, handle, device)[0]:
            raise ValueError(f"shared={shared} is more than this GPU gives a block of this kernel")
        if launch.geometry.cluster > PORTABLE_CLUSTER:
            large = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(api.cuKernelSetAttribute, large, 1, handle, device)
        if not (loaded.debug or loaded.cooperative):
            return Loaded(loaded, int(checked(api.cuKernelGetFunction, handle)))
        if launch.parameters.has_descriptors:
            raise TypeError("a debug or cooperative kernel cannot take a TensorMap")
        return Loaded(loaded, 0)

    @contextlib.contextmanager
    def staged(self, arrays: Arrays) -> Iterator[Arrays]:
        if self.capture and any(a.device is None and a.size for a in arrays.values()):
            raise ValueError(
                "a CUDA graph cannot capture a launch on host arrays; pass device arrays"
            )
        for other in self.others:
            driver.order_after(self.stream, other)
        with staging.on_gpu(arrays, self.stream) as moved:
            yield moved
        for other in self.others:
            driver.order_after(other, self.stream)

    def keep(self, result: Array) -> None:
        """torch's allocator already keeps what it gives out during its own captures."""
        if self.capture and (result.kind, result.stream) != ("torch", self.stream):
            self.capture.owners.append(result.owner)

    def workspace(self, size: int, like: Array) -> int:
        """Allocate from the arrays' own library, which reuses memory in its stream's order."""
        if self.capture:
            return self.capture.workspace(self.stream, size)
        if like.device is None:
            self._workspace = memory = cuda.current_context().memalloc(size)
            return int(memory.device_pointer)
        self._workspace = array = empty_beside(like, Allocation((size,), UINT8))
        return array.address

    def copy(self, target: int, source: int, size: int) -> None:
        checked(api.cuMemcpyAsync, target, source, size, self.stream)

    def zero(self, address: int, size: int) -> None:
        arguments = map(ctypes.c_void_p, (address, 0, size, self.stream))
        check(api.CUresult(driver.library().cuMemsetD8Async(*arguments)), "cuMemsetD8Async")

    def config(self, geometry: Geometry) -> LaunchConfig:
        config = LaunchConfig((*geometry.grid, *geometry.block, geometry.shared), self.stream)
        is_early = geometry.is_early and self.target.capability >= (9, 0)
        if attributes := _attributes(is_early, geometry.cluster):
            config.attributes = ctypes.addressof(attributes)
            config.attribute_count = len(attributes)
        return config

    def start(self, launch: Launch, loaded: Any, values: Values) -> None:
        packed, positions = launch.parameters.bound(values), launch.parameters.positions
        geometry = launch.geometry
        if not loaded.function:
            # The driver reads only as many of each word's bytes as the parameter has.
            ends = [*positions[1:], len(packed)]
            words = [
                ctypes.c_uint64.from_buffer_copy(packed[start:end].ljust(8, b"\0"))
                for start, end in zip(positions, ends, strict=False)
            ]
            extents = geometry.grid, geometry.block
            kernels.launch_through_numba(
                loaded.kernel, words, *extents, self.stream, geometry.shared
            )
            return
        buffer = (ctypes.c_char * len(packed)).from_buffer(packed)
        start = ctypes.addressof(buffer)
        pointers = (ctypes.c_void_p * len(positions))(*[start + n for n in positions])
        config, function = ctypes.byref(self.config(geometry)), ctypes.c_void_p(loaded.function)
        status = driver.library().cuLaunchKernelEx(config, function, pointers, None)
        check(api.CUresult(status), f"launching {launch.name}")

    def wait(self) -> None:
        if not self.capture:
            driver.synchronize(self.stream)


@contextlib.contextmanager
def session(target: Target, arrays: Iterable[Array], stream: int | None) -> Iterator[GpuLauncher]:
    """Give a launcher for `stream`, or else for the streams of the arrays."""
    streams = list(dict.fromkeys(a.stream for a in arrays if a.device is not None))
    streams = (streams or [0]) if stream is None else [stream]
    with driver.on_device(target.device):
        # Waiting for a stream outside a capture would break the capture.
        captured = list(filter(driver.is_capturing, streams))
        if captured:
            with graphs.capturing(captured[0]) as capture:
                yield GpuLauncher(target, captured[0], captured[1:], capture)
        else:
            graphs.release_finished()
            yield GpuLauncher(target, streams[0], streams[1:], None)
