"""Gates, and cutting b and what scales its columns into a gate's two sides."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import Vector
from typing_ext.language.epilog import stage_of

from ..epilogs.chain import Epilog, EpilogLike, Step, is_our_stage, require_epilog
from ..runtime.arrays.array import Array, Scalar
from .operands import Operand

Pairs = Literal["halves", "interleaved"]
Gate = EpilogLike | Callable[[Vector, Vector], Vector]


@functools.lru_cache(maxsize=256)
def _of_two(function: Callable[[Vector, Vector], Vector]) -> Epilog:
    try:
        inspect.signature(function).bind("first", "second")
    except TypeError:
        raise TypeError(f"the gate {function.__name__} must take two vectors") from None
    stage = replace(stage_of(inlined(function), function.__name__, []), takes_two=True)
    return Epilog((Step.of(stage),))


def gate_of(gate: Gate) -> Epilog:
    """Return an activation, or a function of two vectors, as a chain."""
    function = gate.py_func if isinstance(gate, CUDADispatcher) else gate
    if inspect.isfunction(function) and not is_our_stage(function):
        return _of_two(function)
    return require_epilog("gate", gate)  # type: ignore[arg-type]


def _side(array: Array, axis: int, pairs: Pairs, side: int) -> Array:
    shape, strides = list(array.shape), list(array.strides)
    shape[axis] //= 2
    offset = side * strides[axis] * (shape[axis] if pairs == "halves" else 1)
    strides[axis] *= 1 if pairs == "halves" else 2
    return replace(
        array, address=array.address + offset, shape=tuple(shape), strides=tuple(strides)
    )


def can_cut(b: Operand, pairs: Pairs) -> bool:
    """Return whether views can be b's two sides. Otherwise b has to be dequantised first."""
    stored = b.stored
    if isinstance(stored, Array):
        return True
    shared = stored.scheme.rows if b.is_k_major else stored.scheme.length  # columns of a block
    return stored.layout == "rows" and (
        shared == 1 or (pairs == "halves" and b.lines % (2 * shared) == 0)
    )


def side_of(b: Operand, pairs: Pairs, side: int) -> Operand:
    """Return a view of the columns of b that form side 0 or side 1 of the gate."""
    axis, stored = -2 if b.is_k_major else -1, b.stored
    if isinstance(stored, Array):
        return replace(b, stored=_side(stored, axis, pairs, side))
    data, scales = (_side(part, axis, pairs, side) for part in (stored.data, stored.scales))
    shape = list(stored.shape)
    shape[axis] //= 2
    return replace(b, stored=replace(stored, data=data, scales=scales, shape=tuple(shape)))


def side_of_stages(stages: Epilog, pairs: Pairs, side: int) -> Epilog:
    """Cut the stages' arrays, which lie along the product's columns or broadcast over them."""

    def cut(value: Array | Scalar) -> Array | Scalar:
        if isinstance(value, Array) and value.shape[-1:] > (1,):
            return _side(value, -1, pairs, side)
        return value

    return Epilog(stages._steps, *map(cut, stages._parts[1:]))
