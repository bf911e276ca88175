"""The bias stage."""

import functools
import operator
from typing import SupportsIndex

from typing_ext.codegen.define import inlined
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.hints import DeviceArray, Position, Shape, Vector
from typing_ext.language.epilog import Stage, stage_of
from typing_ext.language.widening import plus
from typing_ext.memory.access import load_along

from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.arrays.tensors import is_tracing
from .chain import Deferred, Epilog, Step

_require_lane_dtype = functools.cache(format_of_dtype)


@functools.cache
def _step(axis: int) -> Step:
    def add_bias(v: Vector, at: Position, b: DeviceArray) -> Vector:
        return plus(v, load_along(b, at, axis), at)

    stage = stage_of(inlined(add_bias), "bias", ["b"], is_builtin=True, effect="shifts")

    def choose(b: ArrayLike) -> Stage:
        dtype, shape = arrays.outline("the bias", b)
        _require_lane_dtype(dtype, "the dtype of the bias")
        if len(shape) != 1:
            raise ValueError(f"the bias must be 1-D, and has shape {shape}")
        return stage

    def check(shape: Shape, b: Array) -> None:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"the bias has axis={axis}, which a result of shape {shape} does not have"
            )
        if b.size != shape[axis]:
            raise ValueError(
                f"the bias has {b.size} elements, and axis {axis} of the result, "
                f"of shape {shape}, has {shape[axis]}"
            )

    return Step(1, choose, check, (axis,))


def bias(b: ArrayLike, axis: SupportsIndex = -1) -> Epilog:
    """Return the stage that adds a bias.

    Args:
        b: A 1-D array, which is read anew at each call.
        axis: The axis of the result that `b` lies along.

    Raises:
        ValueError: `b` is not 1-D. A host call also raises it if the length does not fit.
        TypeError: `b` is no array, or has a dtype that is not supported.

    Example:
        y = dk.matmul(x, w, dk.bias(b) | dk.relu)
    """
    if is_tracing():
        return Deferred(bias, b, axis)
    step = _step(operator.index(axis))
    step.choose(b)
    return Epilog((step,), b)
