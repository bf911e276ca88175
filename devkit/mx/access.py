"""Loading and storing through an `MXArray` inside a kernel."""

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import FLOAT32, FLOAT64, Format
from typing_ext.core.hints import DeviceMXArray, Index, Vector
from typing_ext.core.signatures import called_as
from typing_ext.core.types import constant, describe, lane_count, named_format
from typing_ext.memory import access
from typing_ext.memory.edges import trimmed
from typing_ext.memory.position import as_tuple, contains, grid_place, rank_of
from typing_ext.memory.regular import RegularArray, index_into
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from .. import signatures
from ..runtime.operations.tiling import WARP
from .argument import MXType
from .blocks import (
    amax_finder,
    dequantize_block,
    quantize_block,
    require_floats,
    require_whole_bytes,
)
from .elements import decoder
from .float_scales import decode_e4m3, fp8_steps, nvfp4_quantizer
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
def _in_tiles(q: DeviceMXArray, matrix: int, row: int, column: int, stretch: int) -> int:
    """Return the offset of an element's scale in tiled scales. MX's block is `stretch` of q's."""
    rows, columns = _extents(q)
    row = index_into(q.data, matrix * ((rows + 127) & -128) + row)  # Each is padded alone.
    column, columns = index_into(q.data, column * stretch), index_into(q.data, columns * stretch)
    return index_into(q.data, tiled_offset(row, column, columns))


@specialised
def scale_index(q: types.Type, index: types.Type) -> DeviceFunction:
    """Return where in `q.scales` an element's scale lies."""
    down, across = (n.bit_length() - 1 for n in (q.scheme.rows, q.scheme.length))
    stretch = BLOCK // q.scheme.length

    def in_tiles(q: DeviceMXArray, index: Index) -> int:
        matrix, row, column = grid_place(q.shape, index)
        return _in_tiles(q, matrix, row, column, stretch)

    if q.layout == "tiled":
        return in_tiles
    if down:
        return lambda index: index[:-2] + as_tuple((index[-2] >> down, index[-1] >> across))
    return lambda index: with_column(index, index[-1] >> across)


@specialised
def _tensor_scale(q: types.Type, index: types.Type) -> DeviceFunction:
    if "tensor_scale" not in q.names:
        return lambda: np.float32(1)
    if q.rank == 1:
        return lambda q: q.tensor_scale[0]
    return lambda q, index: q.tensor_scale[index[:-2] + as_tuple((0, 0))]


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
    """Zero the scale of the block that starts there, if that is padding of MX tiles."""
    if not (isinstance(q, MXType) and q.layout == "tiled" and q.scheme.is_mx):
        return lambda row: None

    def clear(q: DeviceMXArray, matrix: int, row: int, column: int) -> None:
        rows, columns = _extents(q)
        is_outside = (row >= rows) | (column >= columns)
        is_in_a_tile = (row < (rows + 127) & -128) & (column < (columns + 127) & -128)
        if is_outside & is_in_a_tile & (column & BLOCK - 1 == 0):
            access.store(q.scales, _in_tiles(q, matrix, row, column, 1), 0)

    return clear


def _dequantizer(q: MXType, count: int, wanted: Format) -> DeviceFunction:
    """Return `values(q, index, elements)`, for so many elements that start at `index`."""
    scheme, dtype, decode = q.scheme, wanted.dtype, decoder(q.element)
    name, half, items = q.element.name, count // 2, count // 2 // q.element.packing
    wide = (FLOAT64 if wanted is FLOAT64 else FLOAT32).dtype
    if scheme.is_mx:
        return inlined(
            lambda q, index, v: dequantize_block(v, q.scales[scale_index(q, index)], name, dtype)
        )
    if count > scheme.length:
        of_half = _dequantizer(q, half, wanted)

        @inlined
        def in_halves(q: DeviceMXArray, index: Index, elements: Vector) -> Vector:
            later = with_column(index, index[-1] + half)
            second = of_half(q, later if _has(q, later) else index, elements[items:])
            return concat(of_half(q, index, elements[:items]), second)

        return in_halves
    of_scale = inlined(lambda scale: scale) if scheme.scale is FLOAT32 else decode_e4m3

    @inlined
    def values(q: DeviceMXArray, index: Index, elements: Vector) -> Vector:
        scale = _tensor_scale(q, index) * of_scale(q.scales[scale_index(q, index)])
        return (decode(elements).astype(wide) * scale).astype(dtype)

    return values


@called_as(signatures.mx_load)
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
    count, shift = lane_count(lanes), q.element.packing - 1
    require_whole_bytes(q.element, count)
    items, wide = count >> shift, FLOAT32 if dtype == types.none else named_format(dtype)
    zeros, is_regular = vector(wide.dtype, count), isinstance(q[0], RegularArray)
    values = _dequantizer(q, count, wide)

    @inlined
    def aligned(q: DeviceMXArray, index: Index) -> Vector:
        if not _has(q, index):
            return zeros(0)
        elements = access.load(q.data, with_column(index, index[-1] >> shift), items)
        return trimmed(values(q, index, elements), q.data, index[-1], q.shape[-1])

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


@inlined
def _store_scale(q: DeviceMXArray, index: Index, scale: float, length: int) -> None:
    if (index[-1] & length - 1 == 0) & _has(q, index):
        access.store(q.scales, scale_index(q, index), scale)


def _quantizer(q: MXType, count: int, rule: str, distance: int) -> DeviceFunction:
    """Return `elements(q, index, v, seed)`, which also stores the scales that it finds."""
    scheme, name, length, half = q.scheme, q.element.name, q.scheme.length, count // 2
    if count > length:
        of_half = _quantizer(q, half, rule, distance)
        return inlined(
            lambda q, index, v, seed: concat(
                of_half(q, index, v[:half], seed),
                of_half(q, with_column(index, index[-1] + half), v[half:], seed),
            )
        )
    if scheme.rows == 1 and length > WARP * count:
        raise refuse(f"a warp holds a block of {length}, so store() needs {length // WARP} lanes")
    amax_of = amax_finder(1 if scheme.rows > 1 else length // count, distance)
    (scale_for, encode), of_nvfp4 = fp8_steps(q.element), nvfp4_quantizer(q.element)

    def mx(q: DeviceMXArray, index: Index, v: Vector, seed: int | None) -> Vector:
        elements, byte = quantize_block(v, name, rule, distance, seed, index)
        _store_scale(q, index, byte, length)
        return elements

    def nvfp4(q: DeviceMXArray, index: Index, v: Vector, seed: int | None) -> Vector:
        outer = _tensor_scale(q, index) if _has(q, with_column(index, 0)) else np.float32(1)
        codes, byte = of_nvfp4(v, amax_of(v), outer)
        _store_scale(q, index, byte, length)
        return codes

    def fp8(q: DeviceMXArray, index: Index, v: Vector, seed: int | None) -> Vector:
        amax = amax_of(v)
        scale = scale_for(amax)
        _store_scale(q, index, scale, length)
        return encode(v, scale, amax)

    def by_own_scale(q: DeviceMXArray, index: Index, v: Vector, seed: int | None) -> Vector:
        scale = q.scales[scale_index(q, index)] if _has(q, index) else np.float32(1)
        return encode(v, scale, amax_of(v))

    if scheme.block:
        return inlined(fp8 if scheme.rows == 1 else by_own_scale)
    return inlined(mx if scheme.is_mx else nvfp4)


@called_as(signatures.mx_store)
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

    A scale that covers more than a warp holds is used as the array has it. Those are NVFP4's
    `tensor_scale`, and the scales of blocks of 128 x 128.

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
    if not (q.scheme.is_mx or rule == "rceil"):
        raise refuse(f"rounding is {rule!r}, which only the MX formats have")
    require_floats("store", v)
    require_whole_bytes(q.element, v.count)
    shift = q.element.packing - 1
    quantize = _quantizer(q, v.count, rule, constant("spacing", spacing))

    def quantize_and_store(q: DeviceMXArray, index: Index, v: Vector, seed: int | None) -> None:
        place = as_tuple(index)
        elements = quantize(q, place, trimmed(v, q.data, place[-1], q.shape[-1]), seed)
        access.store(q.data, with_column(place, place[-1] >> shift), elements)

    return quantize_and_store


MXType.loader, MXType.storer = staticmethod(load), staticmethod(store)
