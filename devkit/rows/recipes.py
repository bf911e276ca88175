"""What RMSNorm, LayerNorm and softmax each do to a row: centre it, total it and scale it."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_ext.codegen.define import inlined, specialised
from typing_ext.core.formats import FLOAT64
from typing_ext.vectors.functions import FUNCTIONS

from .. import approx

dot, exp, rsqrt = (FUNCTIONS[name] for name in ("dot", "exp", "rsqrt"))


class Centre(NamedTuple):
    """A reduction of the row: of a vector's lanes, of two results, and of nothing."""

    of_lanes: Any
    combine: Any
    neutral: float
    is_mean: bool


@dataclass(frozen=True, eq=False)
class Recipe:
    """The result is `shift(v, centre)` times `factor(sum of weigh(shifted), length, eps)`."""

    centre: Centre | None
    shift: Any
    weigh: Any
    factor: Any


@specialised
def _exp_below(v: Any, top: Any) -> Any:
    power = exp if v.format is FLOAT64 else approx.exp
    return lambda v, top: power(v - top)


_sum = inlined(lambda v: v.sum())
_squares = inlined(lambda v: dot(v, v))
_inverse_rms = inlined(lambda total, length, eps: rsqrt(total / length + eps))

MEAN = Centre(_sum, operator.add, 0.0, is_mean=True)
RMS_NORM = Recipe(None, inlined(lambda v, _: v), _squares, _inverse_rms)
LAYER_NORM = Recipe(MEAN, inlined(lambda v, mean: v - mean), _squares, _inverse_rms)
# Python's max may drop a NaN, which the total then meets anyway.
SOFTMAX = Recipe(
    Centre(inlined(lambda v: v.max()), max, -math.inf, is_mean=False),
    _exp_below,
    _sum,
    inlined(lambda total, length, eps: type(total)(1) / total),
)
