"""`view`, which shows an array's memory as elements of another type."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import types
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, format_of_dtype
from typing_ext.core.types import Packed, lowest_bit
from typing_ext.vectors.classes import Complex, Vector, class_of, host_dtype

from .runtime import arrays
from .runtime.arrays import ArrayLike, DTypeLike
from .runtime.arrays.hints import ArrayHint
from .runtime.arrays.trees import Composite
from .runtime.launch.signatures import type_of


def _lanes_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of the smallest parts of an element."""
    for format in COMPLEX.values():
        if dtype == format.dtype:
            return format.real.dtype
    fields = {field[0] for field in (dtype.fields or {}).values()}
    return _lanes_dtype(fields.pop()) if len(fields) == 1 else dtype


def _reinterpreted(
    array: arrays.Array, name: str, dtype: np.dtype[Any], lanes: np.dtype[Any]
) -> arrays.Array:
    if _lanes_dtype(array.dtype) not in (lanes, np.uint8):
        raise DTypeError(
            f"a view as {name} needs an array of {lanes} or of bytes, not {array.dtype}"
        )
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
    alignment = min(lowest_bit(size), WIDEST_ACCESS)
    viewed = replace(array, shape=shape, strides=strides, dtype=dtype)
    if array.size and math.gcd(array.address, *(step for step, _ in viewed.steps)) % alignment:
        excess = array.address % alignment
        reason = (
            f"it starts {excess} bytes past a multiple" if excess else f"its strides are {strides}"
        )
        raise ValueError(f"a view as {name} must be aligned to {alignment} bytes, and {reason}")
    return viewed


class View(ArrayHint, Composite):
    """What `view` returns, which any launch takes. It shares the memory of the array `base`."""

    def __init__(
        self, base: ArrayLike, name: str, dtype: np.dtype[Any], lanes: np.dtype[Any]
    ) -> None:
        super().__init__(base)
        self.base, self._description = base, (name, dtype, lanes)
        self._array()

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self._description, self.base

    @classmethod
    def _of_parts(
        cls, description: tuple[str, np.dtype[Any], np.dtype[Any]], base: ArrayLike
    ) -> arrays.Array:
        """A plan sees a view as an ordinary array."""
        return _reinterpreted(arrays.require("array", base), *description)

    def _array(self) -> arrays.Array:
        return self._of_parts(*self._parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array().shape

    @property
    def _numba_type_(self) -> types.Array:
        return type_of(self._array())

    def __repr__(self) -> str:
        return f"<view of shape {self.shape} as {self._description[0]}>"


def view(array: ArrayLike, dtype: "DTypeLike | Vector | Complex | Packed | None" = None) -> View:
    """Return an array with elements of a vector, complex or scalar type, without a copy.

    Args:
        array: An array that holds the type's lanes, or bytes.
        dtype: The type of the elements. Without it the view keeps the array's own, which lets a
            plain launch take FP8 and complex32.

    Returns:
        An argument for any launch, whose last axis has shrunk or grown to fit.

    Raises:
        TypeError: The array holds something else.
        ValueError: The last axis is strided or does not divide evenly, or memory is misaligned.

    Example:
        dk.launch(kernel, grid, block, dk.view(x, dk.float32x4))
    """
    array = array.base if isinstance(array, View) else array
    given = arrays.require("array", array).dtype
    named: Any = dtype
    named = class_of(named) if isinstance(dtype, Packed) else named
    if hasattr(named, "element_dtype"):
        name, element, lanes = repr(named), named.element_dtype, named.format.real.dtype
    else:
        format = format_of_dtype(given if dtype is None else arrays.numpy_dtype(named))
        name, element, lanes = str(format), format.dtype, _lanes_dtype(host_dtype(format))
    return View(array, name, element, lanes)
