"""Stages that scale, add, keep a side output, reduce, or take a gradient back.

Side outputs and reductions write to the arrays that they are given, and pass the value on.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import SupportsIndex

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.hints import DeviceArray, Position, Shape, Vector
from typing_ext.core.promotion import promote
from typing_ext.core.types import require_format, require_power_of_two
from typing_ext.language.epilog import Effect, Stage, at_least, stage_of
from typing_ext.language.widening import plus, precise, times
from typing_ext.memory.access import load, load_along, store
from typing_ext.memory.atomics import atomic_add
from typing_ext.vectors.classes import vector
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import bitcast

from ..memory.sizes import ceil_div
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.arrays.array import Scalar
from ..runtime.arrays.tensors import is_tracing
from .activations import gelu_slope, gelu_tanh_slope, silu_slope
from .chain import Deferred, Epilog, Operand, Step, UnboundStage, bind, builtin, observing, shifting
from .reductions import reduce_into, shape_of_totals

__all__ = [
    "add",
    "amax",
    "column_sums",
    "gelu_backward",
    "gelu_tanh_backward",
    "relu_backward",
    "relu_mask",
    "row_sums",
    "save",
    "scale",
    "silu_backward",
]


def _checked(
    stage: UnboundStage, name: str, expected: Callable[[Shape], Shape], *dtypes: type
) -> Step:
    """Return a step whose array has one of the dtypes, and `expected(shape)` beside a result."""

    def choose(array: ArrayLike) -> Stage:
        if (dtype := arrays.outline(name, array)[0]) not in dtypes:
            allowed = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            raise ValueError(f"{name} must have dtype {allowed}, not {dtype}")
        return stage._stage

    def check(shape: Shape, array: Array) -> None:
        if array.shape != expected(shape):
            raise ValueError(
                f"{name} has shape {array.shape}; a result of shape {shape} needs {expected(shape)}"
            )

    return Step(1, choose, check)


def _scaling(function: Callable[..., Vector], effect: Effect = "any") -> Stage:
    return stage_of(inlined(function), "scale", ["factor"], True, effect)


_BY_NUMBER = Step.of(_scaling(lambda v, at, factor: times(v, factor, at), "scales"))
_BY_ELEMENTS = _scaling(lambda v, at, factor: times(v, load(factor, at), at))
_BY_ONE = _scaling(lambda v, at, factor: times(v, factor.flat[0], at))


@functools.cache
def _by_array(axis: int) -> Step:
    along = _scaling(lambda v, at, factor: times(v, load_along(factor, at, axis), at))

    def choose(factor: ArrayLike) -> Stage:
        shape = arrays.outline("factor", factor)[1]
        return _BY_ONE if math.prod(shape) == 1 else along if len(shape) == 1 else _BY_ELEMENTS

    def check(shape: Shape, factor: Array) -> None:
        if choose(factor) is along and factor.shape != (expected := shape[axis:][:1]):
            raise ValueError(
                f"factor has shape {factor.shape}; a result of shape {shape} needs {expected}"
            )

    return Step(1, choose, check, (axis,))


def scale(factor: Operand, axis: SupportsIndex = -1) -> Epilog:
    """Return the stage that multiplies by a factor.

    Args:
        factor: A number, an array of one element such as a 0-d one, or an array that broadcasts.
        axis: The axis of the result that a 1-D factor lies along.

    Raises:
        TypeError: `factor` is neither a number nor an array.

    Example:
        y = dk.apply(x, dk.stages.scale(row_scales, axis=-2))
    """
    if is_tracing():
        return Deferred(scale, factor, axis)
    if isinstance(factor, (numbers.Number, np.generic, Scalar)):
        return bind(_BY_NUMBER, float(factor) if isinstance(factor, int) else factor)
    return bind(_by_array(operator.index(axis)), factor)


@shifting
def _add(v: Vector, at: Position, c: DeviceArray, beta: float) -> Vector:
    return plus(v, times(load(c, at), beta, at), at)


def add(c: ArrayLike, beta: Operand = 1.0) -> Epilog:
    """Return the stage that adds beta * c, such as a residual or a batch of biases.

    Args:
        c: An array that broadcasts to the result's shape.
        beta: A number. With an integer one, integers stay integers.

    Raises:
        TypeError: `c` is no array.

    Example:
        y = dk.matmul(x, w, dk.stages.add(residual))
    """
    if not is_tracing():
        arrays.outline("c", c)
    return _add(c, beta)


@observing
def _save(v: Vector, at: Position, saved: DeviceArray, factor: float | DeviceArray) -> Vector:
    _store_times(saved, at, v, _number(factor))
    return v


@specialised
def _number(factor: types.Type) -> DeviceFunction:
    return (lambda factor: factor.flat[0]) if hasattr(factor, "ndim") else lambda factor: factor


@specialised
def _store_times(
    saved: types.Type, at: types.Type, v: types.Type, factor: types.Type
) -> DeviceFunction:
    def of_integers(saved: DeviceArray, at: Position, v: Vector, factor: float) -> None:
        if factor == 1:  # No float holds every 64-bit integer.
            store(saved, at, v)
        else:
            store(saved, at, times(v, factor, at))

    if v.format.is_integer:
        return of_integers
    return lambda saved, at, v, factor: store(saved, at, times(v, factor, at))


def _saving(array: ArrayLike, factor: Operand) -> Stage:
    format = format_of_dtype(arrays.outline("array", array)[0], "the dtype of array")
    if arrays.is_array(factor) and math.prod(arrays.shape_of(factor)) != 1:
        raise ValueError("factor must be a number, or an array of one")
    return at_least(_save._stage, format.real.widened)


_SAVE = Step(2, _saving)


def save(array: ArrayLike, factor: Operand = 1.0) -> Epilog:
    """Return the stage that writes the value to an array, and passes it on unchanged.

    Args:
        array: An array of the result's shape, in any dtype.
        factor: A number, or an array of one. What is written is the value times this.

    Raises:
        ValueError: `factor` is an array of more or fewer than one element.

    Example:
        y = dk.matmul(x, w, dk.stages.save(before) | dk.gelu)
    """
    return bind(_SAVE, array, factor)


@specialised
def _as_held_by(array: types.Type, v: types.Type) -> DeviceFunction:
    """Return the lanes in a format that holds both them and the array's elements."""
    wide = promote(v.format, require_format("a reduction", array.dtype).real).dtype
    return lambda v: v.astype(wide)


@observing
def _amax(v: Vector, at: Position, amax: DeviceArray) -> Vector:
    magnitudes = abs(_as_held_by(amax, v))  # The least integer has none in its own type.
    reduce_into(amax, at, magnitudes, "max")
    return v


_AMAX = _checked(_amax, "the amax", lambda shape: (1,), np.float32)


def amax(array: ArrayLike) -> Epilog:
    """Return the stage that raises an array's one element to the largest magnitude. NaN wins.

    Args:
        array: A float32 array of shape (1,), which should start at 0.

    Raises:
        ValueError: The array has another dtype.

    Example:
        y = dk.matmul(x, w, dk.stages.amax(largest))
    """
    return bind(_AMAX, array)


@observing
def _row_sums(v: Vector, at: Position, sums: DeviceArray) -> Vector:
    reduce_into(sums, at, v, "sum", -1)
    return v


@observing
def _column_sums(v: Vector, at: Position, sums: DeviceArray) -> Vector:
    reduce_into(sums, at, v, "sum", -2)
    return v


_SUMMED = np.float32, np.float64, np.complex64, np.complex128
_ROW_SUMS = _checked(_row_sums, "the row sums", lambda s: shape_of_totals(s, -1), *_SUMMED)
_COLUMN_SUMS = _checked(_column_sums, "the column sums", lambda s: shape_of_totals(s, -2), *_SUMMED)


def row_sums(array: ArrayLike) -> Epilog:
    """Return the stage that adds each row's sum to an array, in that array's precision.

    Args:
        array: A float32, float64 or complex array with the result's shape less its last axis.

    Raises:
        ValueError: The array has another dtype.

    Example:
        y = dk.apply(x, dk.stages.row_sums(np.zeros(len(x))))
    """
    return bind(_ROW_SUMS, array)


def column_sums(array: ArrayLike) -> Epilog:
    """Return the stage that adds each column's sum to an array, in that array's precision.

    Args:
        array: A float32, float64 or complex array with the result's shape less its axis of rows.

    Raises:
        ValueError: The array has another dtype.

    Example:
        dx = dk.matmul(dy, w.T, dk.stages.column_sums(bias_gradient))
    """
    return bind(_COLUMN_SUMS, array)


@specialised
def _bit_weights(v: types.Type) -> DeviceFunction:
    require_power_of_two("a ReLU mask", v.count)
    weights = vector(np.uint32, v.count)(*(1 << lane for lane in range(v.count)))
    return lambda: weights


@specialised
def _write_bits(mask: types.Type, at: types.Type, bits: types.Type) -> DeviceFunction:
    """Write a bit for each lane. A short run shares its byte, so it adds its change atomically."""
    count, size = at.count, at.count // 8

    def whole_bytes(mask: DeviceArray, at: Position, bits: int) -> None:
        for byte in range(size):
            store(mask, at.index[:-1] + (at.column // 8 + byte,), np.uint8(bits >> 8 * byte))  # noqa: RUF005

    def part_of_a_byte(mask: DeviceArray, at: Position, bits: int) -> None:
        index, shift = at.index[:-1] + (at.column // 8,), at.column % 8  # noqa: RUF005
        old = load(mask, index, 2).x >> shift & (1 << count) - 1
        atomic_add(mask, index, np.uint8(np.int64(bits) - old << shift))

    return whole_bytes if size else part_of_a_byte


@observing
def _relu_mask(v: Vector, at: Position, mask: DeviceArray) -> Vector:
    _write_bits(mask, at, where((v >= 0) & at.inside, _bit_weights(v), 0).sum())
    return v


@builtin
def _relu_backward(v: Vector, at: Position, mask: DeviceArray) -> Vector:
    bytes = load(mask, at.index[:-1] + (at.column // 8,), 4)  # noqa: RUF005
    bits = np.uint32(bitcast(bytes, np.uint32) >> at.column % 8)
    return where(_bit_weights(v) & bits != 0, v, 0)


def _mask_shape(shape: Shape) -> Shape:
    return *shape[:-1], ceil_div(shape[-1], 8)


_RELU_MASK = _checked(_relu_mask, "the mask", _mask_shape, np.uint8)
_RELU_BACKWARD = _checked(_relu_backward, "the mask", _mask_shape, np.uint8)


def relu_mask(mask: ArrayLike) -> Epilog:
    """Return the stage that notes in a mask of bits where the value is not negative.

    Args:
        mask: A uint8 array with ceil(n / 8) columns for the result's n. Column j is bit j % 8 of
            byte j // 8 of its row.

    Raises:
        ValueError: The mask has another dtype.

    Example:
        y = dk.matmul(x, w, dk.stages.relu_mask(mask) | dk.relu)
    """
    return bind(_RELU_MASK, mask)


def relu_backward(mask: ArrayLike) -> Epilog:
    """Return the stage that zeroes a gradient where `relu_mask` noted a negative value.

    Args:
        mask: The uint8 array that `relu_mask` wrote.

    Raises:
        ValueError: The mask has another dtype.

    Example:
        dx = dk.apply(dy, dk.stages.relu_backward(mask))
    """
    return bind(_RELU_BACKWARD, mask)


@inlined
def _saved(z: DeviceArray, at: Position) -> Vector:
    return precise(load(z, at), at)


@builtin
def gelu_backward(v: Vector, at: Position, z: DeviceArray) -> Vector:
    """Multiply a gradient by the slope of `gelu`.

    Args:
        z: The input that `gelu` had, as an array that broadcasts to the result's shape.

    Example:
        dx = dk.apply(dy, dk.stages.gelu_backward(z))
    """
    return v * gelu_slope(_saved(z, at))


@builtin
def gelu_tanh_backward(v: Vector, at: Position, z: DeviceArray) -> Vector:
    """Multiply a gradient by the slope of `gelu_tanh`.

    Args:
        z: The input that `gelu_tanh` had, as an array that broadcasts to the result's shape.

    Example:
        dx = dk.apply(dy, dk.stages.gelu_tanh_backward(z))
    """
    return v * gelu_tanh_slope(_saved(z, at))


@builtin
def silu_backward(v: Vector, at: Position, z: DeviceArray) -> Vector:
    """Multiply a gradient by the slope of `silu`.

    Args:
        z: The input that `silu` had, as an array that broadcasts to the result's shape.

    Example:
        dx = dk.apply(dy, dk.stages.silu_backward(z))
    """
    return v * silu_slope(_saved(z, at))
