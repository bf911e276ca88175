"""Mean and variance without cancellation, by Welford's method."""

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.formats import FLOAT32, FLOAT64
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector, require_real
from typing_ext.threads.combining import accumulator, cast_like
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.masks import where

from .. import signatures

State = tuple[float, float, float]  # the count, the mean and the sum of squared deviations
dot = FUNCTIONS["dot"]


@called_as(signatures.welford)
@specialised
def welford(x: types.Type, mask: types.Type = True) -> DeviceFunction:
    """Return the state from which `mean_and_variance` gives the moments of some values.

    Args:
        x: A real scalar, or a vector whose lanes all count.
        mask: A boolean or a vector of them. Values for which it is false are left out.

    Returns:
        (count, mean, sum of squared deviations), in float32 unless `x` needs float64.

    Raises:
        KernelTypeError: `x` is complex.

    Example:
        state = dk.block_reduce(dk.welford(v, v > 0), dk.welford_merge)
    """
    format = require_real("welford()", x)
    is_wide = format is FLOAT64 or (format.is_integer and format.bits > 16)
    real = (FLOAT64 if is_wide else FLOAT32).dtype.type

    def of_lanes(x: hints.Vector, mask: hints.Vector | bool) -> State:
        lanes = x.astype(real)
        count = where(mask, lanes.dtype(1), 0).sum()
        mean = where(mask, lanes, 0).sum() / max(count, real(1))
        deviations = where(mask, lanes - mean, 0)
        return count, mean, dot(deviations, deviations)

    def of_scalar(x: float, mask: bool) -> State:
        return real(1 if mask else 0), where(mask, real(accumulator(x)), real(0)), real(0)

    return of_lanes if isinstance(x, Vector) else of_scalar


@inlined
def welford_merge(a: State, b: State) -> State:
    """Merge two states from `welford`. This is associative, so any reduction or scan takes it.

    Args:
        a: The state of some values.
        b: The state of others.

    Returns:
        The state of all those values together.

    Example:
        state = dk.welford_merge(state, dk.welford(v))
    """
    count, step = a[0] + b[0], b[1] - a[1]
    share = b[0] / count if count else count
    return count, a[1] + step * share, a[2] + b[2] + step * share * step * a[0]


@inlined
def mean_and_variance(state: State, ddof: int = 0) -> tuple[float, float]:
    """Return the mean and the variance of the values that a state stands for.

    Args:
        state: What `welford` or `welford_merge` returned.
        ddof: The variance divides by the count less this, as in NumPy.

    Returns:
        (mean, variance), in the state's precision.

    Example:
        mean, variance = dk.mean_and_variance(state, ddof=1)
    """
    count, mean, squares = state
    return mean, squares / (count - cast_like(ddof, count))
