"""Stages that scale, add, keep a side output, reduce, or take a gradient back.

Side outputs and reductions write to the arrays that they are given, and pass the value on.
"""

import functools
import math
import numbers
import operator
from typing import Any

import numpy as np

from typing_ext.codegen.define import inlined, specialised
from typing_ext.language.epilog import Stage, stage_of
from typing_ext.memory.access import load, load_along, store
from typing_ext.memory.atomics import atomic_add, raise_bits
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import bitcast

from ..runtime import arrays
from .activations import CUBIC, LINEAR, sigmoid
from .chain import Epilog, bind, epilog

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


def _stage(name: str, function: Any) -> Stage:
    dispatcher = inlined(function)
    return stage_of(
        dispatcher, name, list(function.__code__.co_varnames[2 : function.__code__.co_argcount])
    )


def _checked(
    chain: Epilog, name: str, array: Any, expected: Any, dtypes: tuple[Any, ...] = ()
) -> Epilog:
    """`expected(shape)` is the shape that the array must have beside a result of `shape`."""
    described = arrays.require(name, array)
    if dtypes and described.dtype not in dtypes:
        allowed = " or ".join(np.dtype(dtype).name for dtype in dtypes)
        raise ValueError(f"{name} must have dtype {allowed}, not {described.dtype}")

    def check(shape: tuple[int, ...]) -> None:
        if described.shape != expected(shape):
            raise ValueError(
                f"{name} has shape {described.shape}; "
                f"a result of shape {shape} needs {expected(shape)}"
            )

    return Epilog(chain._stages, chain._operands, (check,))


_BY_NUMBER = _stage("scale", lambda v, at, factor: v * factor)
_BY_ELEMENTS = _stage("scale", lambda v, at, factor: v * load(factor, at))
_BY_ONE = _stage("scale", lambda v, at, factor: v * factor.flat[0])


@functools.cache
def _along(axis: int) -> Stage:
    return _stage("scale", lambda v, at, factor: v * load_along(factor, at, axis))


def by_number(factor: Any) -> Epilog:
    return bind(_BY_NUMBER, factor)


def unchecked_scale(factor: Any, shape: tuple[int, ...], axis: int) -> Epilog:
    if math.prod(shape) == 1:
        return bind(_BY_ONE, factor)
    return bind(_along(axis) if len(shape) == 1 else _BY_ELEMENTS, factor)


def scale(factor: Any, axis: int = -1) -> Epilog:
    """Multiply by a number, or by an array that broadcasts. A 1-D one lies along `axis`."""
    if isinstance(factor, numbers.Number):
        return by_number(float(factor) if isinstance(factor, int) else factor)
    shape, axis = arrays.require("factor", factor).shape, operator.index(axis)
    chain = unchecked_scale(factor, shape, axis)
    if len(shape) != 1 or shape == (1,):
        return chain
    return _checked(chain, "factor", factor, lambda result: result[axis:][:1])


@epilog
def _add(v: Any, at: Any, c: Any, beta: Any) -> Any:
    return v + load(c, at) * beta


def add(c: Any, beta: Any = 1.0) -> Epilog:
    """Add beta times an array that broadcasts: a residual, or a batch of biases."""
    arrays.require("c", c)
    return _add(c, beta)  # type: ignore[no-any-return]


@epilog
def _save(v: Any, at: Any, saved: Any, factor: Any) -> Any:
    store(saved, at, v * _number(factor))
    return v


@specialised
def _number(factor: Any) -> Any:
    return (lambda factor: factor.flat[0]) if hasattr(factor, "ndim") else lambda factor: factor


def save(array: Any, factor: Any = 1.0) -> Epilog:
    """Keep the value, times a number or an array of one, in an array of the result's shape."""
    arrays.require("array", array)
    if not isinstance(factor, numbers.Number) and arrays.require("factor", factor).size != 1:
        raise ValueError("factor must be a number, or an array of one")
    return _save(array, factor)  # type: ignore[no-any-return]


@epilog
def _amax(v: Any, at: Any, amax: Any) -> Any:
    # Magnitudes order as their bits do, with NaN on top. Most runs need no atomic.
    bits = bitcast(np.float32(where(at.inside, abs(v), 0).max()), np.int32) & 0x7FFFFFFF
    if bits > bitcast(amax[0], np.int32):
        raise_bits(amax, np.int32(bits))
    return v


def amax(array: Any) -> Epilog:
    """Raise `array`, one float32 that starts at 0, to the largest magnitude. NaN wins."""
    return _checked(_amax(array), "the amax", array, lambda shape: (1,), (np.float32,))


@epilog
def _row_sums(v: Any, at: Any, sums: Any) -> Any:
    atomic_add(sums, at.batch + (at.row,), where(at.inside, v, 0).sum())  # noqa: RUF005
    return v


@epilog
def _column_sums(v: Any, at: Any, sums: Any) -> Any:
    atomic_add(sums, at.batch + (at.column,), v)  # noqa: RUF005
    return v


_SUMMED = np.float32, np.float64, np.complex64, np.complex128


def row_sums(array: Any) -> Epilog:
    """Add each row's sum to `array`, which has the result's shape less its last axis."""
    return _checked(
        _row_sums(array), "the row sums", array, lambda shape: shape[:-1] or (1,), _SUMMED
    )


def column_sums(array: Any) -> Epilog:
    """Add each column's sum to `array`, which has the result's shape less its axis of rows."""
    return _checked(
        _column_sums(array),
        "the column sums",
        array,
        lambda shape: shape[:-2] + shape[-1:],
        _SUMMED,
    )


@specialised
def _bit_weights(v: Any) -> Any:
    weights = vector(np.uint32, v.count)(*(1 << lane for lane in range(v.count)))
    return lambda: weights


@specialised
def _write_bits(mask: Any, at: Any, bits: Any) -> Any:
    """One for each lane. A byte may hold other threads' too, so a short run adds its change."""
    count, size = at.count, at.count // 8

    def whole_bytes(mask: Any, at: Any, bits: Any) -> None:
        for byte in range(size):
            store(mask, at.index[:-1] + (at.column // 8 + byte,), np.uint8(bits >> 8 * byte))  # noqa: RUF005

    def part_of_a_byte(mask: Any, at: Any, bits: Any) -> None:
        index, shift = at.index[:-1] + (at.column // 8,), at.column % 8  # noqa: RUF005
        old = load(mask, index, 2).x >> shift & (1 << count) - 1
        atomic_add(mask, index, np.uint8(np.int64(bits) - old << shift))

    return whole_bytes if size else part_of_a_byte


@epilog
def _relu_mask(v: Any, at: Any, mask: Any) -> Any:
    _write_bits(mask, at, where((v >= 0) & at.inside, _bit_weights(v), 0).sum())
    return v


@epilog
def _relu_backward(v: Any, at: Any, mask: Any) -> Any:
    bytes = load(mask, at.index[:-1] + (at.column // 8,), 4)  # noqa: RUF005
    bits = np.uint32(bitcast(bytes, np.uint32) >> at.column % 8)
    return where(_bit_weights(v) & bits != 0, v, 0)


def _mask_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-1], -(-shape[-1] // 8)


def relu_mask(mask: Any) -> Epilog:
    """Note where the value is not negative: column j is bit j % 8 of byte j // 8 of its row."""
    return _checked(_relu_mask(mask), "the mask", mask, _mask_shape, (np.uint8,))


def relu_backward(mask: Any) -> Epilog:
    """Zero the gradient where `relu_mask` noted a negative value."""
    return _checked(_relu_backward(mask), "the mask", mask, _mask_shape, (np.uint8,))


@inlined
def _saved(z: Any, at: Any) -> Any:
    return clamp(load(z, at), -_FLAT_BEYOND, _FLAT_BEYOND)


@epilog
def gelu_backward(v: Any, at: Any, z: Any) -> Any:
    """Times the slope of `gelu` at the saved input `z`."""
    x = _saved(z, at)
    return v * fma(
        x * (1 / math.sqrt(2 * math.pi)), exp(x * x * -0.5), fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    )


@epilog
def gelu_tanh_backward(v: Any, at: Any, z: Any) -> Any:
    """Times the slope of `gelu_tanh` at the saved input `z`."""
    x = _saved(z, at)
    argument = x * fma(x * x, 2 * CUBIC, 2 * LINEAR)
    return (
        v * sigmoid(argument) * fma(x * sigmoid(-argument), fma(x * x, 6 * CUBIC, 2 * LINEAR), 1.0)
    )


@epilog
def silu_backward(v: Any, at: Any, z: Any) -> Any:
    """Times the slope of `silu` at the saved input `z`."""
    x = _saved(z, at)
    return v * sigmoid(x) * fma(x, sigmoid(-x), 1.0)
