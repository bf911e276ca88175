"""The quick look at arguments that finds a prepared launch.

A reader appends to `key` everything that decides types, shapes, device and stream, and to
`values` the addresses and scalars. It raises `Unrepeatable` if there is no quick way.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from typing_ext.compat import kernels

from . import arrays

Reader = Callable[[Any, list[Any], list[Any]], None]


class Unrepeatable(Exception):
    pass


def _refuse(value: Any, key: list[Any], values: list[Any]) -> None:
    raise Unrepeatable


def _scalar(value: Any, key: list[Any], values: list[Any]) -> None:
    key.append(type(value))
    values.append(value)


def _integer(value: int, key: list[Any], values: list[Any]) -> None:
    if not -(2**63) < value < 2**63:
        raise Unrepeatable
    key.append(int)
    values.append(value)


def _tuple(value: Any, key: list[Any], values: list[Any]) -> None:
    key += type(value), len(value)
    for item in value:
        READERS[type(item)](item, key, values)


def _described(array: arrays.Array, key: list[Any], values: list[Any]) -> None:
    key += array.shape, array.strides, array.dtype, array.device, array.stream
    key += array.writable, array.layout
    values.append(array.address)


@functools.lru_cache(maxsize=4096)
def _token(*description: Any) -> object:
    """Stands for the description, and hashes faster."""
    return object()


def _numba(array: Any, key: list[Any], values: list[Any]) -> None:
    try:
        token, address = array._devkit_fingerprint
    except AttributeError:
        address, device = arrays.numba_location(array)
        token = _token(array.shape, array.strides, array.dtype, device)
        array._devkit_fingerprint = token, address
    key += token, int(array.stream)
    values.append(address)


def _torch_reader() -> Reader:
    current_stream, is_recording = (
        arrays.torch_stream_getter(),
        sys.modules["torch"].is_grad_enabled,
    )

    def read(tensor: Any, key: list[Any], values: list[Any]) -> None:
        device, dtype = tensor.get_device(), tensor.dtype
        if device < 0 or tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
            raise Unrepeatable
        try:
            tracks = tensor.requires_grad and is_recording()
            key += tensor.shape, tensor.stride(), dtype, device, current_stream(device), tracks
            values.append(tensor.data_ptr())
        except RuntimeError:  # a sparse tensor, which the full launch will name
            raise Unrepeatable from None

    return read


def _cupy(array: Any, key: list[Any], values: list[Any]) -> None:
    _described(arrays.require("", array), key, values)


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        reader: Reader = getattr(kind, "_fingerprint", _refuse)
        if issubclass(kind, tuple):
            reader = _tuple
        elif issubclass(kind, kernels.DeviceArray) and kind is not kernels.DeviceRecord:
            reader = _numba
        elif arrays.derives_from(kind, "torch", "Tensor"):
            reader = _torch_reader()
        elif arrays.derives_from(kind, "cupy", "ndarray"):
            reader = _cupy
        elif issubclass(kind, np.integer) and not issubclass(kind, np.timedelta64):
            reader = _scalar
        self[kind] = reader
        return reader


READERS = _Readers({int: _integer, arrays.Array: _described})
READERS[type(None)] = lambda _, key, values: key.append(None)
READERS.update(dict.fromkeys((bool, float, np.bool_, np.float32, np.float64), _scalar))
