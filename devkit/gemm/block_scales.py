"""How the Hopper kernel applies block FP8's scales, to the sums of each step of 128 along K.

A thread reads the scales of its two rows, and one of B's for each run of the tile's columns.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.hints import DeviceMXArray, Index, Vector
from typing_ext.memory.position import broadcast_index
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from ..mx.access import scale_index, with_column
from .configs import HopperConfig
from .groups import narrowers
from .pieces import Piece, int32, uint32
from .variant import Variant

Scales = tuple[DeviceMXArray, ...]  # These are a, b and `second`, or none.
_SIDE, _FOUR = 128, vector(np.float32, 4)


Places = tuple[Index, ...]
Scaling = tuple[Scales, Places, int, Vector]  # The last two are a step, and the scales read for it.


class SumScaler(NamedTuple):
    """`begin(scales, piece, warp)` gives a `Scaling`, and `advance(scaling)` the next one.

    The latter first returns the step's factors, for `add(sums, partial, factors, fragment)`.
    """

    begin: DeviceFunction
    advance: DeviceFunction
    add: DeviceFunction


_UNSCALED = SumScaler(
    inlined(lambda scales, piece, warp: ()),
    inlined(lambda scaling: ((), ())),
    inlined(lambda sums, partial, factors, fragment: sums + partial),
)


@inlined
def _line_of(q: DeviceMXArray, batch: Index, line: int) -> Index:
    """A line past the end takes the scales of the last."""
    return scale_index(q, broadcast_index(q.shape, batch, min(line, q.shape[-2] - 1), 0))


@functools.cache
def sum_scaler(variant: Variant, config: HopperConfig) -> SumScaler:
    if not config.is_scaled:
        return _UNSCALED
    b_index, is_gated = narrowers(variant.is_grouped)[0], variant.is_gated
    has_two = is_gated or config.columns > _SIDE
    half, beside = config.columns // 16, _SIDE * (not is_gated)

    @inlined
    def read(scales: Scales, places: Places, step: int) -> Vector:
        a, b, second = scales[0].scales, scales[1].scales, scales[2].scales
        k = uint32(min(step, int32(a.shape[-1] - 1)))
        rows = a[with_column(places[0], k)], a[with_column(places[1], k)]
        left = b[with_column(places[2], k)]
        return _FOUR(rows[0], rows[1], left, second[with_column(places[3], k)] if has_two else left)

    @inlined
    def begin(scales: Scales, piece: Piece, warp: int) -> Scaling:
        a, b, batch = scales[0], scales[1], b_index(piece)
        row, column = piece.corner[-2] + 16 * warp + (cuda.laneid >> 2), piece.corner[-1]
        rows = _line_of(a, piece.corner, row), _line_of(a, piece.corner, row + 8)
        places = rows[0], rows[1], _line_of(b, batch, column), _line_of(b, batch, column + beside)
        return scales, places, piece.first, read(scales, places, piece.first)

    @inlined
    def advance(scaling: Scaling) -> tuple[Vector, Scaling]:
        scales, places, step, held = scaling
        factors, step = concat(held[:2] * held[2], held[:2] * held[3]), int32(step + 1)
        return factors, (scales, places, step, read(scales, places, step))

    @inlined
    def add(sums: Vector, partial: Vector, factors: Vector, fragment: int) -> Vector:
        own = factors[:2] if fragment < half else factors[2:]
        return fma(partial, _FOUR(own[0], own[0], own[1], own[1]), sums)

    return SumScaler(begin, advance, add)
