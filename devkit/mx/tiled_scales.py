"""nvmath-python's four helpers for tiled scales.

Blocks run along whichever of x's last two axes has the smaller stride, and the matrices of a
batch come in the order that they have in memory.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, UINT8, format_of_dtype
from typing_ext.core.hints import Position, Vector

from ..epilogs.apply import apply
from ..epilogs.chain import epilog
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, ArrayT, checks, moved, row_major_strides
from ..runtime.arrays.results import Allocation, full_beside, restrided, to_host
from ..runtime.calls import run
from ..runtime.device import driver
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from . import conversions, origins
from .array import as_scale_bytes
from .formats import ELEMENTS, SCALE_DTYPE, Element, FormatName, LibraryArray, Scheme
from .layout import tiled_offset, tiled_size
from .scales import invert_scale

_BIAS = 127
_BY_DTYPE = {element.dtype: element for element in ELEMENTS.values() if element.packing == 1}


Indices = int | Sequence[int] | ArrayLike


class _Geometry(NamedTuple):
    """`element` is what devkit knows x to hold, and `batch` has the axes in memory's order."""

    array: Array
    element: Element | None
    axis: int
    shape: tuple[int, ...]
    batch: list[int]


def _geometry(x: ArrayLike, origin: origins.Origin) -> _Geometry:
    array = arrays.require("x", x)
    if not array.shape:
        raise ValueError("x must have at least one axis")
    down, along = map(abs, (0, *array.strides)[-2:])
    # Equal strides come with an extent of 1, which is then the axis that was made contiguous.
    is_down = len(array.shape) > 1 and (down < along or (down == along and array.shape[-1] > 1))
    axis, shape = -2 if is_down else -1, list(array.shape)
    format, length = origin
    shape[axis] = shape[axis] if length is None else length
    batch = list(range(len(shape) - 2))
    if all(array.strides[:-2]):
        batch.sort(key=lambda a: -abs(array.strides[a]))
    element = ELEMENTS[format] if array.dtype == np.uint8 else _BY_DTYPE.get(array.dtype)
    return _Geometry(array, element, axis, tuple(shape), batch)


def create_mxfp8_scale(x: ArrayT, exponent: int, stream: driver.StreamLike | None = None) -> ArrayT:
    """Return tiled scales for an array that all mean one power of two.

    Args:
        x: The array of elements. The scales are of its kind, and on its device.
        exponent: An integer from -127 to 128, of which the last means NaN.
        stream: A stream on which the scales must be ready, besides x's own.

    Raises:
        ValueError: The exponent is out of range, or `x` has no axes.

    Example:
        ones = dk.mx.create_mxfp8_scale(x, 0)
    """
    array, _, axis, shape, _ = _geometry(x, origins.recall(x))
    if not (hasattr(exponent, "__index__") and -_BIAS <= exponent <= _BIAS + 1):
        raise ValueError(f"exponent must be an integer in [-127, 128], not {exponent!r}")
    handle = None if stream is None else driver.stream_handle(stream)
    allocation = Allocation((tiled_size(moved(shape, axis, -1)),), UINT8)
    scale = full_beside(array, allocation, operator.index(exponent) + _BIAS)
    if array.device is not None and handle not in (None, array.stream):
        with driver.on_device(array.device):
            driver.order_after(int(handle or 0), array.stream)
    return scale.owner


@epilog
def _inverted(v: Vector, at: Position) -> Vector:
    return invert_scale(v)


def invert_mxfp8_scale(scale: ArrayT) -> ArrayT:
    """Return a new array with the reciprocal of each scale. NaN stays NaN.

    Args:
        scale: An array of scale bytes, as uint8 or e8m0.

    Raises:
        TypeError: The array has another dtype.

    Example:
        reciprocals = dk.mx.invert_mxfp8_scale(q.scales)
    """
    scale_bytes = as_scale_bytes("scale", scale)
    if arrays.require("scale", scale).dtype != SCALE_DTYPE:
        return apply(scale, _inverted)
    return restrided(replace(arrays.require("", apply(scale_bytes, _inverted)), dtype=SCALE_DTYPE))


def _as_int64(axis: int, given: Indices, extent: int) -> LibraryArray:
    """Check an index against its axis, and return it as an integer or as an array of int64."""
    index: LibraryArray = given
    array = arrays.describe(index)
    if array is None and hasattr(index, "__index__"):
        index = lowest = highest = operator.index(index)
    else:
        array = array or arrays.require("index", np.asarray(index))
        if array.dtype.kind not in "iu":
            raise DTypeError(f"index must hold integers, and has {array.dtype} for axis {axis}")
        index = to_host(array) if array.kind in ("numba", "numpy") else array.owner
        index = index.long() if array.kind == "torch" else index.astype(np.int64)
        lowest, highest = (int(index.min()), int(index.max())) if array.size else (0, -1)
    if lowest < 0 or highest >= extent:
        culprit = lowest if lowest < 0 else highest
        raise IndexError(
            f"index {culprit} is outside axis {axis} of x, which has {extent} elements"
        )
    return index


def get_mxfp8_scale_offset(x: ArrayLike, index: Indices | Sequence[Indices]) -> int | LibraryArray:
    """Return where the scale of `x[index]` lies in the tiled scales of `x`.

    Args:
        x: The array of elements.
        index: An integer or an integer array for each axis. Arrays broadcast, and give an array.

    Raises:
        IndexError: An index is outside its axis.
        ValueError: `index` does not have one entry for each axis.

    Example:
        byte = q.scales[dk.mx.get_mxfp8_scale_offset(q.data, (5, 70))]
    """
    _, _, axis, shape, batch = _geometry(x, origins.recall(x))
    index = index if isinstance(index, tuple | list) else (index,)
    if len(index) != len(shape):
        raise ValueError(f"index has {len(index)} entries, and x has {len(shape)} axes")
    place = tuple(map(_as_int64, range(len(shape)), index, shape))
    matrix = 0
    for a in batch:
        matrix = matrix * shape[a] + place[a]
    row, column = (0, *moved(place, axis, -1))[-2:]
    extents = moved(shape, axis, -1)[-2:]
    offset = matrix * tiled_size(extents) + tiled_offset(row, column, extents[-1])
    for array in filter(None, map(arrays.describe, index)):
        if array.kind == "numba":  # which has no arithmetic of its own
            with driver.on_device(array.device):
                return cuda.to_device(np.ascontiguousarray(offset))
    return offset


def _plan_scaling(
    target: Target, x: Array, scale: Array, format: str | None, origin: origins.Origin
) -> LaunchPlan:
    array, element, axis, shape, batch = _geometry(x, origin)
    if format is not None:
        checks.require_choice("format", format, ELEMENTS)
        if ELEMENTS[format] != element and (array.dtype != np.uint8 or format == "e2m1"):
            raise ValueError(f"format is {format!r}, and x has dtype {array.dtype}; use an MXArray")
        element = ELEMENTS[format]
    if element is None:
        if not format_of_dtype(array.dtype, "the dtype of x").is_float:
            raise DTypeError(f"x must hold floats or uint8 codes, not {array.dtype}")
        element = Element(array.dtype.name, array.dtype)
    scale_bytes = as_scale_bytes("scale", scale)
    if scale_bytes.shape != (expected := (tiled_size(moved(shape, axis, -1)),)):
        raise ValueError(
            f"scale has shape {scale_bytes.shape}; x of shape {shape} needs {expected}"
        )
    in_order = replace(
        array, shape=_permuted(array.shape, batch), strides=_permuted(array.strides, batch)
    )
    q = conversions.blocks_of(
        in_order, scale_bytes, Scheme(element.name, element), "tiled", axis, shape[axis]
    )
    allocation = conversions.values_allocation(q, axis, FLOAT32)
    if batch != sorted(batch):
        _, strides = allocation.view or (
            q.shape,
            row_major_strides(q.shape, FLOAT32.dtype.itemsize),
        )
        view = shape, _permuted(strides, np.argsort(batch).tolist())
        allocation = allocation._replace(view=view)
    return conversions.plan_values(target, q, allocation)


def _permuted(items: tuple[int, ...], batch: list[int]) -> tuple[int, ...]:
    return *(items[axis] for axis in batch), *items[-2:]


def apply_mxfp8_scale(x: ArrayT, scale: ArrayLike, format: FormatName | None = None) -> ArrayT:
    """Return an array times its tiled scales, as float32.

    Args:
        x: Floats, or uint8 codes.
        scale: The tiled scale bytes.
        format: The format of uint8 codes. It defaults to the one that devkit made them in, or e4m3.

    Raises:
        ValueError: `scale` has the wrong size, or `format` contradicts x's dtype.

    Example:
        values = dk.mx.apply_mxfp8_scale(q.data, q.scales)
    """
    return run(_plan_scaling, (x, scale), (format, origins.recall(x)))
