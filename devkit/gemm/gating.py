"""Cutting b, and what scales its columns, into the two sides of a gate."""

from dataclasses import replace
from typing import Any

from ..epilogs.chain import Epilog
from ..mx.formats import BLOCK
from ..runtime import arrays
from ..runtime.arrays import Array
from .operands import Operand

PAIRS = "halves", "interleaved"


def _side(array: Array, axis: int, pairs: str, side: int) -> Array:
    shape, strides = list(array.shape), list(array.strides)
    shape[axis] //= 2
    offset = side * strides[axis] * (shape[axis] if pairs == "halves" else 1)
    strides[axis] *= 1 if pairs == "halves" else 2
    return replace(
        array, address=array.address + offset, shape=tuple(shape), strides=tuple(strides)
    )


def can_cut(b: Operand, pairs: str) -> bool:
    """Otherwise it has to be dequantised first, or its scales laid out in rows."""
    stored = b.stored
    if isinstance(stored, Array):
        return True
    return stored.layout == "rows" and (
        b.is_k_major or (pairs == "halves" and b.lines % (2 * BLOCK) == 0)
    )


def side_of(b: Operand, pairs: str, side: int) -> Operand:
    axis, stored = -2 if b.is_k_major else -1, b.stored
    if isinstance(stored, Array):
        return replace(b, stored=_side(stored, axis, pairs, side))
    data, scales = (_side(part, axis, pairs, side) for part in (stored.data, stored.scales))
    shape = list(stored.shape)
    shape[axis] //= 2
    return replace(b, stored=replace(stored, data=data, scales=scales, shape=tuple(shape)))


def side_of_stages(stages: Epilog, pairs: str, side: int) -> Epilog:
    """Their arrays lie along the product's columns, or broadcast over them."""

    def cut(value: Any) -> Any:
        array = arrays.describe(value)
        return _side(array, -1, pairs, side) if array and array.shape[-1:] > (1,) else value

    return Epilog(stages._stages, tuple((kind, cut(value)) for kind, value in stages._operands))
