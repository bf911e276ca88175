"""The bias stage."""

import functools
import operator
from typing import Any

from typing_ext.codegen.define import inlined
from typing_ext.core.formats import format_of_dtype
from typing_ext.language.epilog import Stage, stage_of
from typing_ext.memory.access import load_along

from ..runtime import arrays
from .chain import Epilog, operand_type


@functools.cache
def _stage(axis: int) -> Stage:
    def add_bias(v: Any, at: Any, b: Any) -> Any:
        return v + load_along(b, at, axis)

    return stage_of(inlined(add_bias), "bias", ["b"])


def _check_length(length: int, axis: int, shape: tuple[int, ...]) -> None:
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"the bias has axis={axis}, which a result of shape {shape} does not have")
    if length != shape[axis]:
        raise ValueError(
            f"the bias has {length} elements, and axis {axis} of the result, "
            f"of shape {shape}, has {shape[axis]}"
        )


def bias(b: Any, axis: int = -1) -> Epilog:
    """The stage that adds the 1-D array `b`, which lies along `axis` of the result."""
    array, axis = arrays.require("the bias", b), operator.index(axis)
    format_of_dtype(array.dtype, "the dtype of the bias")
    if len(array.shape) != 1:
        raise ValueError(f"the bias must be 1-D, and has shape {array.shape}")
    stage, check = _stage(axis), functools.partial(_check_length, array.shape[0], axis)
    return Epilog((stage,), ((operand_type(array.dtype, 1, stage.slots[0]), b),), (check,))
