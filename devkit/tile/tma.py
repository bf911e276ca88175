"""Copies by Hopper's tensor memory accelerator. One thread starts each, for a whole tile."""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.hints import Index
from typing_ext.core.signatures import called_as
from typing_ext.core.types import constant, describe, format_of
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.position import index_lanes, moved_by, rank_of
from typing_ext.memory.shared_memory import is_emulated
from typing_ext.tensor_cores import signatures
from typing_ext.tensor_cores.hints import DeviceTensorMap, SharedAddress, Tile
from typing_ext.tensor_cores.kernel_notes import descriptor_address, with_whole_units
from typing_ext.tensor_cores.tiles import Layout
from typing_ext.vectors.classes import vector

from .barriers import count_on_emulator
from .copies import stored_layout
from .refusals import check_box
from .tensor_map import TensorMapType, box_rows

_INDEX, _LANES = vector(np.int32, 8), 8
_OPERANDS = np.uint32, np.uint32, np.uint64, _INDEX  # a tile, a barrier, a descriptor and a corner
_MOST_BLOCKS = 16  # A multicast has a mask of this many bits.


def _checked(
    what: str, tile: types.Type, map: types.Type, index: types.Type
) -> tuple[Layout, str, str]:
    """Return the tile's layout, the opcode, and the tensor operand, which uses $2 to $10."""
    layout = stored_layout(what, tile, index)
    if not isinstance(map, TensorMapType):
        raise refuse(f"{what} takes a TensorMap, not {describe(map)}")
    descriptor, array = map
    if (descriptor.rows, format_of(array.dtype)) != (layout.rows, layout.format):
        raise refuse(f"{what} got a {tile}, and a map for {descriptor.rows} rows of {array.dtype}")
    if rank_of("index", index) != array.ndim:
        raise refuse(f"{what} needs {array.ndim} indices for this map, not {rank_of('', index)}")
    coordinates = ", ".join(f"${3 + axis}" for axis in reversed(range(array.ndim)))
    return layout, f"cp.async.bulk.tensor.{array.ndim}d", f"[$2, {{{coordinates}}}]"


def _load_instruction(opcode: str, tensor: str, blocks: int) -> DeviceFunction:
    spread, mask = (".multicast::cluster", ", mask") if blocks > 1 else ("", "")
    text = (
        f"{{ .reg .b16 mask; mov.b16 mask, {2**blocks - 1:d}; {opcode}.shared::cluster.global"
        f".mbarrier::complete_tx::bytes{spread} [$0], {tensor}, [$1]{mask}; }}"
    )
    to_cluster = ptx(text, None, *_OPERANDS)
    if blocks > 1:
        return to_cluster
    # ptxas objects to a cluster's address on sm_120, and Hopper's first PTX has no other kind.
    return ptx(
        text.replace("shared::cluster", "shared::cta"),
        None,
        *_OPERANDS,
        portable=lambda tile, barrier, map, corner: to_cluster(tile, barrier, map, corner),
        cc=(10, 0),
    )


@called_as(signatures.tma_load)
@specialised
def tma_load(
    tile: types.Type,
    map: types.Type,
    index: types.Type,
    barrier: types.Type,
    cluster: types.Type = 1,
) -> DeviceFunction:
    """Start filling a tile from a part of an array, in one thread. Elements outside are 0.

    Args:
        tile: The tile to fill, with the map's rows and type.
        map: A `TensorMap`.
        index: The corner in the array, with an index for each axis. The last two are the row and
            the column. The column lies on a multiple of 16 bytes.
        barrier: The barrier at which the tile's bytes count as they arrive.
        cluster: The constant number of blocks in which the same tile is filled, and counted.

    Raises:
        KernelTypeError: If the tile is transposed, or the tile or the index does not match the map.
        EmulatorError: On the emulator, for a corner or a tile's offset that the hardware refuses.

    Example:
        >>> tile.barrier_expect(arrived, t.nbytes)
        >>> tile.tma_load(t, map, (row, k), arrived)
    """
    layout, opcode, tensor = _checked("tma_load()", tile, map, index)
    blocks, width = constant("cluster", cluster), layout.panel_columns
    if not 1 <= blocks <= _MOST_BLOCKS:
        raise refuse(f"tma_load() fills a tile in 1 to {_MOST_BLOCKS} blocks, not {blocks}")
    start = _load_instruction(opcode, tensor, blocks)

    def fill(tile: Tile, map: DeviceTensorMap, index: Index, barrier: SharedAddress) -> None:
        if is_emulated():
            check_box(tile, index, False)
            for chunk in range(box_rows(map) * tile.columns // _LANES):
                row, column = divmod(chunk * _LANES, tile.columns)
                tile.store(row, column, load(map.array, moved_by(index, row, column), _LANES))
            return count_on_emulator(barrier, 0, -tile.nbytes // tile.rows * box_rows(map))
        for column in unroll(0, tile.columns, width):
            corner = index_lanes(moved_by(index, 0, column))
            start(tile.address(0, column), barrier, descriptor_address(map.descriptor), corner)

    return fill


@called_as(signatures.tma_store)
@specialised
def tma_store(map: types.Type, index: types.Type, tile: types.Type) -> DeviceFunction:
    """Start writing a tile to a part of an array, in one thread. Elements outside are dropped.

    The hardware writes whole units of 16 bytes. If the array's rows end inside a unit, the bytes
    that follow them in that unit are overwritten too.

    Args:
        map: A `TensorMap`.
        index: The corner in the array, with an index for each axis. The last two are the row and
            the column. The column lies on a multiple of 16 bytes. No index is negative.
        tile: The tile to write, with the map's rows and type.

    Raises:
        KernelTypeError: If the tile is transposed, or the tile or the index does not match the map.
        EmulatorError: On the emulator, for a corner or a tile's offset that the hardware refuses.

    Example:
        >>> tile.tma_store(map, (row, column), t)
        >>> tile.tma_wait()
    """
    layout, opcode, tensor = _checked("tma_store()", tile, map, index)
    text, width = f"{opcode}.global.shared::cta.bulk_group {tensor}, [$0];", layout.panel_columns
    start = ptx(text, None, *_OPERANDS)
    commit = ptx("cp.async.bulk.commit_group;", None)

    def write(map: DeviceTensorMap, index: Index, tile: Tile) -> None:
        if is_emulated():
            check_box(tile, index, True)
            for chunk in range(tile.rows * tile.columns // _LANES):
                row, column = divmod(chunk * _LANES, tile.columns)
                v = tile.load(row, column, _LANES)
                store(with_whole_units(map.array), moved_by(index, row, column), v)
            return
        for column in unroll(0, tile.columns, width):
            corner = index_lanes(moved_by(index, 0, column))
            start(tile.address(0, column), 0, descriptor_address(map.descriptor), corner)
        commit()

    return write


_fence = ptx("fence.proxy.async.shared::cta;", None, portable=lambda: cuda.threadfence_block())


@inlined
def tma_fence() -> None:
    """Make this thread's writes to shared memory visible to `tma_store` and `wgmma`.

    Call it after the writes, and before the barrier that follows them.

    Example:
        >>> tile.tma_fence()
        >>> cuda.syncthreads()
    """
    _fence()


@called_as(signatures.wait)
@specialised
def tma_wait(pending: types.Type = 0) -> DeviceFunction:
    """Wait until this thread's `tma_store`s have read their tiles, which may then be written.

    Args:
        pending: The constant number of the latest stores that may still be reading.

    Raises:
        KernelTypeError: If `pending` is not constant.

    Example:
        >>> tile.tma_store(map, (row, column), t)
        >>> tile.tma_wait()
    """
    text = f"cp.async.bulk.wait_group.read {constant('pending', pending):d};"
    wait = ptx(text, None, portable=lambda: cuda.threadfence_block())
    return lambda: wait()
