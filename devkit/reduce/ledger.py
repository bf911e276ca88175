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
from typing_ext.threads.faults import faults
from typing_ext.threads.shuffles import WHOLE_WARP, shuffle
from typing_ext.threads.tagged import CELL_BYTES, read_tagged, write_tagged
from typing_ext.threads.words import word_count

from .grid import block_count
from .warp import block_size, inclusive_scan, thread_rank

_MOST_BLOCKS, _PAUSE_NANOSECONDS = 2**31 - 1, 100
_MOST_POLLS, _MOST_EMULATED_POLLS = 2**26, 2**12
# Twice an odd number steps through every even tag, and a large one keeps tags unlike stray data.
_TAG_STEP, _HALF_OF_THE_TAGS = 0x9E3779BA, 2**30
NO_TROUBLE, _TOO_SMALL, _STRIDED, _TOO_MANY, _MISNUMBERED, _IN_USE, _ABANDONED = range(7)

_stop = faults(
    "grid_scan",
    {
        _TOO_SMALL: "with a workspace that is too small: it needs $0 elements",
        _STRIDED: "with a workspace that is not contiguous",
        _TOO_MANY: f"in a grid of more than {_MOST_BLOCKS} blocks",
        _MISNUMBERED: "with a block number outside the grid",
        _IN_USE: "with a workspace that another call is using or left unfinished, "
        "or with another block's number",
        _ABANDONED: "and gave up waiting for an earlier block, which never made the call, "
        "cannot start until this one ends, or used the workspace for another call",
    },
)


@inlined
def _size_for(total: Data) -> int:
    return 3 + 2 * block_count() * word_count(total)  # One word is spare, for an unaligned start.


@inlined
def stop_at(trouble: int, total: Data) -> None:
    """Stop the kernel if `total_before_block` met any trouble."""
    if trouble != NO_TROUBLE:
        _stop(trouble, _size_for(total))


@inlined
def _check(workspace: DeviceArray, total: Data, block: int) -> int:
    if workspace.size < _size_for(total):
        return _TOO_SMALL
    if workspace.strides[0] != 4:
        return _STRIDED
    if block_count() > _MOST_BLOCKS:
        return _TOO_MANY
    return NO_TROUBLE if 0 <= block < block_count() else _MISNUMBERED


@inlined
def _cell(workspace: DeviceArray, number: int) -> int:
    """Return a cell's address. Only numbers are kept meanwhile, which take half the registers."""
    return ((element_address(workspace, 0) + 4) & -CELL_BYTES) + number * CELL_BYTES


@inlined
def _post(workspace: DeviceArray, like: Data, number: int) -> int:
    return _cell(workspace, 1 + np.int64(np.int32(number)) * word_count(like))


@inlined
def spent_tag(workspace: DeviceArray) -> np.uint32:
    """Give the block's first thread the last launch's tag. Asking early hides the latency.

    Only one thread reads it, since the last block may change it as soon as this one has posted.
    """
    has_cell = (workspace.size >= 3) & (workspace.strides[0] == 4)
    return read_tagged(_cell(workspace, 0), np.uint32(0), has_cell & (thread_rank() == 0))[0]


@inlined
def _tag_after(tag: np.uint32) -> np.uint32:
    """Return the next even tag. Zero is skipped, since it marks a cell with no post."""
    return np.uint32((tag & -2) + _TAG_STEP) or np.uint32(_TAG_STEP)


@inlined
def _close(workspace: DeviceArray, like: Data, tag: np.uint32) -> None:
    """Record that this launch's tag is spent, once every block is known to have read it."""
    write_tagged(_cell(workspace, 0), tag, np.uint32(0))
    # Each launch clears one idle cell, so that no old post lasts until its tag comes round again.
    idle = (tag >> 1) % _HALF_OF_THE_TAGS
    if block_count() * word_count(like) < idle < (workspace.size - 1) >> 1:
        write_tagged(_cell(workspace, idle), 0, np.uint32(0))


@inlined
def _polls() -> range:
    return range(np.int32(_MOST_EMULATED_POLLS if is_emulated() else _MOST_POLLS))


@inlined
def _total_of_members(
    like: Data, operation: Combiner[Data], post: int, count: np.int32, tag: np.uint32
) -> tuple[bool, Data]:
    """Wait for a total at the `post` of each of the first `count` lanes, and combine them.

    The flag says whether they came in time.
    """
    watches = thread_rank() < count
    for _ in _polls():
        found, member = read_tagged(post, like, watches)
        if cuda.all_sync(WHOLE_WARP, (found == tag) | (not watches)):
            return True, shuffle(inclusive_scan(member if watches else like, operation), count - 1)
        cuda.nanosleep(_PAUSE_NANOSECONDS)
    return False, like


@inlined
def _total_of_groups(
    like: Data, operation: Combiner[Data], post: int, watches: bool, tag: np.uint32
) -> tuple[bool, Data]:
    """Wait likewise for the total of all earlier groups. Lane i's `post` lies i + 1 groups back."""
    for _ in _polls():
        found, earlier = read_tagged(post, like, watches)
        running = np.uint32(cuda.ballot_sync(WHOLE_WARP, found == np.uint32(tag | 1)))
        totals = np.uint32(cuda.ballot_sync(WHOLE_WARP, found == tag))
        nearest = np.uint32(running & totals + 1)  # The carry runs over the plain totals.
        if nearest != 0:
            distance = np.int32(31 - cuda.clz(nearest))
            total = shuffle(earlier, distance)
            while distance > 0:
                distance = np.int32(distance - 1)
                total = combine(operation, total, shuffle(earlier, distance))
            return True, total
        cuda.nanosleep(_PAUSE_NANOSECONDS)
    return False, like


@inlined
def total_before_block(
    total: Data, operation: Combiner[Data], workspace: DeviceArray, block: int, spent: np.uint32
) -> tuple[int, Data]:
    """Post this block's total, and return any trouble and the total of all earlier blocks.

    The first block gets its own total back. The threads of the block's first warp make the call,
    all with the same total and number.
    """
    trouble = _check(workspace, total, block)
    if trouble != NO_TROUBLE:
        return trouble, total
    lane, blocks = thread_rank(), np.int32(block_count())
    shift = np.int32(31 - cuda.clz(np.int32(min(block_size(), 32))))
    group, last_place = np.int32(np.int32(block) >> shift), np.int32((1 << shift) - 1)
    place, is_last = np.int32(block & last_place), np.int32(block + 1) == blocks
    ends_group, has_groups = place == last_place, group > 0
    # The groups' posts come first and then the members', so that a warp reads each side by side.
    member = np.int32((blocks >> shift) + block - group)
    own = _post(workspace, total, group if ends_group else member)

    posted = read_tagged(own, np.uint32(0), lane == 0)[0]
    tag = _tag_after(shuffle(spent, 0))
    if lane == 0 and not ends_group:
        write_tagged(own, tag, total)

    before = total
    if place > 0:
        post = _post(workspace, total, member - place + lane)
        came, before = _total_of_members(total, operation, post, place, tag)
        if not came:
            return _ABANDONED, total
        total = combine(operation, before, total)
    if np.uint32(shuffle(posted, 0) & -2) == tag:  # Asking only now hides the load's latency.
        return _IN_USE, total
    if lane == 0 and ends_group:
        write_tagged(own, tag if has_groups else tag | 1, total)
    if has_groups:
        post, watches = _post(workspace, total, group - 1 - lane), lane <= last_place
        came, groups = _total_of_groups(total, operation, post, watches & (lane < group), tag)
        if not came:
            return _ABANDONED, total
        if lane == 0 and ends_group:
            write_tagged(own, tag | 1, combine(operation, groups, total))
        before = combine(operation, groups, before) if place > 0 else groups
    if lane == 0 and is_last:
        _close(workspace, total, tag)
    return NO_TROUBLE, before
