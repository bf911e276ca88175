"""Reductions and scans across the threads of a warp. A block's last warp may be short."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.hints import Combiner, Data
from typing_ext.core.signatures import called_as
from typing_ext.core.types import constant
from typing_ext.language.unroll import unroll
from typing_ext.threads.combining import accumulator, as_total, cast_like, combine
from typing_ext.threads.shuffles import in_groups_of

from .. import signatures


@inlined
def thread_rank() -> np.int32:
    """Return this thread's number in its block, with x counting fastest."""
    place, size = cuda.threadIdx, cuda.blockDim
    return np.int32(place.x + size.x * (place.y + size.y * place.z))


@inlined
def block_size() -> np.int32:
    return np.int32(cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z)


class _Steps(NamedTuple):
    """The device functions that reduce and scan groups of one width."""

    reduce_into_first_lane: DeviceFunction
    from_first_lane: DeviceFunction
    inclusive_scan: DeviceFunction
    exclusive_from: DeviceFunction


@functools.cache
def _steps(width: int) -> _Steps:
    levels, last, ones = width.bit_length() - 1, width - 1, 2**width - 1
    shuffle, shuffle_up, shuffle_down = (
        in_groups_of(width, name) for name in ("shuffle", "shuffle_up", "shuffle_down")
    )

    # A shuffle names only its own group, so that groups may take different branches.
    @inlined
    def first_lane() -> int:
        return thread_rank() & (32 - width)

    @inlined
    def reduce_into_first_lane(total: Data, operation: Combiner[Data], threads: int) -> Data:
        """Give a group's first lane the total of its share of the block's first `threads`."""
        group = ones << first_lane()
        if threads & last == 0:  # Lanes that read past the end go wrong, and none feeds the first.
            for level in unroll(levels):
                total = combine(operation, total, shuffle_down(total, 1 << level, group))
        else:
            for level in unroll(levels):
                above = shuffle_down(total, 1 << level, group)
                if thread_rank() + (1 << level) < threads:
                    total = combine(operation, total, above)
        return total

    @inlined
    def from_first_lane(value: Data) -> Data:
        return shuffle(value, 0, ones << first_lane())

    @inlined
    def inclusive_scan(value: Data, operation: Combiner[Data]) -> Data:
        """Return the group's values up to and with this thread's, combined as accumulators."""
        total = accumulator(value, operation)
        for level in unroll(levels):
            below = shuffle_up(total, 1 << level, ones << first_lane())
            if thread_rank() & last >= 1 << level:
                total = combine(operation, below, total)
        return total

    @inlined
    def exclusive_from(inclusive: Data, operation: Combiner[Data], start: Data) -> Data:
        """Turn a group's inclusive scan into the exclusive one that begins with `start`."""
        below = shuffle_up(inclusive, 1, ones << first_lane())
        return combine(operation, start, below) if thread_rank() & last else start

    return _Steps(reduce_into_first_lane, from_first_lane, inclusive_scan, exclusive_from)


reduce_into_first_lane, _, inclusive_scan, exclusive_from = _steps(32)


def _steps_for(width: types.Type) -> _Steps:
    """Check a user's `width`, and return the functions for it."""
    lanes = constant("width", width)
    if not isinstance(width, types.IntegerLiteral) or lanes not in (1, 2, 4, 8, 16, 32):
        raise refuse(f"width must be 1, 2, 4, 8, 16 or 32, not {lanes!r}")
    return _steps(lanes)


@called_as(signatures.warp_reduce)
@specialised
def warp_reduce(value: types.Type, operation: types.Type, width: types.Type = 32) -> DeviceFunction:
    """Combine the values of a warp's threads. Every thread of the warp must make the call.

    Args:
        value: A number, a vector, or a tuple of them.
        operation: An associative function of two values, such as `operator.add` or `max`.
        width: A constant power of two. Each run of this many lanes acts as a warp of its own.

    Returns:
        The total, in every thread. `operator.add` and `operator.mul` give int64 for booleans and
        for integers of under 64 bits, and a narrow float scalar gives float32. Any other total has
        the value's type.

    Raises:
        KernelTypeError: The operation does not take two such values and return one, or `width`
            is not a constant power of two up to 32.

    Example:
        count = dk.warp_reduce(x[i] > 0, operator.add)
    """
    reduce_into_first_lane, from_first_lane, _, _ = _steps_for(width)

    def reduce(value: Data, operation: Combiner[Data]) -> Data:
        partial = reduce_into_first_lane(accumulator(value, operation), operation, block_size())
        return as_total(from_first_lane(partial), operation)

    return reduce


@called_as(signatures.warp_scan)
@specialised
def warp_scan(
    value: types.Type, operation: types.Type, initial: types.Type = None, width: types.Type = 32
) -> DeviceFunction:
    """Give each thread of a warp the running total. Every thread must make the call.

    Args:
        value: A number, a vector, or a tuple of them.
        operation: An associative function of two values, such as `operator.add` or `max`.
        initial: The start of an exclusive scan. Without it the scan is inclusive.
        width: A constant power of two. Each run of this many lanes acts as a warp of its own.

    Returns:
        The values up to and with this thread's, combined, or else `initial` combined with those
        before it. The type is that of `warp_reduce`.

    Raises:
        KernelTypeError: The operation does not take two such values and return one, or `width`
            is not a constant power of two up to 32.

    Example:
        slot = dk.warp_scan(x[i] > 0, operator.add, 0)
    """
    _, _, inclusive_scan, exclusive_from = _steps_for(width)
    if initial == types.none:
        return lambda value, operation: as_total(inclusive_scan(value, operation), operation)

    def exclusive(value: Data, operation: Combiner[Data], initial: Data) -> Data:
        inclusive = inclusive_scan(value, operation)
        start = cast_like(initial, as_total(inclusive, operation))
        return exclusive_from(inclusive, operation, start)

    return exclusive
