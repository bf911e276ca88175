"""Launching on a GPU, straight through the driver."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as api

from typing_ext.compat import kernels

from ..memory.driver import check, checked
from . import descriptors, staging
from .arguments import Call
from .arrays import Array
from .device import driver
from .device.geometry import Geometry

_END, _BUFFER, _BUFFER_SIZE = 0, 1, 2  # the keys of cuLaunchKernelEx's `extra`
# A CUlaunchAttribute: programmatic stream serialization (6), switched on.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid_block_shared", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """ctypes, with its arguments made once, costs a third of what cuda.bindings does."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class Prepared:
    """A launch that lacks only its addresses and scalars. One thread owns it."""

    def __init__(
        self, loaded: Any, context: Any, geometry: Geometry, stream: int, call: Call
    ) -> None:
        self._loaded, self._context, self._device = loaded, context, context.device
        self._prepare_parameters(call)
        self._prepare_descriptors(call)
        config = _LaunchConfig((*geometry.grid, *geometry.block, geometry.shared), stream)
        if geometry.is_early and context.device.compute_capability >= (9, 0):
            config.attributes, config.attribute_count = ctypes.addressof(_EARLY_START), 1
        # A function belongs to one context, so the driver refuses it while another is current.
        function = checked(api.cuKernelGetFunction, api.CUkernel(kernels.handle_of(loaded)))
        self._launch = functools.partial(
            _library().cuLaunchKernelEx,
            ctypes.byref(config),
            ctypes.c_void_p(int(function)),
            self._pointers,
            self._extra if self._size.value and not self._pointers else None,
        )

    def _prepare_parameters(self, call: Call) -> None:
        """Fixed parameters become byte strings between the ones that change."""
        parameters, packed = list(call.parameters()), call.packed()
        codes, layout, position = "", "=", 0
        self._fields: list[Any] = []
        self.values = [value for _, value, changes in parameters if changes]
        for code, _, changes in parameters:
            codes += code
            if changes:
                end = struct.calcsize(codes)
                fixed = packed[position : end - struct.calcsize(code)]
                layout, position = f"{layout}{len(fixed)}s{code}", end
                self._fields += [fixed, None]
        self._fields.append(packed[position:])
        self._pack_into = struct.Struct(f"{layout}{len(packed) - position}s").pack_into
        self._buffer, self._size = (
            ctypes.create_string_buffer(len(packed)),
            ctypes.c_size_t(len(packed)),
        )
        addresses = ctypes.addressof(self._buffer), ctypes.addressof(self._size)
        self._extra = (ctypes.c_void_p * 5)(_BUFFER, addresses[0], _BUFFER_SIZE, addresses[1], _END)

    def _prepare_descriptors(self, call: Call) -> None:
        """With a pointer to each parameter, the driver finds the place of an aligned one."""
        self._pointers: Any = None
        self._encoders = []
        if found := list(call.descriptors()):
            codes, _, changes = zip(*call.parameters(), strict=True)
            ends = (struct.calcsize("".join(codes[: i + 1])) for i in range(len(codes)))
            starts = [
                ctypes.addressof(self._buffer) + end - struct.calcsize(code)
                for end, code in zip(ends, codes, strict=True)
            ]
            self._pointers = (ctypes.c_void_p * len(starts))(*starts)
            self._encoders = [
                (p, sum(changes[:p]), descriptors.encoder(a, rows)) for p, a, rows in found
            ]

    def run(self, values: list[Any]) -> int:
        """The driver's status, which is 0 if the kernel was launched."""
        if self._device.primary_context is not self._context:  # after cuda.close()
            return int(api.CUresult.CUDA_ERROR_CONTEXT_IS_DESTROYED)
        fields = self._fields
        fields[1::2] = values
        self._pack_into(self._buffer, 0, *fields)
        owners = []
        for place, value, encode in self._encoders:
            self._pointers[place], owner = encode(values[value])
            owners.append(owner)
        return self._launch()  # type: ignore[no-any-return]


def common_device(arrays: Sequence[Array]) -> int | None:
    devices = sorted({a.device for a in arrays if a.device is not None and a.size})
    if len(devices) > 1:
        raise ValueError(
            f"the arrays are on different devices: GPU {devices[0]} and GPU {devices[1]}"
        )
    return devices[0] if devices else None


def _allow_shared_bytes(loaded: Any, shared: int, device: int) -> None:
    kernel = api.CUkernel(kernels.handle_of(loaded))
    limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    is_allowed = shared <= checked(api.cuKernelGetAttribute, limit, kernel, device)
    if not is_allowed and api.cuKernelSetAttribute(limit, shared, kernel, device)[0]:
        raise ValueError(f"shared={shared} is more than this GPU gives a block of this kernel")


def _start(
    name: str, loaded: Any, context: Any, geometry: Geometry, stream: int, call: Call
) -> Prepared | None:
    if loaded.debug or loaded.cooperative:
        if any(call.descriptors()):
            raise TypeError("a debug or cooperative kernel cannot take a TensorMap")
        words = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
        packed = [struct.pack(code, value) for code, value, _ in call.parameters()]
        values = [words[len(data)].from_buffer_copy(data) for data in packed]
        kernels.launch_through_numba(
            loaded, values, geometry.grid, geometry.block, stream, geometry.shared
        )
        return None
    prepared = Prepared(loaded, context, geometry, stream, call)
    check(api.CUresult(prepared.run(prepared.values)), f"launching {name}")
    return prepared


def _captured(streams: list[int], call: Call) -> list[int]:
    """Those being captured. Waiting for any other stream would break the capture."""
    captured = list(filter(driver.is_capturing, filter(None, streams)))
    if captured and any(array.device is None and array.size for array in call.arrays):
        raise ValueError("a CUDA graph cannot capture a launch on host arrays; pass device arrays")
    return captured


def launch(
    name: str, load: Callable[[], Any], call: Call, geometry: Geometry, stream: int | None
) -> Prepared | None:
    """`load` gives the kernel for the current device.

    Returns the launch if repeating it needs no copy and no ordering between streams.
    """
    streams = list(dict.fromkeys(a.stream for a in call.arrays if a.device is not None))
    streams = (streams or [0]) if stream is None else [stream]
    with driver.on_device(common_device(call.arrays)) as context:
        stream, *others = _captured(streams, call) or streams
        loaded = load()
        call.check_operands()
        if geometry.is_empty:
            return None
        if geometry.shared:
            _allow_shared_bytes(loaded, geometry.shared, context.device.id)
        for other in others:
            driver.order_after(stream, other)
        with staging.native(call.arrays) as swapped:
            readable = call.moved(swapped)
            with staging.on_gpu(readable.arrays, stream) as copied:
                prepared = _start(name, loaded, context, geometry, stream, readable.moved(copied))
        for other in others:
            driver.order_after(other, stream)
    for cleanup in call.cleanups:
        cleanup()
    return None if len(streams) > 1 or copied else prepared
