"""How the blocks that share a tile of a balanced product add up their sums, in one launch.

The block with the tile's last steps writes the result. The others come just before it in the grid,
and each of their warps posts its sums and raises a flag. The sums are added in a fixed order.

Nothing clears the workspace first. A raised flag holds a number that depends on its own address,
which other data has by a chance of 2 ** -64, and its reader lowers it again.
"""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.hints import DeviceArray
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.shared_memory import element_address
from typing_ext.threads.shuffles import WHOLE_WARP
from typing_ext.threads.tagged import read_tagged, write_tagged

from .configs import HopperConfig, SwappedConfig
from .hints import Accumulator
from .pieces import Cursor, Piece, Schedule, cut_tile, int32

_FLAG_LANES = 32  # A warp's row of the workspace starts with a cache line for its flag.
_RAISED, _MIXER = 0x9E3779B9, 0x85EBCA6B
MOST_PARTS = 32  # A lane watches each flag.
_fence = ptx("fence.acq_rel.gpu;", None, portable=lambda: cuda.threadfence())


def partials_shape(
    tiles: int, parts: int, config: HopperConfig | SwappedConfig
) -> tuple[int, int, int]:
    """Return the shape of the workspace for so many tiles, each cut in `parts`."""
    sums = config.rows * config.columns // config.warps
    return tiles * (parts - 1) * config.cluster, config.warps, _FLAG_LANES + sums


@inlined
def _flag(partials: DeviceArray, slot: int, warp: int) -> tuple[int, np.uint32]:
    address = element_address(partials, (slot, warp, 0))
    return address, np.uint32(np.uint32(address) * _MIXER)


@inlined
def _is_low(address: int, mark: np.uint32, is_wanted: bool) -> bool:
    return read_tagged(address, mark, is_wanted) != (_RAISED, mark)


@functools.cache
def settler(cluster: int, is_balanced: bool) -> DeviceFunction:
    """Return the function that posts or gathers a warp's sums, and says whether they are final."""
    if not is_balanced:
        return inlined(lambda sums, partials, plan, piece, cursor, warp: True)

    @inlined
    def place(slot: int, warp: int, fragment: int) -> tuple[int, int, int]:
        return slot, warp, _FLAG_LANES + 4 * (32 * fragment + cuda.laneid)

    @inlined
    def settle(
        sums: Accumulator,
        partials: DeviceArray,
        plan: Schedule,
        piece: Piece,
        cursor: Cursor,
        warp: int,
    ) -> bool:
        # The cursor is a round ahead of the piece. A tile's last part needs no slot.
        work = int32(cursor[0] - cuda.gridDim.x // cluster)
        slot = int32(
            (work - plan.whole - cut_tile(plan, work)) * cluster + cuda.blockIdx.x % cluster
        )
        if piece.first + piece.steps < plan.steps:
            for j in unroll(sums.columns // 8):
                store(partials, place(slot, warp, j), sums[0, j])
            _fence()
            cuda.syncwarp()
            if cuda.laneid == 0:
                address, mark = _flag(partials, slot, warp)
                write_tagged(address, _RAISED, mark)
            return False
        if piece.first:
            watches = 0 < cuda.laneid < plan.parts
            address, mark = _flag(partials, slot - cluster * cuda.laneid, warp)
            while cuda.any_sync(WHOLE_WARP, watches & _is_low(address, mark, watches)):
                cuda.nanosleep(20)
            if watches:
                write_tagged(address, 0, np.uint32(0))
            cuda.syncwarp()
            _fence()
            for other in range(1, plan.parts):
                for j in unroll(sums.columns // 8):
                    sums[0, j] += load(partials, place(slot - cluster * other, warp, j), 4)
        return True

    return settle
