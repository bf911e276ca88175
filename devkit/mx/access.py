"""Loading and storing through an `MXArray` inside a kernel."""

from typing import Any

import numpy as np

from typing_ext.codegen.define import inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import FLOAT32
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


def _require(name: str, q: Any, index: Any) -> None:
    if not isinstance(q, MXType):
        raise refuse(f"{name}() takes an MXArray first, not {describe(q)}")
    if rank_of("index", index) != q.rank:
        raise refuse(f"{name}() needs {q.rank} indices for this array, not {rank_of('', index)}")


@inlined
def with_column(index: Any, column: Any) -> Any:
    return index[:-1] + (np.int64(column),)  # noqa: RUF005  (Numba cannot unpack into a tuple)


@inlined
def _extents(q: Any) -> Any:
    rows, columns = ((np.int64(1),) + q.shape)[-2:]  # noqa: RUF005
    return index_into(q.data, rows), index_into(q.data, columns)


@inlined
def _in_tiles(q: Any, matrix: Any, row: Any, column: Any) -> Any:
    rows, columns = _extents(q)
    row = index_into(q.data, matrix * ((rows + 127) & -128) + row)  # each matrix is padded alone
    return index_into(q.data, tiled_offset(row, index_into(q.data, column), columns))


@specialised
def scale_index(q: Any, index: Any) -> Any:
    """Where in `q.scales` an element's scale lies."""
    if q.layout == "tiled":
        return lambda q, index: _in_tiles(q, *grid_place(q.shape, index))
    return lambda index: with_column(index, index[-1] >> 5)


@specialised
def _has(q: Any, index: Any) -> Any:
    if isinstance(q[0], RegularArray):
        return lambda index: True
    return lambda q, index: contains(q.shape, index)


@specialised
def clear_padding(q: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Zero the scale of the block that starts there, if that is padding of q's tiles."""
    if not (isinstance(q, MXType) and q.layout == "tiled"):
        return lambda row: None

    def clear(q: Any, matrix: Any, row: Any, column: Any) -> None:
        rows, columns = _extents(q)
        is_outside = (row >= rows) | (column >= columns)
        is_in_a_tile = (row < (rows + 127) & -128) & (column < (columns + 127) & -128)
        if is_outside & is_in_a_tile & (column & BLOCK - 1 == 0):
            access.store(q.scales, _in_tiles(q, matrix, row, column), 0)

    return clear


@specialised
def load(q: Any, index: Any, lanes: Any, dtype: Any = None) -> Any:
    """`lanes` values of an `MXArray`, as float32 or as `dtype`. Those outside it read 0."""
    _require("load", q, index)
    count, name, shift = lane_count(lanes), q.element.name, q.element.packing - 1
    require_whole_bytes(q.element, count)
    items, wide = count >> shift, (FLOAT32 if dtype == types.none else named_format(dtype)).dtype
    zeros, is_regular = vector(wide, count), isinstance(q[0], RegularArray)

    @inlined
    def aligned(q: Any, index: Any) -> Any:
        if not _has(q, index):
            return zeros(0)
        elements = access.load(q.data, with_column(index, index[-1] >> shift), items)
        v = dequantize_block(elements, q.scales[scale_index(q, index)], name, wide)
        return trimmed(v, q.data, index[-1], q.shape[-1])

    def anywhere(q: Any, index: Any) -> Any:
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
    q: Any, index: Any, v: Any, rounding: Any = None, spacing: Any = 1, seed: Any = None
) -> Any:
    """Quantise `v`, whose column is a multiple of its length, into an `MXArray`.

    Lanes outside are dropped. Threads share a block as in `block_amax`.
    """
    _require("store", q, index)
    if not (q[0].mutable and q[1].mutable):
        raise refuse("store() cannot write to a read-only MXArray")
    rule = q.rounding if rounding == types.none else constant("rounding", rounding)
    name, shift, distance = q.element.name, q.element.packing - 1, constant("spacing", spacing)

    def quantize_and_store(q: Any, index: Any, v: Any, seed: Any) -> None:
        place = as_tuple(index)
        column = place[-1]
        inside = trimmed(v, q.data, column, q.shape[-1])
        elements, byte = quantize_block(inside, name, rule, distance, seed, place)
        access.store(q.data, with_column(place, column >> shift), elements)
        if (column & BLOCK - 1 == 0) & _has(q, place):
            access.store(q.scales, scale_index(q, place), byte)

    return quantize_and_store


MXType.loader, MXType.storer = staticmethod(load), staticmethod(store)
