"""Across a block of any size and shape. Every thread of it must make the call.

Each function ends past a barrier that lets the next call reuse its shared memory.
"""

from typing import Any

from numba import cuda

from typing_ext.codegen.define import inlined, specialised
from typing_ext.compat import types
from typing_ext.language.unroll import unroll
from typing_ext.threads.combining import accumulator, cast_like, combine, shared_slots

from .warp import (
    block_size,
    exclusive_from,
    inclusive_scan,
    reduce_into_first_lane,
    thread_rank,
)

_MOST_WARPS, _SLOTS = 32, 33


@inlined
def _fold(slots: Any, operation: Any, threads: int) -> Any:
    """Over the warps of the first `threads`."""
    total = slots[0]
    if threads == 256:  # The usual block sizes get straight code, whose loads merge.
        for slot in unroll(1, 8):
            total = combine(operation, total, slots[slot])
        return total
    if threads == 128:
        for slot in unroll(1, 4):
            total = combine(operation, total, slots[slot])
        return total
    warp = 1
    while 32 * warp < threads:
        total = combine(operation, total, slots[warp])
        warp += 1
    return total


@inlined
def reduce_first(value: Any, operation: Any, threads: int) -> Any:
    """Over the first `threads` of the block."""
    rank, slots = thread_rank(), shared_slots(value, _SLOTS)
    total = reduce_into_first_lane(value, operation, threads)
    if rank & 31 == 0:
        slots[rank >> 5] = total
    cuda.syncthreads()
    if rank == 0:
        slots[_MOST_WARPS] = _fold(slots, operation, threads)
    cuda.syncthreads()
    return slots[_MOST_WARPS]


@inlined
def block_reduce(value: Any, operation: Any) -> Any:
    """The values of a block's threads, combined by `operation(a, b)`. Every thread gets it."""
    return reduce_first(accumulator(value), operation, block_size())


@inlined
def _scan_warps(value: Any, operation: Any) -> Any:
    """The inclusive scan within the warp, and the total of the warps before, if there are any."""
    inclusive = inclusive_scan(accumulator(value), operation)
    rank, slots = thread_rank(), shared_slots(inclusive, _MOST_WARPS)
    if rank & 31 == 31 or rank == block_size() - 1:
        slots[rank >> 5] = inclusive
    cuda.syncthreads()
    before = _fold(slots, operation, rank & -32)
    cuda.syncthreads()
    return inclusive, before


@specialised
def block_scan(value: Any, operation: Any, initial: Any = None) -> Any:
    """The values up to this thread's, combined. With `initial`: that, then those before it."""

    def inclusive(value: Any, operation: Any) -> Any:
        own, before = _scan_warps(value, operation)
        return combine(operation, before, own) if thread_rank() >= 32 else own

    def exclusive(value: Any, operation: Any, initial: Any) -> Any:
        own, before = _scan_warps(value, operation)
        start = cast_like(initial, own)
        start = combine(operation, start, before) if thread_rank() >= 32 else start
        return exclusive_from(own, operation, start)

    return inclusive if initial == types.none else exclusive
