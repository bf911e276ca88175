"""Across the threads of a warp. A block's last warp may be short."""

from typing import Any

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined, specialised
from typing_ext.compat import types
from typing_ext.language.unroll import unroll
from typing_ext.threads.combining import accumulator, cast_like, combine
from typing_ext.threads.shuffles import shuffle, shuffle_down, shuffle_up


@inlined
def thread_rank() -> Any:
    place, size = cuda.threadIdx, cuda.blockDim
    return np.int32(place.x + size.x * (place.y + size.y * place.z))


@inlined
def block_size() -> Any:
    return np.int32(cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z)


@inlined
def reduce_into_first_lane(total: Any, operation: Any, threads: int) -> Any:
    """Over this warp's share of the block's first `threads`."""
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
def warp_reduce(value: Any, operation: Any) -> Any:
    """The values of a warp's threads, combined by `operation(a, b)`. Every thread gets it."""
    return shuffle(reduce_into_first_lane(accumulator(value), operation, block_size()), 0)


@inlined
def inclusive_scan(total: Any, operation: Any) -> Any:
    for level in unroll(5):
        below = shuffle_up(total, 1 << level)
        if thread_rank() & 31 >= 1 << level:
            total = combine(operation, below, total)
    return total


@inlined
def exclusive_from(inclusive: Any, operation: Any, before_warp: Any) -> Any:
    below = shuffle_up(inclusive, 1)
    return combine(operation, before_warp, below) if thread_rank() & 31 else before_warp


@specialised
def warp_scan(value: Any, operation: Any, initial: Any = None) -> Any:
    """The values up to this thread's, combined. With `initial`: that, then those before it."""
    if initial == types.none:
        return lambda value, operation: inclusive_scan(accumulator(value), operation)

    def exclusive(value: Any, operation: Any, initial: Any) -> Any:
        inclusive = inclusive_scan(accumulator(value), operation)
        return exclusive_from(inclusive, operation, cast_like(initial, inclusive))

    return exclusive
