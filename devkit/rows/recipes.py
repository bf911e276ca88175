"""What RMSNorm, LayerNorm and softmax each do to a row: centre it, total it and scale it."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.formats import FLOAT64
from typing_ext.vectors.functions import FUNCTIONS

from .. import approx

dot, exp = (FUNCTIONS[name] for name in ("dot", "exp"))


class Centre(NamedTuple):
    """A reduction of the row, given by what it makes of a vector, of two results and of nothing."""

    of_lanes: DeviceFunction
    combine: DeviceFunction
    neutral: float


@dataclass(frozen=True, eq=False)
class Recipe:
    """A row's result is `shift(v, centre)`, divided by what the sum of `weigh(shifted)` gives.

    A norm's centre is a mean, and it divides by sqrt(sum / length + eps). Softmax divides by the
    sum itself.
    """

    centre: Centre | None
    shift: DeviceFunction
    weigh: DeviceFunction
    is_norm: bool


@specialised
def _exp_below(v: types.Type, top: types.Type) -> DeviceFunction:
    power = exp if v.format is FLOAT64 else approx.exp
    return lambda v, top: power(v - top)


_sum = inlined(lambda v: v.sum())
_squares = inlined(lambda v: dot(v, v))

MEAN = Centre(_sum, operator.add, 0.0)
RMS_NORM = Recipe(None, inlined(lambda v, _: v), _squares, is_norm=True)
LAYER_NORM = Recipe(MEAN, inlined(lambda v, mean: v - mean), _squares, is_norm=True)
# Python's max may drop a NaN, which the total then meets anyway.
SOFTMAX = Recipe(Centre(inlined(lambda v: v.max()), max, -math.inf), _exp_below, _sum, False)
