"""Stages that scale, add, keep a side output, reduce, or take a gradient back.

Side outputs and reductions write to the arrays that they are given, and pass the value on.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable

import numpy as np

from typing_ext.codegen.define import inlined, specialised
from typing_ext.compat import types
from typing_ext.core.hints import DeviceArray, Position, Shape, Vector
from typing_ext.language.epilog import Stage, stage_of
from typing_ext.memory.access import load, load_along, store
from typing_ext.memory.atomics import atomic_add, raise_bits
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import bitcast

from ..memory.sizes import ceil_div
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.arrays.array import Scalar
from .activations import CUBIC, LINEAR, sigmoid
from .chain import Epilog, Operand, Step, UnboundStage, bind, epilog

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
clamp, erf, exp = (FUNCTIONS[name] for name in ("clamp", "erf", "exp"))
_FLAT_BEYOND = 1e4  # Every slope below has long reached 0 or 1 there, and nothing overflows yet.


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


def _scaling(function: Callable[..., Vector]) -> Stage:
    return stage_of(inlined(function), "scale", ["factor"])


_BY_NUMBER = Step.of(_scaling(lambda v, at, factor: v * factor))
_BY_ELEMENTS = _scaling(lambda v, at, factor: v * load(factor, at))
_BY_ONE = _scaling(lambda v, at, factor: v * factor.flat[0])


@functools.cache
def _by_array(axis: int) -> Step:
    along = _scaling(lambda v, at, factor: v * load_along(factor, at, axis))

    def choose(factor: ArrayLike) -> Stage:
        shape = arrays.outline("factor", factor)[1]
        return _BY_ONE if math.prod(shape) == 1 else along if len(shape) == 1 else _BY_ELEMENTS

    def check(shape: Shape, factor: Array) -> None:
        if choose(factor) is along and factor.shape != (expected := shape[axis:][:1]):
            raise ValueError(
                f"factor has shape {factor.shape}; a result of shape {shape} needs {expected}"
            )

    return Step(1, choose, check)


def scale(factor: Operand, axis: int = -1) -> Epilog:
    """Multiply by a number, or by an array that broadcasts. A 1-D one lies along `axis`."""
    if isinstance(factor, (numbers.Number, np.generic, Scalar)):
        return bind(_BY_NUMBER, float(factor) if isinstance(factor, int) else factor)
    return bind(_by_array(operator.index(axis)), factor)


@epilog
def _add(v: Vector, at: Position, c: DeviceArray, beta: float) -> Vector:
    return v + load(c, at) * beta


def add(c: ArrayLike, beta: Operand = 1.0) -> Epilog:
    """Add beta times an array that broadcasts: a residual, or a batch of biases."""
    arrays.outline("c", c)
    return _add(c, beta)


@epilog
def _save(v: Vector, at: Position, saved: DeviceArray, factor: float | DeviceArray) -> Vector:
    store(saved, at, v * _number(factor))
    return v


@specialised
def _number(factor: types.Type) -> Callable[..., float]:
    return (lambda factor: factor.flat[0]) if hasattr(factor, "ndim") else lambda factor: factor


def _saving(array: ArrayLike, factor: Operand) -> Stage:
    arrays.outline("array", array)
    if arrays.is_array(factor) and math.prod(arrays.shape_of(factor)) != 1:
        raise ValueError("factor must be a number, or an array of one")
    return _save._stage


_SAVE = Step(2, _saving)


def save(array: ArrayLike, factor: Operand = 1.0) -> Epilog:
    """Keep the value, times a number or an array of one, in an array of the result's shape."""
    return bind(_SAVE, array, factor)


@epilog
def _amax(v: Vector, at: Position, amax: DeviceArray) -> Vector:
    # Magnitudes order as their bits do, with NaN on top. Most runs need no atomic.
    bits = bitcast(np.float32(where(at.inside, abs(v), 0).max()), np.int32) & 0x7FFFFFFF
    if bits > bitcast(amax[0], np.int32):
        raise_bits(amax, np.int32(bits))
    return v


_AMAX = _checked(_amax, "the amax", lambda shape: (1,), np.float32)


def amax(array: ArrayLike) -> Epilog:
    """Raise `array`, one float32 that starts at 0, to the largest magnitude. NaN wins."""
    return bind(_AMAX, array)


@epilog
def _row_sums(v: Vector, at: Position, sums: DeviceArray) -> Vector:
    atomic_add(sums, at.batch + (at.row,), where(at.inside, v, 0).sum())  # noqa: RUF005
    return v


@epilog
def _column_sums(v: Vector, at: Position, sums: DeviceArray) -> Vector:
    atomic_add(sums, at.batch + (at.column,), v)  # noqa: RUF005
    return v


_SUMMED = np.float32, np.float64, np.complex64, np.complex128
_ROW_SUMS = _checked(_row_sums, "the row sums", lambda shape: shape[:-1] or (1,), *_SUMMED)
_COLUMN_SUMS = _checked(_column_sums, "the column sums", lambda s: s[:-2] + s[-1:], *_SUMMED)


def row_sums(array: ArrayLike) -> Epilog:
    """Add each row's sum to `array`, which has the result's shape less its last axis."""
    return bind(_ROW_SUMS, array)


def column_sums(array: ArrayLike) -> Epilog:
    """Add each column's sum to `array`, which has the result's shape less its axis of rows."""
    return bind(_COLUMN_SUMS, array)


@specialised
def _bit_weights(v: types.Type) -> Callable[[], Vector]:
    weights = vector(np.uint32, v.count)(*(1 << lane for lane in range(v.count)))
    return lambda: weights


@specialised
def _write_bits(mask: types.Type, at: types.Type, bits: types.Type) -> Callable[..., None]:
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


@epilog
def _relu_mask(v: Vector, at: Position, mask: DeviceArray) -> Vector:
    _write_bits(mask, at, where((v >= 0) & at.inside, _bit_weights(v), 0).sum())
    return v


@epilog
def _relu_backward(v: Vector, at: Position, mask: DeviceArray) -> Vector:
    bytes = load(mask, at.index[:-1] + (at.column // 8,), 4)  # noqa: RUF005
    bits = np.uint32(bitcast(bytes, np.uint32) >> at.column % 8)
    return where(_bit_weights(v) & bits != 0, v, 0)


def _mask_shape(shape: Shape) -> Shape:
    return *shape[:-1], ceil_div(shape[-1], 8)


_RELU_MASK = _checked(_relu_mask, "the mask", _mask_shape, np.uint8)
_RELU_BACKWARD = _checked(_relu_backward, "the mask", _mask_shape, np.uint8)


def relu_mask(mask: ArrayLike) -> Epilog:
    """Note where the value is not negative: column j is bit j % 8 of byte j // 8 of its row."""
    return bind(_RELU_MASK, mask)


def relu_backward(mask: ArrayLike) -> Epilog:
    """Zero the gradient where `relu_mask` noted a negative value."""
    return bind(_RELU_BACKWARD, mask)


@inlined
def _saved(z: DeviceArray, at: Position) -> Vector:
    return clamp(load(z, at), -_FLAT_BEYOND, _FLAT_BEYOND)


@epilog
def gelu_backward(v: Vector, at: Position, z: DeviceArray) -> Vector:
    """Multiply by the slope of `gelu` at the saved input `z`."""
    x = _saved(z, at)
    return v * fma(
        x * (1 / math.sqrt(2 * math.pi)), exp(x * x * -0.5), fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    )


@epilog
def gelu_tanh_backward(v: Vector, at: Position, z: DeviceArray) -> Vector:
    """Multiply by the slope of `gelu_tanh` at the saved input `z`."""
    x = _saved(z, at)
    argument = x * fma(x * x, 2 * CUBIC, 2 * LINEAR)
    return (
        v * sigmoid(argument) * fma(x * sigmoid(-argument), fma(x * x, 6 * CUBIC, 2 * LINEAR), 1.0)
    )


@epilog
def silu_backward(v: Vector, at: Position, z: DeviceArray) -> Vector:
    """Multiply by the slope of `silu` at the saved input `z`."""
    x = _saved(z, at)
    return v * sigmoid(x) * fma(x, sigmoid(-x), 1.0)
