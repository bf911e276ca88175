"""How the Hopper kernel applies block FP8's scales, to the sums of each step of 128 along K.

A thread reads the scales of its two rows, and one of B's for each run of the tile's columns.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, Plan, device_function, inlined
from typing_ext.codegen.softfloat import F32
from typing_ext.compat import types
from typing_ext.core.hints import DeviceMXArray, Index, Vector
from typing_ext.memory.position import broadcast_index
from typing_ext.memory.shared_memory import element_address
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from ..mx.access import scale_index
from .configs import HopperConfig
from .groups import narrowers
from .pieces import Piece, int32
from .variant import Variant

Scales = tuple[DeviceMXArray, ...]  # These are a, b and `second`, or none.
_SIDE, _FOUR = 128, vector(np.float32, 4)


Addresses = tuple[int, int, int, int]
Scaling = tuple[Scales, Addresses, int, Vector]  # The steps left, and the scales read, come last.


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
def _address(q: DeviceMXArray, batch: Index, line: int, step: int) -> int:
    """Return where a line's scale lies. A line past the end takes that of the last."""
    place = broadcast_index(q.shape, batch, min(line, q.shape[-2] - 1), step * _SIDE)
    return element_address(q.scales, scale_index(q, place))


@device_function
def _float_at(address: types.Integer) -> Plan:
    return Plan(
        types.float32, lambda a: a.builder.load(a.builder.inttoptr(a.llvm, F32.as_pointer()))
    )


@functools.cache
def sum_scaler(variant: Variant, config: HopperConfig) -> SumScaler:
    if not config.is_scaled:
        return _UNSCALED
    b_index, is_gated = narrowers(variant.is_grouped)[0], variant.is_gated
    has_two = is_gated or config.columns > _SIDE
    half, beside = config.columns // 16, _SIDE * (not is_gated)

    @inlined
    def read(at: Addresses) -> Vector:
        left = _float_at(at[2])
        return _FOUR(
            _float_at(at[0]), _float_at(at[1]), left, _float_at(at[3]) if has_two else left
        )

    @inlined
    def begin(scales: Scales, piece: Piece, warp: int) -> Scaling:
        (a, b, second), batch, step = scales, b_index(piece), piece.first
        row, column = piece.corner[-2] + 16 * warp + (cuda.laneid >> 2), piece.corner[-1]
        top, bottom = _address(a, piece.corner, row, step), _address(a, piece.corner, row + 8, step)
        at = (
            top,
            bottom,
            _address(b, batch, column, step),
            _address(second, batch, column + beside, step),
        )
        return scales, at, piece.steps, read(at)

    @inlined
    def advance(scaling: Scaling) -> tuple[Vector, Scaling]:
        scales, at, left, held = scaling
        factors = concat(held[:2] * held[2], held[:2] * held[3])
        of_a = scales[0].scales.strides[-1] if left > 1 else 0
        of_b = scales[1].scales.strides[-1] if left > 1 else 0
        at = at[0] + of_a, at[1] + of_a, at[2] + of_b, at[3] + of_b
        return factors, (scales, at, int32(left - 1), read(at))

    @inlined
    def add(sums: Vector, partial: Vector, factors: Vector, fragment: int) -> Vector:
        own = factors[:2] if fragment < half else factors[2:]
        return fma(partial, _FOUR(own[0], own[0], own[1], own[1]), sums)

    return SumScaler(begin, advance, add)
