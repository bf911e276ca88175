"""Filling a shared tile with cp.async."""

import math

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.hints import DeviceArray, Index
from typing_ext.core.signatures import called_as
from typing_ext.core.types import constant, format_of
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load
from typing_ext.memory.position import contains, moved_by, rank_of
from typing_ext.memory.regular import RegularArray
from typing_ext.memory.shared_memory import copy_chunk, copy_chunk_if, element_address
from typing_ext.tensor_cores import signatures
from typing_ext.tensor_cores.hints import Tile
from typing_ext.tensor_cores.tiles import Layout, layout_of

from ..reduce.warp import block_size, thread_rank


def stored_layout(what: str, tile: types.Type, index: types.Type) -> Layout:
    """Return the layout of a tile that the function `what` copies whole, or refuse the call."""
    layout = layout_of(what, tile)
    if layout.is_transposed or rank_of("index", index) < 2:
        raise refuse(f"{what} takes a tile that is not transposed, and a row and column")
    return layout


def _unrolled(layout: Layout, threads: int) -> DeviceFunction:
    """Return the copy from an array whose chunks are aligned, and wholly inside or outside it."""
    lanes = WIDEST_ACCESS // (size := layout.format.dtype.itemsize)
    chunks = layout.columns // lanes
    across = math.gcd(chunks, threads)
    down, rows, columns = threads // across, layout.rows, layout.columns

    def copy(tile: Tile, array: DeviceArray, index: Index) -> None:
        thread = np.uint32(thread_rank()) % np.uint32(threads)
        row, column = thread // np.uint32(across), thread % np.uint32(across) * lanes
        first, stride = element_address(array, moved_by(index, row, column)), array.strides[-2]
        height = np.int32(array.shape[-2] - index[-2] - row)
        width = np.int32(array.shape[-1] - index[-1] - column)
        for i in unroll(0, rows, down):
            for j in unroll(0, columns, across * lanes):
                source, is_inside = first + i * stride + j * size, (i < height) & (j < width)
                if rows % down == 0 or row + i < rows:
                    copy_chunk_if(tile.address(row + i, column + j), source, is_inside)

    return copy


@called_as(signatures.copy_async)
@specialised
def copy_async(
    tile: types.Type, array: types.Type, index: types.Type, threads: types.Type = None
) -> DeviceFunction:
    """Start filling a tile from a part of an array, with all the block's threads.

    Elements convert to the tile's type, and those outside the array are 0. Follow it with
    `commit_copies`, `wait_copies` and a `cuda.syncthreads()`.

    Args:
        tile: The tile to fill, which is not transposed.
        array: An array or an `MXArray`.
        index: The corner in the array, with an index for each axis. The last two are the row and
            the column.
        threads: The block's size as a constant, which lets the copies be unrolled.

    Raises:
        KernelTypeError: If the tile is transposed, or the index lacks a row and a column.

    Example:
        >>> tile.copy_async(t, a, (row, k))
        >>> tile.commit_copies()
    """
    layout = stored_layout("copy_async()", tile, index)
    rows, columns, size = layout.rows, layout.columns, layout.format.dtype.itemsize
    lanes = max(2, WIDEST_ACCESS // size)
    chunks = columns // lanes

    @inlined
    def through_registers(tile: Tile, array: DeviceArray, index: Index) -> None:
        chunk = thread_rank()
        while chunk < rows * chunks:
            row, column = chunk // chunks, chunk % chunks * lanes
            tile.store(row, column, load(array, moved_by(index, row, column), lanes))
            chunk += block_size()

    def directly(tile: Tile, array: DeviceArray, index: Index) -> None:
        start, stride = element_address(array, index), array.strides[-2]
        is_whole = contains(array.shape, index) & contains(
            array.shape, moved_by(index, rows - 1, columns - 1)
        )
        is_aligned = ((start | stride) % WIDEST_ACCESS == 0) & (array.strides[-1] == size)
        if not (is_whole & is_aligned & (block_size() % chunks == 0)):
            return through_registers(tile, array, index)
        row, column = thread_rank() // chunks, thread_rank() % chunks * lanes
        source, step = start + row * stride + column * size, block_size() // chunks
        while row < rows:
            copy_chunk(tile.address(row, column), source)
            row, source = row + step, source + step * stride

    is_same = isinstance(array, types.Array) and format_of(array.dtype) is layout.format
    if is_same and isinstance(array, RegularArray) and threads != types.none:
        return _unrolled(layout, constant("threads", threads))
    return directly if is_same and lanes * size == WIDEST_ACCESS else through_registers.py_func


def _nothing() -> None:
    pass


_commit = ptx("cp.async.commit_group;", None, portable=_nothing, cc=(8, 0))


@inlined
def commit_copies() -> None:
    """Close a group of the copies that this thread has started with `copy_async`.

    Example:
        >>> tile.copy_async(t, a, (row, k))
        >>> tile.commit_copies()
    """
    _commit()


@called_as(signatures.wait)
@specialised
def wait_copies(pending: types.Type = 0) -> DeviceFunction:
    """Wait for this thread's groups of copies. A barrier must follow to see other threads'.

    Args:
        pending: The constant number of the latest groups that may still be running.

    Raises:
        KernelTypeError: If `pending` is not constant.

    Example:
        >>> tile.wait_copies(1)
        >>> cuda.syncthreads()
    """
    text = f"cp.async.wait_group {constant('pending', pending):d};"
    wait = ptx(text, None, portable=_nothing, cc=(8, 0))
    return lambda: wait()
