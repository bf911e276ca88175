"""Where scale bytes lie. A tile holds the scales of 128 rows by 4 blocks, in 512 bytes."""

import operator
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from typing_ext.codegen.define import host_and_device
from typing_ext.core.formats import Format

from ..memory.sizes import ceil_div, round_up
from ..runtime.arrays import moved, row_major_strides
from ..runtime.arrays.results import Allocation
from ..runtime.operations.tiling import Matrices, matrices_of
from .formats import BLOCK, Scheme

TILE_ROWS, TILE_COLUMNS = 128, 4 * BLOCK
Integers = TypeVar("Integers", int, NDArray[np.integer[Any]])


@host_and_device
def tiled_offset(row: Integers, column: Integers, columns: int) -> Integers:
    """Return where an element's scale lies in the tiled scales of a matrix.

    It works inside kernels, and on the host with integers or NumPy arrays.

    Args:
        row: The element's row.
        column: The element's column, which counts elements and not blocks.
        columns: The number of columns of the matrix.

    Example:
        byte = q.scales[dk.mx.tiled_offset(row, column, q.shape[1])]
    """
    tile = (row >> 7) * ((columns + 127) >> 7) + (column >> 7)
    return tile * 512 + (row & 31) * 16 + ((row >> 5) & 3) * 4 + ((column >> 5) & 3)


def padded_to_tiles(shape: tuple[int, ...]) -> tuple[int, int, int]:
    count, rows, columns = matrices_of(shape)
    return count, round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)


def tiled_size(shape: tuple[int, ...]) -> int:
    """Return the number of tiled scale bytes of an array, padding included.

    Args:
        shape: The shape of the values, with the blocked axis last.

    Raises:
        ValueError: The shape is empty, or has a negative extent.

    Example:
        scales = np.zeros(dk.mx.tiled_size(x.shape), np.uint8)
    """
    shape = tuple(map(operator.index, shape))
    if not shape or min(shape) < 0:
        raise ValueError(f"shape must have one or more extents, none negative, not {shape}")
    count, rows, columns = padded_to_tiles(shape)
    return count * rows * columns // BLOCK


def scales_shape(shape: tuple[int, ...], layout: str, scheme: Scheme) -> tuple[int, ...]:
    across = ceil_div(shape[-1], scheme.length)
    if layout == "tiled":
        return (tiled_size((*shape[:-1], across * BLOCK)),)
    return *shape[:-2], *(ceil_div(rows, scheme.rows) for rows in shape[-2:-1]), across


def covered(shape: tuple[int, ...], layout: str, scheme: Scheme) -> Matrices:
    """Return the extents that threads must reach: whole blocks, and MX tiles' zero padding."""
    is_padded = layout == "tiled" and scheme.is_mx
    count, rows, columns = (padded_to_tiles if is_padded else matrices_of)(shape)
    return count, rows, round_up(columns, scheme.length)


def require_matrices(scheme: Scheme, shape: tuple[int, ...], axis: int) -> None:
    """Refuse a shape or an axis that leaves no room for blocks of several rows."""
    if scheme.rows > 1 and (len(shape) < 2 or axis < -2):
        raise ValueError(
            f"blocks of {scheme.block} lie in an array's last two axes, and this one has shape "
            f"{shape} and axis {axis}"
        )


def axis_from_the_end(name: str, shape: tuple[int, ...], axis: SupportsIndex) -> int:
    """Check an axis of the array called `name`, and return it as a negative Python integer."""
    if not shape:
        raise ValueError(f"{name} must have at least one axis")
    if not (hasattr(axis, "__index__") and -len(shape) <= operator.index(axis) < len(shape)):
        raise ValueError(f"axis is {axis!r}, and {name} has {len(shape)} axes")
    return operator.index(axis) % len(shape) - len(shape)


def room_for(length: int, axis: int) -> int:
    """Return the length to allocate. Rows along another axis are padded to stay aligned."""
    return round_up(length, BLOCK) if axis != -1 and length >= TILE_COLUMNS else length


def with_last_axis_at(
    axis: int, whole: tuple[int, ...], shown: tuple[int, ...], format: Format
) -> Allocation:
    """Return a row-major array of which the caller sees a part, with the last axis moved."""
    if axis == -1 and shown == whole:
        return Allocation(whole, format)
    strides = row_major_strides(whole, format.dtype.itemsize)
    return Allocation(whole, format, (moved(shown, -1, axis), moved(strides, -1, axis)))


def scales_allocation(
    shape: tuple[int, ...], layout: str, scheme: Scheme, axis: int, kind: str
) -> Allocation:
    """Return the scales for values of `shape`, whose last axis the caller sees at `axis`."""
    whole = scales_shape(shape, layout, scheme)
    return with_last_axis_at(axis if layout == "rows" else -1, whole, whole, scheme.scale_in(kind))
