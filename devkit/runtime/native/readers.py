"""Telling the native path how to read each class of argument.

Two calls may have one native key only if they have the same specs and streams.
"""

import ctypes
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import dlpack, reading, tensors, trees
from ..arrays.array import Array
from . import routines
from .routines import Reader

if TYPE_CHECKING:
    import cupy

_NUMBERS = bytes, bool, int, float, complex, np.bool_, np.inexact, np.integer


def _describe_cupy(array: "cupy.ndarray") -> tuple[Hashable, ...]:
    stream = sys.modules["cupy"].cuda.get_current_stream().ptr
    return array.data.ptr, array.shape, array.strides, array.dtype, stream


def _describe_in_python(value: object) -> tuple[Hashable, ...]:
    """Serve any leaf, at the speed of the Python reader."""
    leaf = trees.leaf_of(value)
    if not isinstance(leaf, Array):
        return 0, trees.spec_of(0, leaf)
    return leaf.address, trees.spec_of(0, leaf), leaf.stream, leaf.original is None


def _tensor_reader(kind: type) -> Reader:
    torch = sys.modules["torch"]
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ == "PyCapsule" and kind in (torch.Tensor, torch.nn.Parameter):
        table = dlpack.capsule_pointer(capsule, dlpack.capsule_name(capsule))
        if ctypes.c_uint32.from_address(table).value == 1:  # This is DLPack's major version.
            flags = torch.is_grad_enabled, torch.Tensor.is_neg, torch.Tensor.is_conj
            return Reader(routines.TENSOR, (table, *flags))
    return Reader(routines.DESCRIBED, (_describe_in_python,))


def _reader(kind: type) -> Reader:
    if issubclass(kind, trees.Composite):
        return Reader(routines.COMPOSITE, ("_parts",))
    if issubclass(kind, tuple):
        return Reader(routines.TUPLE)
    if issubclass(kind, _NUMBERS) and not issubclass(kind, np.timedelta64):
        return Reader(routines.NUMBER)
    describe = reading.reader_of(kind)  # type: ignore[arg-type]
    if describe is tensors.of_torch:
        return _tensor_reader(kind)
    if describe is reading.of_numba:
        path = "gpu_data", "device_ctypes_pointer", "value"
        return Reader(routines.ATTRIBUTES, (path, ("shape", "strides", "dtype", "stream")))
    is_cupy = describe is reading.of_cupy
    return Reader(routines.DESCRIBED, (_describe_cupy if is_cupy else _describe_in_python,))


def register(value: object) -> list[object]:
    """Add readers for the classes in a tree, and return its leaves as the user gave them."""
    kind = type(value)
    if kind not in routines.READERS:
        routines.READERS[kind] = Reader(routines.NOTHING) if value is None else _reader(kind)
    if not isinstance(value, (trees.Composite, tuple)):
        return [] if value is None else [value]
    children = value._parts[1:] if isinstance(value, trees.Composite) else value
    return [leaf for child in children for leaf in register(child)]
