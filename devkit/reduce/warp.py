"""Reductions and scans across the threads of a warp. A block's last warp may be short."""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.hints import Combiner, Data
from typing_ext.language.unroll import unroll
from typing_ext.threads.combining import accumulator, as_total, cast_like, combine
from typing_ext.threads.shuffles import shuffle, shuffle_down, shuffle_up


@inlined
def thread_rank() -> np.int32:
    """Return this thread's number in its block, with x counting fastest."""
    place, size = cuda.threadIdx, cuda.blockDim
    return np.int32(place.x + size.x * (place.y + size.y * place.z))


@inlined
def block_size() -> np.int32:
    return np.int32(cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z)


@inlined
def reduce_into_first_lane(total: Data, operation: Combiner[Data], threads: int) -> Data:
    """Give lane 0 the total of this warp's share of the block's first `threads` threads."""
    if threads & 31 == 0:  # Lanes that read past the end go wrong, and none feeds the first.
        for level in unroll(5):
            total = combine(operation, total, shuffle_down(total, 1 << level))
    else:
        for level in unroll(5):
            above = shuffle_down(total, 1 << level)
            if thread_rank() + (1 << level) < threads:
                total = combine(operation, total, above)
    return total


@inlined
def warp_reduce(value: Data, operation: Combiner[Data]) -> Data:
    """Combine the values of a warp's threads. Every thread of the warp must make the call.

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
        count = dk.warp_reduce(x[i] > 0, operator.add)
    """
    partial = reduce_into_first_lane(accumulator(value, operation), operation, block_size())
    return as_total(shuffle(partial, 0), operation)


@inlined
def inclusive_scan(value: Data, operation: Combiner[Data]) -> Data:
    """Return the warp's values up to and with this thread's, combined as accumulators."""
    total = accumulator(value, operation)
    for level in unroll(5):
        below = shuffle_up(total, 1 << level)
        if thread_rank() & 31 >= 1 << level:
            total = combine(operation, below, total)
    return total


@inlined
def exclusive_from(inclusive: Data, operation: Combiner[Data], before_warp: Data) -> Data:
    """Turn an inclusive scan into the exclusive one that starts at `before_warp`."""
    below = shuffle_up(inclusive, 1)
    return combine(operation, before_warp, below) if thread_rank() & 31 else before_warp


@specialised
def warp_scan(
    value: types.Type, operation: types.Type, initial: types.Type = None
) -> DeviceFunction:
    """Give each thread of a warp the running total. Every thread must make the call.

    Args:
        value: A number, a vector, or a tuple of them.
        operation: An associative function of two values, such as `operator.add` or `max`.
        initial: The start of an exclusive scan. Without it the scan is inclusive.

    Returns:
        The values up to and with this thread's, combined, or else `initial` combined with those
        before it. The type is that of `warp_reduce`.

    Raises:
        KernelTypeError: The operation does not take two such values and return one.

    Example:
        slot = dk.warp_scan(x[i] > 0, operator.add, 0)
    """
    if initial == types.none:
        return lambda value, operation: as_total(inclusive_scan(value, operation), operation)

    def exclusive(value: Data, operation: Combiner[Data], initial: Data) -> Data:
        inclusive = inclusive_scan(value, operation)
        start = cast_like(initial, as_total(inclusive, operation))
        return exclusive_from(inclusive, operation, start)

    return exclusive
