"""One description for NumPy, Numba, CuPy and torch arrays."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from typing_ext.compat import ArgHint, kernels
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, FLOAT16

from .device import driver


@dataclass(slots=True, eq=False)
class Array:
    """Where an array lies. `device` is None on the host; strides count bytes.

    `stream` is the one that its owner orders work on. `layout` replaces the one that its
    strides give: "A" for one kernel to serve every view, or "regular".
    """

    owner: Any
    kind: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    device: int | None = None
    stream: int = 0
    writable: bool = True
    layout: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    def span(self) -> tuple[int, int]:
        """The first byte, and one past the last."""
        if not self.size:
            return self.address, self.address
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.address + low, self.address + high + self.dtype.itemsize

    def is_contiguous(self, order: str) -> bool:
        expected = self.dtype.itemsize
        axes = list(zip(self.shape, self.strides, strict=True))
        for extent, stride in reversed(axes) if order == "C" else axes:
            if extent != 1 and stride != expected:
                return not self.size
            expected *= extent
        return True

    def moveaxis(self, source: int, destination: int) -> "Array":
        """The owner stays as it is; `restrided` makes one that matches."""
        shape, strides = (moved(n, source, destination) for n in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def with_axes_added(self, axes: Iterable[int]) -> "Array":
        """Of extent 1, at those places from the end. The owner stays as it is."""
        shape, strides = list(self.shape), list(self.strides)
        for axis in sorted(axes, reverse=True):
            strides.insert(len(shape) + 1 + axis, self.dtype.itemsize if axis == -1 else 0)
            shape.insert(len(shape) + 1 + axis, 1)
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def as_numpy(self) -> np.ndarray[Any, Any]:
        """A view of the same addresses. For a device array, only its geometry may be used."""
        interface = {
            "data": (self.address or 1, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "version": 3,
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(self.dtype)


def moved(items: tuple[int, ...], source: int, destination: int) -> tuple[int, ...]:
    """As np.moveaxis moves axes."""
    rest = list(items)
    item = rest.pop(source)
    rest.insert(destination % len(items), item)
    return tuple(rest)


@functools.lru_cache(maxsize=1024)
def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def of_numpy(array: np.ndarray[Any, Any]) -> Array:
    if isinstance(array, np.ma.MaskedArray) or array.dtype.hasobject:
        raise DTypeError("masked arrays and arrays of Python objects cannot go to a kernel")
    address, writable = array.ctypes.data, array.flags.writeable
    return Array(
        array, "numpy", address, array.shape, array.strides, array.dtype, writable=writable
    )


def numba_location(array: Any) -> tuple[int, int]:
    """The address and device of a Numba array, which take microseconds to find."""
    location = vars(array).get("_devkit_location")
    if location is None:
        address = kernels.address_of(array)
        location = array._devkit_location = address, driver.device_of(address)
    return location


def _of_numba(array: Any) -> Array:
    address, device = numba_location(array)
    shape, strides = tuple(array.shape), tuple(array.strides)
    return Array(array, "numba", address, shape, strides, array.dtype, device, int(array.stream))


@functools.cache
def _dtype_of_torch(dtype: Any) -> np.dtype[Any]:
    if str(dtype) == "torch.complex32":
        return COMPLEX[FLOAT16].dtype
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise DTypeError(f"tensors of {dtype} are not supported") from None


@functools.cache
def torch_stream_getter() -> Any:
    """A function from a device's number to torch's current stream there."""
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda device: torch.cuda.current_stream(device).cuda_stream)


def current_stream(device: int) -> int:
    """torch's or CuPy's, if either has left the default one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    stream = torch and torch.cuda.is_initialized() and torch_stream_getter()(device)
    return int(stream or (cupy and cupy.cuda.get_current_stream(device).ptr) or 0)


def _of_torch(tensor: Any) -> Array:
    is_on_gpu = tensor.is_cuda
    if not (is_on_gpu or tensor.is_cpu) or tensor.layout is not sys.modules["torch"].strided:
        given = f"{tensor.layout} on {tensor.device}"
        raise ValueError(f"tensors must be dense, on a GPU or the CPU, not {given}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("call resolve_conj() and resolve_neg() on a lazily negated tensor first")
    dtype = _dtype_of_torch(tensor.dtype)
    strides = tuple(map(dtype.itemsize.__mul__, tensor.stride()))
    array = Array(tensor, "torch", tensor.data_ptr(), tuple(tensor.shape), strides, dtype)
    if is_on_gpu:
        array.device = tensor.get_device()
        array.stream = torch_stream_getter()(array.device)
    return array


def _of_cupy(array: Any) -> Array:
    device = array.device.id
    stream = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    return Array(
        array, "cupy", array.data.ptr, array.shape, array.strides, array.dtype, device, stream
    )


def _of_interface(owner: Any, interface: dict[str, Any]) -> Array:
    if interface.get("mask") is not None:
        raise ValueError("masked arrays cannot go to a kernel")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    if dtype.kind == "V":  # The interface has no code for bfloat16 or FP8.
        dtype = np.dtype(getattr(owner, "dtype", interface.get("descr", dtype)))
    strides = tuple(interface.get("strides") or row_major_strides(shape, dtype.itemsize))
    address, is_read_only = interface["data"]
    device, stream = driver.device_of(address), interface.get("stream") or 0
    return Array(owner, "numba", address, shape, strides, dtype, device, stream, not is_read_only)


def _of_anything_else(value: Any) -> Array | None:
    interface = getattr(value, "__cuda_array_interface__", None)
    return interface and _of_interface(value, interface)


def derives_from(kind: type, module: str, name: str) -> bool:
    """Without importing the module: whoever has such a value has imported it."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@functools.lru_cache(maxsize=256)
def _describer(kind: type) -> Callable[[Any], Array | None]:
    if kind is Array:
        return lambda array: array
    if issubclass(kind, ArgHint) and hasattr(kind, "_array"):
        return kind._array
    if issubclass(kind, kernels.DeviceArray):  # before NumPy: mapped arrays are both
        return _of_numba
    if issubclass(kind, np.ndarray):
        return of_numpy
    if derives_from(kind, "torch", "Tensor"):
        return _of_torch
    return _of_cupy if derives_from(kind, "cupy", "ndarray") else _of_anything_else


def describe(value: Any) -> Array | None:
    """None for anything that is not an array."""
    kind: type = type(value)
    return _describer(kind)(value)


def arrays_in(value: Any) -> Iterator[Array]:
    """In tuples, lists, dictionaries, epilogs and MX arrays too."""
    if hasattr(value, "_stages"):
        value = value._values()
    elif hasattr(value, "scales"):
        value = value.data, value.scales
    elif hasattr(value, "_parts"):
        value = value._parts()
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
    elif array := describe(value):
        yield array


def require(name: str, value: Any) -> Array:
    array = describe(value)
    if array is None:
        given = type(value).__name__ + "; pass its dequantize()" * hasattr(value, "dequantize")
        raise TypeError(f"{name} must be a NumPy, Numba, CuPy or torch array, not {given}")
    return array


def shape_of(value: Any) -> tuple[int, ...]:
    """Quicker than describing it."""
    return getattr(value, "shape", None) or require("x", value).shape


def numpy_dtype(dtype: Any) -> Any:
    """A torch dtype as NumPy's; anything else as it is."""
    return _dtype_of_torch(dtype) if derives_from(type(dtype), "torch", "dtype") else dtype
