"""Reductions and scans across a block of any size and shape.

Each function ends past a barrier that lets the next call reuse its shared memory.
"""

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.hints import Combiner, Data, DeviceArray
from typing_ext.core.signatures import called_as
from typing_ext.language.unroll import unroll
from typing_ext.threads.combining import accumulator, as_total, cast_like, combine, shared_slots

from .. import signatures
from .warp import (
    block_size,
    exclusive_from,
    inclusive_scan,
    reduce_into_first_lane,
    thread_rank,
)

_MOST_WARPS, _SLOTS = 32, 33


@inlined
def _fold(slots: DeviceArray, operation: Combiner[Data], threads: int) -> Data:
    """Combine the totals of the warps that hold the block's first `threads` threads."""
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
def reduce_first(value: Data, operation: Combiner[Data], threads: int) -> Data:
    """Give every thread the total of the block's first `threads` threads, in the value's type."""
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
def block_reduce(value: Data, operation: Combiner[Data]) -> Data:
    """Combine the values of a block's threads. Every thread of the block must make the call.

    Args:
        value: A number, a vector, or a tuple of them.
        operation: An associative function of two values, such as `operator.add` or `max`.

    Returns:
        The total, in every thread. `operator.add` and `operator.mul` give int64 for booleans and
        for integers of under 64 bits, and a narrow float scalar gives float32. Any other total has
        the value's type.

    Raises:
        KernelTypeError: The operation does not take two such values and return one.

    Example:
        largest = dk.block_reduce(x[i], max)
    """
    return as_total(reduce_first(accumulator(value, operation), operation, block_size()), operation)


@inlined
def _scan_warps(value: Data, operation: Combiner[Data]) -> tuple[Data, Data]:
    """Return the inclusive scan within the warp, and the total of any warps before it."""
    inclusive = inclusive_scan(value, operation)
    rank, slots = thread_rank(), shared_slots(inclusive, _MOST_WARPS)
    if rank & 31 == 31 or rank == block_size() - 1:
        slots[rank >> 5] = inclusive
    cuda.syncthreads()
    before = _fold(slots, operation, rank & -32)
    cuda.syncthreads()
    return inclusive, before


@called_as(signatures.block_scan)
@specialised
def block_scan(
    value: types.Type, operation: types.Type, initial: types.Type = None
) -> DeviceFunction:
    """Give each thread of a block the running total. Every thread must make the call.

    Args:
        value: A number, a vector, or a tuple of them.
        operation: An associative function of two values, such as `operator.add` or `max`.
        initial: The start of an exclusive scan. Without it the scan is inclusive.

    Returns:
        The values up to and with this thread's, combined, or else `initial` combined with those
        before it. The type is that of `block_reduce`.

    Raises:
        KernelTypeError: The operation does not take two such values and return one.

    Example:
        slot = dk.block_scan(x[i] > 0, operator.add, 0)
    """

    def inclusive(value: Data, operation: Combiner[Data]) -> Data:
        own, before = _scan_warps(value, operation)
        return as_total(combine(operation, before, own) if thread_rank() >= 32 else own, operation)

    def exclusive(value: Data, operation: Combiner[Data], initial: Data) -> Data:
        own, before = _scan_warps(value, operation)
        start = cast_like(initial, as_total(own, operation))
        start = combine(operation, start, before) if thread_rank() >= 32 else start
        return exclusive_from(own, operation, start)

    return inclusive if initial == types.none else exclusive
