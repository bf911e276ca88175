"""Loading and storing through an `MXArray` inside a kernel."""

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import FLOAT32
from typing_ext.core.hints import DeviceMXArray, Index, Vector
from typing_ext.core.types import constant, describe, lane_count, named_format
from typing_ext.memory import access
from typing_ext.memory.edges import trimmed
from typing_ext.memory.position import as_tuple, contains, grid_place, rank_of
from typing_ext.memory.regular import RegularArray, index_into
from typing_ext.vectors.classes import vector

from .argument import MXType
from .blocks import dequantize_block, quantize_block, require_whole_bytes
from .formats import BLOCK
from .layout import tiled_offset


def _require(name: str, q: types.Type, index: types.Type) -> None:
    if not isinstance(q, MXType):
        raise refuse(f"{name}() takes an MXArray first, not {describe(q)}")
    if rank_of("index", index) != q.rank:
        raise refuse(f"{name}() needs {q.rank} indices for this array, not {rank_of('', index)}")


@inlined
def with_column(index: Index, column: int) -> Index:
    return index[:-1] + as_tuple(column)


@inlined
def _extents(q: DeviceMXArray) -> tuple[int, int]:
    """Return the rows and columns of one matrix."""
    rows, columns = ((np.int64(1),) + q.shape)[-2:]  # noqa: RUF005
    return index_into(q.data, rows), index_into(q.data, columns)


@inlined
def _in_tiles(q: DeviceMXArray, matrix: int, row: int, column: int) -> int:
    """Return the offset of an element's scale in tiled scales."""
    rows, columns = _extents(q)
    row = index_into(q.data, matrix * ((rows + 127) & -128) + row)  # Each is padded alone.
    return index_into(q.data, tiled_offset(row, index_into(q.data, column), columns))


@specialised
def scale_index(q: types.Type, index: types.Type) -> DeviceFunction:
    """Return where in `q.scales` an element's scale lies."""
    if q.layout == "tiled":
        return lambda q, index: _in_tiles(q, *grid_place(q.shape, index))
    return lambda index: with_column(index, index[-1] >> 5)


@specialised
def _has(q: types.Type, index: types.Type) -> DeviceFunction:
    if isinstance(q[0], RegularArray):
        return lambda index: True
    return lambda q, index: contains(q.shape, index)


@inlined
def scale_byte(q: DeviceMXArray, index: Index) -> np.uint8:
    """Return the scale byte of an element, or 0 for one outside the array."""
    return q.scales[scale_index(q, index)] if _has(q, index) else np.uint8(0)


@specialised
def clear_padding(
    q: types.Type, matrix: types.Type, row: types.Type, column: types.Type
) -> DeviceFunction:
    """Zero the scale of the block that starts there, if that is padding of q's tiles."""
    if not (isinstance(q, MXType) and q.layout == "tiled"):
        return lambda row: None

    def clear(q: DeviceMXArray, matrix: int, row: int, column: int) -> None:
        rows, columns = _extents(q)
        is_outside = (row >= rows) | (column >= columns)
        is_in_a_tile = (row < (rows + 127) & -128) & (column < (columns + 127) & -128)
        if is_outside & is_in_a_tile & (column & BLOCK - 1 == 0):
            access.store(q.scales, _in_tiles(q, matrix, row, column), 0)

    return clear


@specialised
def load(
    q: types.Type, index: types.Type, lanes: types.Type, dtype: types.Type = None
) -> DeviceFunction:
    """Return consecutive values along the last axis of an `MXArray`. Those outside it read 0.

    Args:
        q: An `MXArray` that is blocked along its last axis.
        index: The place of the first value, which may be in any column.
        lanes: The constant number of values.
        dtype: The type of the lanes, as for `dequantize_block`. The default is float32.

    Raises:
        KernelTypeError: `q` is no `MXArray`, or `index` has the wrong number of axes.

    Example:
        v = dk.mx.load(q, (row, column), 16)
    """
    _require("load", q, index)
    count, name, shift = lane_count(lanes), q.element.name, q.element.packing - 1
    require_whole_bytes(q.element, count)
    items, wide = count >> shift, (FLOAT32 if dtype == types.none else named_format(dtype)).dtype
    zeros, is_regular = vector(wide, count), isinstance(q[0], RegularArray)

    @inlined
    def aligned(q: DeviceMXArray, index: Index) -> Vector:
        if not _has(q, index):
            return zeros(0)
        elements = access.load(q.data, with_column(index, index[-1] >> shift), items)
        v = dequantize_block(elements, q.scales[scale_index(q, index)], name, wide)
        return trimmed(v, q.data, index[-1], q.shape[-1])

    def anywhere(q: DeviceMXArray, index: Index) -> Vector:
        place = as_tuple(index)
        skipped = place[-1] & count - 1
        v = aligned(q, with_column(place, place[-1] - skipped))
        if skipped:
            first, second = v, aligned(q, with_column(place, place[-1] - skipped + count))
            for lane in range(count):
                source = lane + skipped
                v = v.replace(lane, first[source] if source < count else second[source - count])
        return v

    return aligned.py_func if is_regular else anywhere


@specialised
def store(
    q: types.Type,
    index: types.Type,
    v: types.Type,
    rounding: types.Type = None,
    spacing: types.Type = 1,
    seed: types.Type = None,
) -> DeviceFunction:
    """Quantise a vector into an `MXArray`. Threads share a block as in `block_amax`.

    Args:
        q: An `MXArray` that is blocked along its last axis.
        index: The place of the first lane, whose column is a multiple of `len(v)`.
        v: A vector of floats. Lanes outside the array are dropped, and do not count for the scale.
        rounding: "rceil", the default, or "floor" or "stochastic".
        spacing: How far apart the threads of one block lie in their warp.
        seed: The seed of stochastic rounding.

    Raises:
        KernelTypeError: `q` is no writable `MXArray`, or `index` has the wrong number of axes.

    Example:
        dk.mx.store(q, (row, column), v)
    """
    _require("store", q, index)
    if not (q[0].mutable and q[1].mutable):
        raise refuse("store() cannot write to a read-only MXArray")
    rule = q.rounding if rounding == types.none else constant("rounding", rounding)
    name, shift, distance = q.element.name, q.element.packing - 1, constant("spacing", spacing)

    def quantize_and_store(q: DeviceMXArray, index: Index, v: Vector, seed: int | None) -> None:
        place = as_tuple(index)
        column = place[-1]
        inside = trimmed(v, q.data, column, q.shape[-1])
        elements, byte = quantize_block(inside, name, rule, distance, seed, place)
        access.store(q.data, with_column(place, column >> shift), elements)
        if (column & BLOCK - 1 == 0) & _has(q, place):
            access.store(q.scales, scale_index(q, place), byte)

    return quantize_and_store


MXType.loader, MXType.storer = staticmethod(load), staticmethod(store)
