"""The dropout stage."""

import math
import numbers
import operator
from typing import SupportsIndex

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.hints import DeviceArray, Position, Vector
from typing_ext.language.epilog import Stage
from typing_ext.language.philox import bits
from typing_ext.language.widening import times
from typing_ext.vectors.masks import where

from ..runtime import arrays
from ..runtime.arrays import ArrayLike
from ..runtime.arrays.tensors import is_tracing
from .chain import Deferred, Epilog, Operand, Step, bind, scaling


@scaling
def drop(v: Vector, at: Position, seed: int, threshold: int, gain: float) -> Vector:
    return where(bits(np.uint64(seed), at) >= threshold, times(v, gain, at), 0)


@scaling
def counted_drop(
    v: Vector, at: Position, counter: DeviceArray, seed: int, threshold: int, gain: float
) -> Vector:
    key = np.uint64(seed) + np.uint64(counter.flat[0])
    return where(bits(key, at) >= threshold, times(v, gain, at), 0)


def _counting(counter: ArrayLike, *_: Operand) -> Stage:
    dtype, shape = arrays.outline("counter", counter)
    if dtype.kind not in "iu":
        raise DTypeError(f"counter must hold an integer, not {dtype}")
    if math.prod(shape) != 1:
        raise ValueError(f"counter must hold one element, and has shape {shape}")
    return counted_drop._stage


_COUNTED = Step(4, _counting)


def dropout(p: float, seed: SupportsIndex, counter: ArrayLike | None = None) -> Epilog:
    """Return the stage that zeroes elements at random, and divides the others by 1 - p.

    Args:
        p: The probability that an element is zeroed.
        seed: A 64-bit integer. The mask depends only on it and on the elements' indices.
        counter: An integer array of one element, which the kernel reads and adds to the seed,
            modulo 2^64. A captured graph keeps the seed that it was captured with, so advance the
            counter to get a new mask at each replay.

    Raises:
        ValueError: `p` is no probability, `seed` does not fit in 64 bits, or `counter` does not
            hold exactly one integer.
        TypeError: `counter` is no array.

    Example:
        y = dk.apply(x, dk.dropout(0.1, seed=7, counter=step))
    """
    if is_tracing():
        return Deferred(dropout, p, seed, counter)
    if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
        raise ValueError(f"p must be a probability from 0 to 1, not {p!r}")
    if not -(2**63) <= operator.index(seed) < 2**64:
        raise ValueError(f"seed must fit in 64 bits, and is {seed}")
    gain = 1 / (1 - float(p)) if p < 1 else 0.0
    operands = (operator.index(seed) + 2**63) % 2**64 - 2**63, round(float(p) * 2**32), gain
    return drop(*operands) if counter is None else bind(_COUNTED, counter, *operands)
