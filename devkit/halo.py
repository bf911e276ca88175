"""Filling a shared tile, with its halo, from an array."""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, Plan, Value, device_function, specialised
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.codegen.softfloat import I64
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.hints import DeviceArray, Index
from typing_ext.core.signatures import called_as
from typing_ext.core.types import describe
from typing_ext.memory.access import load, mode_of, store
from typing_ext.memory.places import element_format
from typing_ext.memory.position import coordinates, rank_of, unravel

from . import signatures
from .reduce.warp import block_size, thread_rank


@device_function
def _shifted(index: types.Type, steps: types.Type, sign: types.Integer, axes: types.Type) -> Plan:
    """Return `index + sign * steps` on the last `axes` axes. One integer steps along each."""
    result = types.UniTuple(types.int64, rank_of("corner", index))

    def emit(index: Value, steps: Value, sign: Value, _: Value) -> object:
        builder, place = index.builder, coordinates(index)
        moves = [I64(0)] * len(place) + coordinates(steps) * (
            axes.literal_value // rank_of("", steps.type)
        )
        moves = [builder.mul(move, sign.cast(types.int64)) for move in moves[-len(place) :]]
        return index.context.make_tuple(builder, result, list(map(builder.add, place, moves)))

    return Plan(result, emit)


@called_as(signatures.load_tile)
@specialised
def load_tile(
    tile: types.Type,
    array: types.Type,
    corner: types.Type,
    halo: types.Type = 0,
    mode: types.Type = None,
    fill: types.Type = 0,
) -> DeviceFunction:
    """Fill a shared array with a part of an array and the halo around it.

    Every thread of the block makes the call, with the same arguments. It has a barrier at each
    end, so the tile can be read at once, and filled again in a loop.

    Args:
        tile: A shared array. Its shape includes the halo on both sides, and its axes are the
            array's last ones. Elements are converted as `store` converts them.
        array: The array to read.
        corner: The index in the array of the tile's first element inside the halo.
        halo: The halo's width, or a tuple with a width for each of the tile's axes.
        mode: What lies outside the array, as for `load`.
        fill: The value outside the array when there is no mode.

    Raises:
        KernelTypeError: The corner or halo has the wrong number of axes, or the mode is unknown.

    Example:
        tile = cuda.shared.array((16 + 2, 64 + 2), np.float32)
        dk.load_tile(tile, u, (cuda.blockIdx.y * 16, cuda.blockIdx.x * 64), 1, "edge")
    """
    rank_of("corner", corner)
    lanes = WIDEST_ACCESS // element_format("load_tile()", array, corner).dtype.itemsize
    if not isinstance(tile, types.Array) or not 1 <= tile.ndim <= array.ndim:
        raise refuse(f"load_tile() fills an array of 1 to {array.ndim} axes, not {describe(tile)}")
    axes, boundary = tile.ndim, mode_of(mode)
    if isinstance(halo, types.BaseTuple) and len(halo) != axes:
        raise refuse(f"halo needs {axes} widths, one for each axis of the tile, not {len(halo)}")
    rank_of("halo", halo)

    def copy(
        tile: DeviceArray, array: DeviceArray, corner: Index, halo: Index, fill: float
    ) -> None:
        # Runs start at the array's multiples of `lanes`, so that their loads are aligned.
        start = _shifted(corner, halo, -1, axes)
        skew, width = start[-1] & (lanes - 1), tile.shape[-1]
        runs = (width + 2 * lanes - 2) // lanes
        extents = tile.shape[:-1] + (runs,)  # noqa: RUF005 (Numba needs +.)
        cuda.syncthreads()
        for run in range(thread_rank(), np.int32(tile.size // max(width, 1) * runs), block_size()):
            place = unravel(extents, np.uint32(run))
            index = place[:-1] + (place[-1] * lanes - skew,)  # noqa: RUF005
            if index[-1] < width:
                v = load(array, _shifted(start, index, 1, axes), lanes, fill, boundary)
                store(tile, index, v)
        cuda.syncthreads()

    return copy
