"""Arrays that are known only through DLPack, such as JAX's bfloat16."""

import ctypes
from typing import Protocol

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of the narrow floats.)
import numpy as np

from typing_ext.core.errors import DTypeError

from .array import Array, row_major_strides

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # These include pinned and managed memory.
_LEGACY_STREAM, _READ_ONLY = 1, 1
_DTYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_DTYPE_NAMES |= {10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


def of_dlpack(owner: SupportsDLPack) -> Array:
    """Describe the array. The capsule is not consumed, since `owner` keeps the memory alive."""
    place, number = owner.__dlpack_device__()
    if place not in _HOST_DEVICES + _CUDA_DEVICES:
        raise ValueError(f"arrays must be on a CUDA GPU or the CPU, not on DLPack's device {place}")
    is_on_gpu = place in _CUDA_DEVICES
    stream = {"stream": _LEGACY_STREAM} if is_on_gpu else {}
    try:
        capsule = owner.__dlpack__(**stream, **{"max_version": (1, 1), "copy": False})  # noqa: PIE804
    except TypeError:  # A producer from before DLPack 1.0 takes only the stream.
        capsule = owner.__dlpack__(**stream)
    pointer, flags = capsule_pointer(capsule, name := capsule_name(capsule)), 0
    if name == b"dltensor_versioned":
        flags = _VersionedTensor.from_address(pointer).flags
        pointer += _VersionedTensor.tensor.offset
    tensor = _Tensor.from_address(pointer)
    if tensor.code not in _DTYPE_NAMES or tensor.lanes != 1 or tensor.bits < 8:
        raise DTypeError(f"DLPack's type {tensor.code} of {tensor.bits} bits is not supported")
    dtype = np.dtype(_DTYPE_NAMES[tensor.code].format(tensor.bits))
    shape = tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else row_major_strides(shape, 1)
    return Array(
        owner,
        "numba" if is_on_gpu else "numpy",
        tensor.data + tensor.byte_offset,
        shape,
        tuple(step * dtype.itemsize for step in steps),
        dtype,
        number if is_on_gpu else None,
        writable=not flags & _READ_ONLY,
        must_finish=is_on_gpu,
    )
