"""Counter-based random numbers: a value depends only on the seed and its element's index."""

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core import signatures
from typing_ext.core.hints import Vector
from typing_ext.core.signatures import called_as
from typing_ext.core.types import lane_count
from typing_ext.language.philox import bits, philox
from typing_ext.memory.position import Position
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import normal_quantile
from typing_ext.vectors.masks import where

__all__ = ["bits", "normal", "philox", "uniform"]

_PAIR = vector(np.uint32, 2)


def _from_bits(transform: DeviceFunction, index: types.Type, lanes: types.Type) -> DeviceFunction:
    """Return the body that draws random words, and passes them to `transform` as a vector."""
    if isinstance(index, Position):
        return lambda seed, index: transform(bits(seed, index))
    if lanes == types.none:
        return lambda seed, index: transform(_PAIR(bits(seed, index))).x
    count = lane_count(lanes)
    return lambda seed, index: transform(bits(seed, index, count))


@inlined
def _to_uniform(words: Vector) -> Vector:
    return (words >> 8).astype(np.float32) * 2.0**-24


@inlined
def _to_normal(words: Vector) -> Vector:
    # One word makes one value, which pairs, as in Box-Muller, would not allow.
    below_median = normal_quantile(((words & 0x7FFFFFFF) + 0.5) * 2.0**-32)
    return where(words < 0x80000000, below_median, -below_median)


@called_as(signatures.random)
@specialised
def uniform(seed: types.Type, index: types.Type, lanes: types.Type = None) -> DeviceFunction:
    """Return random float32 in [0, 1), in steps of 2^-24.

    Args:
        seed: A 64-bit integer.
        index: An integer or a tuple of them, or the position `at` in a stage.
        lanes: A constant count. With it the result is a vector, for consecutive elements.

    Raises:
        KernelTypeError: The seed or the index is not made of integers.

    Example:
        noise = dk.random.uniform(seed, (row, column), 4)
    """
    return _from_bits(_to_uniform, index, lanes)


@called_as(signatures.random)
@specialised
def normal(seed: types.Type, index: types.Type, lanes: types.Type = None) -> DeviceFunction:
    """Return random float32 from the standard normal distribution.

    Args:
        seed: A 64-bit integer.
        index: An integer or a tuple of them, or the position `at` in a stage.
        lanes: A constant count. With it the result is a vector, for consecutive elements.

    Raises:
        KernelTypeError: The seed or the index is not made of integers.

    Example:
        noise = dk.random.normal(seed, (row, column), 4)
    """
    return _from_bits(_to_normal, index, lanes)
