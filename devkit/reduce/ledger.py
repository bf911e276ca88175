"""The workspace of a grid's scan, through which each block learns the total of those before it.

Consecutive blocks form *groups*, each of as many blocks as one warp can read at once. A block
posts its own total, except that a group's last block posts the group's total and later replaces
it with the running total of all the groups so far. A block then needs the totals of the earlier
members of its group, the nearest running total, and the totals of the groups in between. It adds
those groups one at a time, as their own blocks would, so timing does not change how floats round.

Nothing is cleared between launches. The first cell holds the tag of the last launch, and a post
counts only if it has the next tag. Totals have an even tag, and running totals the odd one after.
"""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.core.hints import Combiner, Data, DeviceArray
from typing_ext.memory.shared_memory import element_address, is_emulated
from typing_ext.threads.combining import combine
from typing_ext.threads.faults import fault
from typing_ext.threads.shuffles import WHOLE_WARP, shuffle
from typing_ext.threads.tagged import CELL_BYTES, read_tagged, write_tagged
from typing_ext.threads.words import word_count

from .grid import block_count
from .warp import block_size, inclusive_scan, thread_rank

_PAUSE_NANOSECONDS = 100
_MOST_POLLS, _MOST_EMULATED_POLLS = 2**26, 2**12
# Twice an odd number steps through every even tag, and a large one keeps tags unlike stray data.
_TAG_STEP, _HALF_OF_THE_TAGS = 0x9E3779BA, 2**30

_too_small = fault("grid_scan", "with a workspace that is too small", "it needs $0 elements")
_strided = fault("grid_scan", "with a workspace that is not contiguous", "its stride is $0 bytes")
_in_use = fault(
    "grid_scan",
    "with a workspace that another call is using or left unfinished, or a repeated block number",
    "each of the calls that overlap needs a zeroed one for its $0 blocks",
)
_abandoned = fault(
    "grid_scan",
    "and an earlier block never made the call, or cannot start until this one ends",
    "it looked $0 times",
)
_misnumbered = fault("grid_scan", "with a block number outside the grid", "block is $0")


@inlined
def _cells_of(workspace: DeviceArray, needed: int) -> tuple[int, int]:
    """Check that there are `needed` cells. Return the address of the first, and their number."""
    if workspace.size < 2 * needed + 1:  # One word is spare, for a start that is not aligned.
        _too_small(2 * needed + 1)
    if workspace.strides[0] != 4:
        _strided(workspace.strides[0])
    return (element_address(workspace, 0) + 4) & -CELL_BYTES, (workspace.size - 1) >> 1


@inlined
def _tag_after(tag: np.uint32) -> np.uint32:
    """Return the next even tag. Zero is skipped, since it marks a cell with no post."""
    return np.uint32((tag & -2) + _TAG_STEP) or np.uint32(_TAG_STEP)


@inlined
def _close(cells: int, used: int, capacity: int, tag: np.uint32) -> None:
    """Record that this launch's tag is spent, once every block is known to have read it."""
    write_tagged(cells, tag, np.uint32(0))
    # Each launch clears one idle cell, so that no old post lasts until its tag comes round again.
    idle = (tag >> 1) % _HALF_OF_THE_TAGS
    if used <= idle < capacity:
        write_tagged(cells + idle * CELL_BYTES, 0, np.uint32(0))


@inlined
def _pause(polls: int) -> None:
    if polls == (_MOST_EMULATED_POLLS if is_emulated() else _MOST_POLLS):
        _abandoned(polls)
    cuda.nanosleep(_PAUSE_NANOSECONDS)


@inlined
def total_before_block(
    total: Data, operation: Combiner[Data], workspace: DeviceArray, block: int
) -> Data:
    """Post this block's total, and return that of all earlier blocks. The first gets its own.

    The threads of the block's first warp make the call, all with the same total and number.
    """
    lane, blocks = thread_rank(), block_count()
    if not 0 <= block < blocks:
        _misnumbered(block)
    used, post_bytes = 1 + blocks * word_count(total), word_count(total) * CELL_BYTES
    cells, capacity = _cells_of(workspace, used)
    shift = 31 - cuda.clz(np.int32(min(block_size(), 32)))
    group, place = block >> shift, np.int32(block & ((1 << shift) - 1))
    ends_group = place + 1 == 1 << shift

    # The groups' posts come first and then the members', so that a warp reads each side by side.
    group_post = cells + CELL_BYTES + group * post_bytes
    first_member = cells + CELL_BYTES + ((blocks >> shift) + block - place - group) * post_bytes
    own = group_post if ends_group else first_member + place * post_bytes
    # One lane reads the tag, since the last block may change it as soon as this one has posted.
    tag = _tag_after(shuffle(read_tagged(cells, np.uint32(0), lane == 0)[0], 0))
    own_tag = read_tagged(own, np.uint32(0), lane == 0)[0]
    running_tag, later_tag = np.uint32(tag + 1), _tag_after(tag)
    if lane == 0 and not ends_group:
        write_tagged(own, tag, total)

    # Lane i watches member i of this group, and the group that lies i + 1 before this one.
    watches_group = lane < min(group, 1 << shift)
    needs_member, needs_group, has_members = lane < place, watches_group, False
    member, earlier, earlier_tag = total, total, np.uint32(0)
    before, group_total, nearest, polls = total, total, np.int32(0), 0
    while True:
        of_member = read_tagged(first_member + lane * post_bytes, total, needs_member)
        of_group = read_tagged(group_post - (lane + 1) * post_bytes, total, needs_group)
        if (
            (own_tag >> 1 == tag >> 1)
            | (of_member[0] == later_tag)
            | (of_group[0] >> 1 == later_tag >> 1)
        ):
            _in_use(blocks)
        if of_member[0] == tag:
            member, needs_member = of_member[1], False
        if of_group[0] >> 1 == tag >> 1:
            earlier_tag, earlier = of_group
        if not has_members and not cuda.any_sync(WHOLE_WARP, needs_member):
            has_members = True
            if place > 0:
                before = shuffle(inclusive_scan(member, operation), place - 1)
                group_total = combine(operation, before, total)
            if lane == 0 and ends_group:
                write_tagged(own, tag if group > 0 else running_tag, group_total)
        running = np.uint32(cuda.ballot_sync(WHOLE_WARP, earlier_tag == running_tag))
        nearest = np.int32(cuda.ffs(running) - 1)
        needs_group = watches_group & ((running == 0) | ((lane < nearest) & (earlier_tag == 0)))
        if has_members and not cuda.any_sync(WHOLE_WARP, needs_group):
            break
        polls += 1
        _pause(polls)

    if group > 0:
        groups_before = shuffle(earlier, nearest)
        while nearest > 0:
            nearest = np.int32(nearest - 1)
            groups_before = combine(operation, groups_before, shuffle(earlier, nearest))
        if lane == 0 and ends_group:
            write_tagged(own, running_tag, combine(operation, groups_before, group_total))
        before = combine(operation, groups_before, before) if place > 0 else groups_before
    if lane == 0 and block == blocks - 1:
        _close(cells, used, capacity, tag)
    return before
