"""Combining a value over the threads of a row: part of a warp, a block, or a team of blocks.

The blocks of a team lie along x. On Hopper they are a cluster, and write into each other's shared
memory. Elsewhere, or if they are too many, each posts its value in the workspace and waits for the
others'. The GPU starts blocks in order, and a team is at most half of what it holds at once.
"""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.hints import Combiner
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.shared_memory import element_address
from typing_ext.threads.combining import combine, shared_slots
from typing_ext.threads.faults import faults
from typing_ext.threads.shuffles import shuffle, shuffle_down, shuffle_xor
from typing_ext.threads.tagged import CELL_BYTES, read_tagged, write_tagged

from ..reduce.block import block_reduce, reduce_first
from ..runtime.device.geometry import Team
from ..runtime.operations.tiling import WARP

_LEVELS = 4
MOST_CLUSTERED = 2**_LEVELS
ROUNDS = 6  # A row's threads combine at most so many values, each under its own number.
POST_BYTES = 2 * CELL_BYTES  # A block's value has at most two words.
_MOST_POLLS, _PAUSE_NANOSECONDS, _SLOTS = 2**26, 50, ROUNDS * MOST_CLUSTERED

# A block may write to another only once that has started.
announce_start = ptx("barrier.cluster.arrive.relaxed;", None)
await_starts = ptx("barrier.cluster.wait;", None)
_meet = ptx("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;", None)
_stop = faults("a row operation", {1: "and gave up waiting for another block of its row"})


@specialised
def _send(address: types.Integer, block: types.Integer, value: types.Float) -> DeviceFunction:
    """Write to the same place in the shared memory of another block of the cluster."""
    text = f"{{ .reg .b64 there; mapa.u64 there, $0, $1; st.f{value.bitwidth} [there], $2; }}"
    send = ptx(text, None, np.int64, np.int32, value.name)
    return lambda address, block, value: send(address, block, value)


@inlined
def _in_block(value: float, operation: Combiner[float], posts: int, number: int) -> float:
    """Combine within a block. Short rows share a warp, with a power of two of lanes each."""
    if cuda.blockDim.x > WARP:
        return block_reduce(value, operation)
    distance = 1
    while distance < cuda.blockDim.x:
        value = combine(operation, value, shuffle_xor(value, distance))
        distance *= 2
    return value


@inlined
def _in_cluster(value: float, operation: Combiner[float], posts: int, number: int) -> float:
    own, slots = block_reduce(value, operation), shared_slots(value, _SLOTS)
    first, thread, blocks = number * MOST_CLUSTERED, cuda.threadIdx.x, cuda.gridDim.x
    if thread < blocks:
        _send(element_address(slots, first + cuda.blockIdx.x), thread, own)
    _meet()
    total = slots[first + min(cuda.laneid, blocks - 1)]  # Each warp combines them for itself.
    for level in unroll(_LEVELS):
        above = shuffle_down(total, 1 << level)
        if cuda.laneid + (1 << level) < blocks:
            total = combine(operation, total, above)
    return shuffle(total, 0)


@inlined
def _through_memory(value: float, operation: Combiner[float], posts: int, number: int) -> float:
    own, thread, blocks = block_reduce(value, operation), cuda.threadIdx.x, cuda.gridDim.x
    first, polls = posts + number * blocks * POST_BYTES, 0
    if thread == 0:
        write_tagged(first + cuda.blockIdx.x * POST_BYTES, 1, own)
    while thread < blocks:
        is_posted, value = read_tagged(first + thread * POST_BYTES, value)
        if is_posted:
            break
        if (polls := polls + 1) > _MOST_POLLS:
            _stop(1, 0)
        cuda.nanosleep(_PAUSE_NANOSECONDS)
    return reduce_first(value, operation, blocks)


def across_row(team: Team | None) -> DeviceFunction:
    """Return `combine(value, operation, posts, number)`, which gives all threads the row's total.

    `posts` is the address of the row's zeroed workspace, for a team that meets in memory.
    """
    return {None: _in_block, "cluster": _in_cluster, "memory": _through_memory}[team]
