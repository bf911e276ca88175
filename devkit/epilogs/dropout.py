"""The dropout stage."""

import numbers
import operator

import numpy as np

from typing_ext.core.hints import Position, Vector
from typing_ext.language.philox import bits
from typing_ext.vectors.masks import where

from .chain import Epilog, epilog


@epilog
def drop(v: Vector, at: Position, seed: int, threshold: int, gain: float) -> Vector:
    return where(bits(seed, at) >= threshold, v * gain, 0)


def dropout(p: float, seed: int) -> Epilog:
    """Return the stage that zeroes elements with probability `p`, and divides others by 1 - p."""
    if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
        raise ValueError(f"p must be a probability from 0 to 1, not {p!r}")
    if not -(2**63) <= operator.index(seed) < 2**64:
        raise ValueError(f"seed must fit in 64 bits, and is {seed}")
    gain = 1 / (1 - float(p)) if p < 1 else 0.0
    stage: Epilog = drop(np.uint64(int(seed) % 2**64), round(float(p) * 2**32), gain)
    return stage
