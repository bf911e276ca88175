"""Seeing contiguous arrays as one long row, so that any width moves in wide accesses.

A run may then cross the ends of rows, so this serves only stages that never ask where they are.
An operand that broadcasts is read at `place // inner % extent`, for the result's flat `place`.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.hints import DeviceArray
from typing_ext.core.types import require_format
from typing_ext.language.epilog import EpilogType
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.bundle import Bundle
from typing_ext.memory.operands import OperandArray
from typing_ext.memory.position import Position, in_one_row
from typing_ext.memory.regular import RegularArray
from typing_ext.vectors.classes import vector
from typing_ext.vectors.masks import where

from ..cache.compiled import runs_flat
from ..runtime.arrays import Array, require
from ..runtime.arrays.array import Layout, Shape
from ..runtime.arrays.trees import Composite
from ..runtime.launch.signatures import type_of
from ..runtime.operations.tiling import Use, is_small
from .chain import Epilog
from .fusion import AT_POSITION, Fitted

Divisor = tuple[np.uint32, ...]
# How an operand's elements meet the lanes: one each, round and round, each for at least a run's
# length, or each for less.
Pattern = Literal["whole", "cyclic", "stretched", "stuttering"]


def _divisor(n: int) -> Divisor:
    """Return `n`, and the factor and shift that divide any number under 2 ** 31 by it."""
    shift = 31 + (n - 1).bit_length()
    return tuple(map(np.uint32, (n, ((1 << shift) + n - 1) // n, shift)))


@inlined
def _divmod(place: int, divisor: Divisor) -> tuple[np.uint32, np.uint32]:
    quotient = np.uint32(np.uint64(np.uint32(place)) * np.uint64(divisor[1]) >> divisor[2])
    return quotient, np.uint32(place - quotient * divisor[0])


@inlined
def _after(n: np.uint32, divisor: Divisor) -> np.uint32:
    """Return (n + 1) modulo the divisor."""
    return min(np.uint32(n + 1), np.uint32(n + 1 - divisor[0]))


class DeviceOperand(Protocol):
    """An `Operand` inside a kernel."""

    flat_elements: DeviceArray
    flat_inner: Divisor
    flat_extent: Divisor


class FlatType(Bundle):
    """The type of an operand at a flat position. It has none of an array's attributes."""

    def __init__(self, pattern: Pattern, *parts: types.Type) -> None:
        self.pattern = pattern
        names = "flat_elements", "flat_inner", "flat_extent"
        super().__init__(f"flat_{pattern}", dict(zip(names, parts, strict=True)))


@specialised
def _load(operand: FlatType, at: Position, lanes: types.Type) -> DeviceFunction:
    count, format = at.count, require_format("load()", operand[0].dtype)
    wide, steps = vector(format.widened.dtype, count), vector(np.int32, count)(*range(count))
    never_wraps = isinstance(operand[0], RegularArray)

    @inlined
    def element(elements: DeviceArray, place: int) -> hints.Vector:
        return wide(load(elements, place, 1)[0])

    def whole(operand: DeviceOperand, at: hints.Position) -> hints.Vector:
        return wide(load(operand.flat_elements, in_one_row(at).column, count))

    def cyclic(operand: DeviceOperand, at: hints.Position) -> hints.Vector:
        elements, extent = operand.flat_elements, operand.flat_extent
        place = _divmod(in_one_row(at).column, extent)[1]
        if never_wraps or np.uint32(place + count) <= extent[0]:
            return wide(load(elements, place, count))
        v = wide(0)
        for lane in unroll(count):
            v, place = v.replace(lane, element(elements, place)[0]), _after(place, extent)
        return v

    def stretched(operand: DeviceOperand, at: hints.Position) -> hints.Vector:
        elements, extent = operand.flat_elements, operand.flat_extent
        turns, past = _divmod(in_one_row(at).column, operand.flat_inner)
        place, left = _divmod(turns, extent)[1], np.int32(operand.flat_inner[0] - past)
        return where(
            steps < left, element(elements, place), element(elements, _after(place, extent))
        )

    def stuttering(operand: DeviceOperand, at: hints.Position) -> hints.Vector:
        v = wide(0)
        for lane in unroll(count):
            turns = _divmod(in_one_row(at).column + lane, operand.flat_inner)[0]
            place = _divmod(turns, operand.flat_extent)[1]
            v = v.replace(lane, element(operand.flat_elements, place)[0])
        return v

    if count == 1:  # This is the trial of whether a stage treats each lane alone.
        return lambda operand: element(operand.flat_elements, 0)[0]
    return {body.__name__: body for body in (whole, cyclic, stretched, stuttering)}[operand.pattern]


FlatType.loader = staticmethod(_load)
FlatType.storer = staticmethod(inlined(lambda o, at, v: store(o.flat_elements, in_one_row(at), v)))


@dataclass(frozen=True)
class Operand(Composite):
    """An operand at a flat position, on the host."""

    pattern: Pattern
    flat_elements: Array
    flat_inner: Divisor
    flat_extent: Divisor

    @property
    def _numba_type_(self) -> FlatType:
        return FlatType(self.pattern, *map(type_of, self._members()))

    def _members(self) -> tuple[object, ...]:
        return self.flat_elements, self.flat_inner, self.flat_extent


def _one_row(array: Array) -> Array:
    return replace(array, shape=(array.size,), strides=(array.dtype.itemsize,))


def _in_order(array: Array, order: list[int]) -> Array:
    """Return the array with an axis for each of the result's, and those in the given order."""
    whole = array.with_axes_added(range(-len(order), -len(array.shape)))
    shape, strides = (tuple(n[axis] for axis in order) for n in (whole.shape, whole.strides))
    return replace(array, shape=shape, strides=strides)


def _flat_operand(array: Array, shape: Shape, lanes: int, is_written: bool) -> Operand | None:
    """Return an operand that varies along one stretch of the axes, if it is contiguous there."""
    varying = [
        axis
        for axis, (n, s) in enumerate(zip(array.shape, array.strides, strict=True))
        if n > 1 and s
    ]
    first, end = (varying[0], varying[-1] + 1) if varying else (0, 0)
    stretch = replace(array, shape=array.shape[first:end], strides=array.strides[first:end])
    if stretch.shape != shape[first:end] or not stretch.is_contiguous("C"):
        return None
    inner, is_whole = math.prod(shape[end:]), stretch.size == math.prod(shape)
    pattern: Pattern = "cyclic" if inner == 1 else "stretched" if inner >= lanes else "stuttering"
    use = Use(_one_row(stretch), lanes if inner == 1 else 1, is_written)
    if not use.is_ragged() or (is_written and not is_whole):
        return None
    layout: Layout = "regular" if use.is_regular() else "ragged"
    parts = use.argument(layout), _divisor(inner), _divisor(stretch.size)
    return Operand("whole" if is_whole else pattern, *parts)


def flattened(
    x: Array, epilog: Epilog, out: Array, lanes: int
) -> tuple[Array, Fitted, Array] | None:
    """Return the arguments as single rows, or None if their memory or the stages forbid that."""
    order = sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis])
    source, target = _in_order(x, order), _in_order(out, order)
    if not (source.is_contiguous("C") and target.is_contiguous("C") and is_small((x.size,))):
        return None
    chain, operands = epilog._numba_type_, list(epilog._parts[1:])
    kinds = list(chain)
    for place, kind, axis in zip(itertools.count(), chain, epilog._axes):
        if not (isinstance(kind, OperandArray) and kind.slot.uses & AT_POSITION):
            continue
        if kind.slot.uses - AT_POSITION:
            return None
        array = require("", operands[place])
        if "along" in kind.slot.uses:
            array = array.with_axes_added(range(axis % len(order) + 1 - len(order), 0))
        flat = _flat_operand(_in_order(array, order), source.shape, lanes, kind.slot.is_written)
        if flat is None:
            return None
        operands[place], kinds[place] = flat, flat._numba_type_
    chain = EpilogType(chain.stages, tuple(kinds))
    if not runs_flat(chain, format_of_dtype(x.dtype), lanes):
        return None
    return _one_row(source), Fitted(chain, tuple(operands)), _one_row(target)
