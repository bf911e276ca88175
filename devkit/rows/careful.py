"""A norm's statistics for the rare rows whose usual ones cannot be trusted.

Those are rows whose squares overflow or underflow, and rows whose deviations are so small beside
the mean that its rounding error would show in them. They are read again from memory, in rolled
loops, so that the usual row pays for one test and for no registers.
"""

import functools
import math
import operator

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import INTEGERS, Format
from typing_ext.core.hints import DeviceArray, Index
from typing_ext.memory.edges import trimmed
from typing_ext.threads.combining import cast_like
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.rearrange import bitcast

from ..runtime.device.geometry import Team
from .runs import OptionalArray, reader
from .teams import across_row

clamp, dot, isfinite, rsqrt, sqrt = (
    FUNCTIONS[name] for name in ("clamp", "dot", "isfinite", "rsqrt", "sqrt")
)
Statistics = tuple[float, float, float, float]


@functools.cache
def trust_test(precision: Format) -> DeviceFunction:
    """Make the function that says whether a row's mean and variance serve as they are."""
    real, limits = precision.dtype.type, precision.limits
    least, most = real(limits.smallest_normal / limits.eps), real(limits.max)
    zero, epsilon, share = map(real, (0, limits.eps, 4 * math.sqrt(limits.eps)))

    @inlined
    def is_trusted(mean: float, variance: float, eps: float) -> bool:
        is_in_range = (least <= variance + eps) & (variance + eps <= most)
        is_spread = (variance > (mean * share) * (mean * share)) | (mean == zero)
        # Beside a smaller mean, deviations could be there and have squares of zero.
        is_exact = (variance == zero) & (abs(mean) > epsilon)
        return is_in_range & (is_spread | is_exact)

    return is_trusted


def _zoom_finder(precision: Format) -> DeviceFunction:
    """Make the function that returns the power of two which brings a magnitude close to 1."""
    real, limits = precision.dtype.type, precision.limits
    whole, shift = INTEGERS["int", precision.bits].dtype.type, int(limits.nmant)
    low, high = real(limits.smallest_normal), real(1 / limits.smallest_normal)
    twice_the_bias = 2 * (int(limits.maxexp) - 1)

    @inlined
    def zoom_for(magnitude: float) -> float:
        exponent = bitcast(clamp(magnitude, low, high), whole) >> shift
        return bitcast(whole(twice_the_bias - exponent << shift), real)

    return zoom_for


@functools.cache
def measurer(precision: Format, lanes: int, is_centred: bool, team: Team | None) -> DeviceFunction:
    """Make the function that returns a row's (zoom, pivot, mean, factor).

    The norm of h is then ((h * zoom - pivot) - mean) * factor. The zoom keeps the squares in
    range. The pivot is an estimate of the mean that lies within the row's values, so for a
    constant row it is exact, and `mean` is what the estimate lacks.
    """
    real, read, zoom_for = precision.dtype.type, reader(precision, lanes), _zoom_finder(precision)
    zero, smallest, of_row = real(0), real(precision.limits.smallest_normal), across_row(team)

    @inlined
    def measure(
        x: DeviceArray,
        residual: OptionalArray,
        index: Index,
        columns: tuple[int, int, int],
        estimate: float,
        eps: float,
        posts: int,
    ) -> Statistics:
        first, length, step = columns
        low, high, column = real(math.inf), real(-math.inf), first
        while column < length:  # A range would divide, and be unrolled.
            h = read(x, residual, index, column)
            low = min(low, trimmed(h, x, column, length, math.inf).min())
            high = max(high, trimmed(h, x, column, length, -math.inf).max())
            column = cast_like(column + step, first)
        low, high = of_row(low, min, posts, 2), of_row(high, max, posts, 3)
        zoom, pivot, mean = zoom_for(max(-low, high, sqrt(eps))), zero, zero

        if is_centred:
            pivot = clamp(estimate if isfinite(estimate) else zero, low, high) * zoom
            column = first
            while column < length:
                v = fma(read(x, residual, index, column), zoom, -pivot)
                mean += trimmed(v, x, column, length).sum()
                column = cast_like(column + step, first)
            mean = of_row(mean, operator.add, posts, 4) / real(length)

        total, column = zero, first
        while column < length:
            v = fma(read(x, residual, index, column), zoom, -pivot) - mean
            v = trimmed(v, x, column, length)
            total += dot(v, v)
            column = cast_like(column + step, first)
        # A positive eps must stay so, for a row with no deviations.
        zoomed_eps = max(eps * zoom * zoom, smallest) if eps else zero
        variance = of_row(total, operator.add, posts, 5) / real(length)
        return zoom, pivot, mean, rsqrt(variance + zoomed_eps)

    return measure
