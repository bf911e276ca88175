"""Describing any library's array as it is now. Nothing is remembered, so nothing goes stale."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing

from typing_ext.compat import ArgHint, kernels
from typing_ext.core.errors import DTypeError

from ..device import driver
from . import tensors
from .array import Array, HostArray, Scalar, Shape, row_major_strides
from .dlpack import SupportsDLPack, of_dlpack

if TYPE_CHECKING:
    import cupy


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Mapping[str, Any]: ...


class TorchDType(Protocol):
    is_floating_point: bool


class SupportsDescription(Protocol):
    """devkit's own views describe themselves."""

    def _array(self) -> Array: ...


ArrayLike = HostArray | SupportsCudaArrayInterface | SupportsDLPack | SupportsDescription | Array
ArrayT = TypeVar("ArrayT", bound=ArrayLike)
DTypeLike: TypeAlias = numpy.typing.DTypeLike | TorchDType


def of_numpy(array: HostArray) -> Array:
    if isinstance(array, np.ma.MaskedArray) or array.dtype.hasobject:
        raise DTypeError("masked arrays and arrays of Python objects cannot go to a kernel")
    geometry = array.ctypes.data, array.shape, array.strides, array.dtype
    return Array(array, "numpy", *geometry, writable=array.flags.writeable)


def of_numba(array: kernels.DeviceArray) -> Array:
    address = kernels.address_of(array)
    geometry = address, tuple(array.shape), tuple(array.strides), array.dtype
    return Array(array, "numba", *geometry, driver.device_of(address), int(array.stream))


def of_cupy(array: "cupy.ndarray") -> Array:
    stream = sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr
    geometry = array.data.ptr, array.shape, array.strides, array.dtype
    return Array(array, "cupy", *geometry, array.device.id, stream)


def _of_anything_else(owner: object) -> Array | None:
    has_dlpack = hasattr(owner, "__dlpack_device__")
    try:
        interface = getattr(owner, "__cuda_array_interface__", None)
    except Exception:  # JAX raises for the dtypes that this interface has no code for.
        if not has_dlpack:
            raise
        interface = None
    if not interface:
        return of_dlpack(owner) if has_dlpack else None  # type: ignore[arg-type]
    if interface.get("mask") is not None:
        raise ValueError("masked arrays cannot go to a kernel")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    if dtype.kind == "V":  # The interface has no code for bfloat16 or FP8.
        dtype = np.dtype(getattr(owner, "dtype", interface.get("descr", dtype)))
    strides = tuple(interface.get("strides") or row_major_strides(shape, dtype.itemsize))
    address, is_read_only = interface["data"]
    device, stream = driver.device_of(address), interface.get("stream") or 0
    return Array(owner, "numba", address, shape, strides, dtype, device, stream, not is_read_only)


def derives_from(kind: type, module: str, name: str) -> bool:
    """Test for a subclass without importing the module: whoever has such a value has done so."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@functools.lru_cache(maxsize=256)
def reader_of(kind: type) -> Callable[[Any], Array | None]:
    """Return the function that describes values of that class."""
    if kind is Array:
        return lambda array: array
    if issubclass(kind, ArgHint) and hasattr(kind, "_array"):
        return kind._array
    if issubclass(kind, kernels.DeviceArray):  # Mapped arrays are NumPy's too, and belong here.
        return of_numba
    if issubclass(kind, np.ndarray):
        return of_numpy
    if derives_from(kind, "torch", "Tensor"):
        return tensors.of_torch
    return of_cupy if derives_from(kind, "cupy", "ndarray") else _of_anything_else


def describe(value: object) -> Array | None:
    """Return where the array lies, or None for anything that is not an array."""
    kind: type = type(value)
    return reader_of(kind)(value)


def is_array(value: object) -> bool:
    kind: type = type(value)
    return reader_of(kind) is not _of_anything_else or describe(value) is not None


def class_name(value: object) -> str:
    """Return the name of the class of a value, or of the argument that a `Scalar` stands for."""
    return (value.kind if isinstance(value, Scalar) else type(value)).__name__


def require(name: str, value: object) -> Array:
    """Describe the argument called `name`, which must be an array."""
    array = describe(value)
    if array is None:
        given = class_name(value) + "; pass its dequantize()" * hasattr(value, "dequantize")
        raise TypeError(f"{name} must be a NumPy, Numba, CuPy or torch array, not {given}")
    return array


def outline(name: str, value: Any) -> tuple[np.dtype[Any], Shape]:
    """Return an array's dtype and shape, in a fraction of the time that `require` takes."""
    kind: type = type(value)
    if (reader := reader_of(kind)) is tensors.of_torch:
        return tensors.to_numpy_dtype(value.dtype), tuple(value.shape)
    array = value if reader in (of_numba, of_cupy) else require(name, value)
    return array.dtype, array.shape


def shape_of(value: object) -> Shape:
    return outline("x", value)[1]


def numpy_dtype(dtype: DTypeLike | None) -> Any:
    """Return a torch dtype as NumPy's, and anything else as it is."""
    given: Any = dtype
    return tensors.to_numpy_dtype(given) if derives_from(type(dtype), "torch", "dtype") else dtype


def current_stream(device: int) -> int:
    """Return torch's or CuPy's current stream, if either has left the default one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    stream = torch and torch.cuda.is_initialized() and tensors.current_stream(device)
    return int(stream or (cupy and cupy.cuda.get_current_stream(device).ptr) or 0)
