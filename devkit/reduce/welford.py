"""Mean and variance without cancellation. A state is (count, mean, sum of squared deviations)."""

from typing import Any

import numpy as np

from typing_ext.codegen.define import inlined, specialised
from typing_ext.core.formats import FLOAT64
from typing_ext.core.types import Vector, require_real
from typing_ext.threads.combining import accumulator, cast_like
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.masks import where

dot = FUNCTIONS["dot"]


@specialised
def welford(x: Any, mask: Any = True) -> Any:
    """The state of a scalar or a vector's lanes, where `mask` holds. float32, unless x is wider."""
    format = require_real("welford()", x)
    real: Any = (
        np.float64 if format is FLOAT64 or (format.is_integer and format.bits > 16) else np.float32
    )

    def of_lanes(x: Any, mask: Any) -> Any:
        lanes = x.astype(real)
        count = where(mask, lanes.dtype(1), 0).sum()
        mean = where(mask, lanes, 0).sum() / max(count, real(1))
        deviations = where(mask, lanes - mean, 0)
        return count, mean, dot(deviations, deviations)

    def of_scalar(x: Any, mask: Any) -> Any:
        return real(1 if mask else 0), where(mask, real(accumulator(x)), real(0)), real(0)

    return of_lanes if isinstance(x, Vector) else of_scalar


@inlined
def welford_merge(a: Any, b: Any) -> Any:
    """The state of both. It is associative, so any reduction or scan takes it."""
    count, step = a[0] + b[0], b[1] - a[1]
    share = b[0] / count if count else count
    return count, a[1] + step * share, a[2] + b[2] + step * share * step * a[0]


@inlined
def mean_and_variance(state: Any, ddof: int = 0) -> Any:
    """Of a `welford` state. The variance divides by the count less `ddof`."""
    count, mean, squares = state
    return mean, squares / (count - cast_like(ddof, count))
