"""Copies by Hopper's tensor memory accelerator. One thread starts each, for a whole tile."""

from typing import Any

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined, specialised
from typing_ext.core.errors import refuse
from typing_ext.core.types import constant, describe, format_of
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.position import index_lanes, moved_by, rank_of
from typing_ext.memory.shared_memory import is_emulated
from typing_ext.tensor_cores.kernel_notes import descriptor_address, with_whole_units
from typing_ext.tensor_cores.tiles import Layout
from typing_ext.vectors.classes import vector

from .barriers import count_on_emulator
from .copies import stored_layout
from .tensor_map import TensorMapType

_INDEX, _LANES = vector(np.int32, 8), 8


def _checked(what: str, tile: Any, map: Any, index: Any) -> tuple[Layout, str, str]:
    """With the instruction's number of axes, and its tensor operand: $2 and then $3 to $10."""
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


@specialised
def tma_load(tile: Any, map: Any, index: Any, barrier: Any, cluster: Any = 1) -> Any:
    """Start filling a tile from the corner `index`, with 0 outside. Its bytes count at `barrier`.

    With `cluster`, it fills the same tile, and counts, in that many blocks.
    """
    layout, opcode, tensor = _checked("tma_load()", tile, map, index)
    blocks, width = constant("cluster", cluster), layout.panel_columns
    spread, mask = (".multicast::cluster", ", mask") if blocks > 1 else ("", "")
    text = (
        f"{{ .reg .b16 mask; mov.b16 mask, {2**blocks - 1:d}; {opcode}.shared::cluster.global"
        f".mbarrier::complete_tx::bytes{spread} [$0], {tensor}, [$1]{mask}; }}"
    )
    start = ptx(text, None, np.uint32, np.uint32, np.uint64, _INDEX)

    def fill(tile: Any, map: Any, index: Any, barrier: int) -> None:
        if is_emulated():
            for chunk in range(tile.rows * tile.columns // _LANES):
                row, column = divmod(chunk * _LANES, tile.columns)
                tile.store(row, column, load(map.array, moved_by(index, row, column), _LANES))
            return count_on_emulator(barrier, 0, -tile.nbytes)
        for column in unroll(0, tile.columns, width):
            corner = index_lanes(moved_by(index, 0, column))
            start(tile.address(0, column), barrier, descriptor_address(map.descriptor), corner)

    return fill


@specialised
def tma_store(map: Any, index: Any, tile: Any) -> Any:
    """Start writing a tile at the corner `index`. What lies outside the array is dropped.

    The hardware writes whole units of 16 bytes. If the array's rows end inside a unit, the bytes
    that follow them in that unit are overwritten too.
    """
    layout, opcode, tensor = _checked("tma_store()", tile, map, index)
    text, width = f"{opcode}.global.shared::cta.bulk_group {tensor}, [$0];", layout.panel_columns
    start = ptx(text, None, np.uint32, np.uint32, np.uint64, _INDEX)
    commit = ptx("cp.async.bulk.commit_group;", None)

    def write(map: Any, index: Any, tile: Any) -> None:
        if is_emulated():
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
    """After a thread writes shared memory that `tma_store` or `wgmma` reads, before the barrier."""
    _fence()


@specialised
def tma_wait(pending: Any = 0) -> Any:
    """Until all but this thread's last `pending` stores have read their tiles."""
    text = f"cp.async.bulk.wait_group.read {constant('pending', pending):d};"
    wait = ptx(text, None, portable=lambda: cuda.threadfence_block())
    return lambda: wait()
