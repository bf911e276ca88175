"""`view`: an array's memory as elements of another type."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, format_of_dtype
from typing_ext.core.types import Packed
from typing_ext.vectors.classes import class_of, host_dtype

from .runtime import arrays
from .runtime.arguments import type_of
from .runtime.fingerprints import READERS
from .runtime.hints import ArrayHint


def _lanes_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What the smallest parts of an element are."""
    for format in COMPLEX.values():
        if dtype == format.dtype:
            return format.real.dtype
    fields = {field[0] for field in (dtype.fields or {}).values()}
    return _lanes_dtype(fields.pop()) if len(fields) == 1 else dtype


def _reinterpreted(array: arrays.Array, name: str, dtype: np.dtype[Any]) -> arrays.Array:
    shape, strides, size = array.shape, array.strides, dtype.itemsize
    if size != array.dtype.itemsize:
        if not shape or (array.size and shape[-1] > 1 and strides[-1] != array.dtype.itemsize):
            raise ValueError(f"a view as {name} needs a contiguous last axis")
        count, rest = divmod(shape[-1] * array.dtype.itemsize, size)
        if rest:
            raise ValueError(
                f"a last axis of {shape[-1]} {array.dtype} is no whole number of {name}"
            )
        shape, strides = (*shape[:-1], count), (*strides[:-1], size)
    alignment = min(size, WIDEST_ACCESS)
    steps = [stride for stride, extent in zip(strides, shape, strict=True) if extent > 1]
    if array.size and math.gcd(array.address, *steps) % alignment:
        excess = array.address % alignment
        reason = (
            f"it starts {excess} bytes past a multiple" if excess else f"its strides are {strides}"
        )
        raise ValueError(f"a view as {name} must be aligned to {alignment} bytes, and {reason}")
    return replace(array, shape=shape, strides=strides, dtype=dtype)


class View(ArrayHint):
    """An argument for any launch. `base` is the array whose memory it shares."""

    def __init__(self, base: Any, name: str, dtype: np.dtype[Any]) -> None:
        super().__init__(base)
        self.base, self._name, self._dtype = base, name, dtype
        self.shape = self._array().shape

    def _array(self) -> arrays.Array:
        return _reinterpreted(super()._array(), self._name, self._dtype)

    @property
    def _numba_type_(self) -> Any:
        return type_of(self._array())

    def _fingerprint(self, key: list[Any], values: list[Any]) -> None:
        key.append(self._name)
        READERS[type(self.base)](self.base, key, values)

    def __repr__(self) -> str:
        return f"<view of shape {self.shape} as {self._name}>"


def view(array: Any, dtype: Any = None) -> View:
    """`array` with elements of a vector, complex or scalar type, without a copy.

    The last axis shrinks or grows to fit. The array must hold that type's lanes, or bytes.
    """
    array = array.base if isinstance(array, View) else array
    given = arrays.require("array", array).dtype
    named = class_of(dtype) if isinstance(dtype, Packed) else dtype
    if hasattr(named, "element_dtype"):
        name, element, lanes = repr(named), named.element_dtype, named.format.real.dtype
    else:
        format = format_of_dtype(given if dtype is None else arrays.numpy_dtype(dtype))
        name, element, lanes = str(format), format.dtype, _lanes_dtype(host_dtype(format))
    if _lanes_dtype(given) not in (lanes, np.uint8):
        raise DTypeError(f"a view as {name} needs an array of {lanes} or of bytes, not {given}")
    return View(array, name, element)
