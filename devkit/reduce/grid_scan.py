"""A scan across a whole grid, in one pass."""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.hints import Combiner, Data, DeviceArray
from typing_ext.core.signatures import called_as
from typing_ext.core.types import describe
from typing_ext.threads.combining import as_total, cast_like, combine, shared_slots
from typing_ext.threads.shuffles import shuffle, shuffle_up

from .. import signatures
from .grid import require_workspace
from .ledger import NO_TROUBLE, spent_tag, stop_at, total_before_block
from .warp import block_size, exclusive_from, inclusive_scan, thread_rank

_MOST_WARPS = 32


@inlined
def _number_of(block: int | None) -> int:
    """Return the block's place in the scan, which by default is its index with x fastest."""
    if block is None:
        place, size = cuda.blockIdx, cuda.gridDim
        return place.x + size.x * (place.y + size.y * place.z)
    return int(np.int64(block))


@inlined
def _scan_warps(
    value: Data, operation: Combiner[Data], workspace: DeviceArray, block: int
) -> tuple[Data, Data, bool]:
    """Return the scan within the warp, the total of the warps before it, and whether any are."""
    spent = spent_tag(workspace)
    inclusive, rank = inclusive_scan(value, operation), thread_rank()
    total = as_total(inclusive, operation)
    # With two arrays, the next call cannot overwrite what a slower warp has yet to read.
    totals, starts = shared_slots(total, _MOST_WARPS), shared_slots(total, _MOST_WARPS)
    if rank & 31 == 31 or rank == block_size() - 1:
        totals[rank >> 5] = total
    cuda.syncthreads()
    trouble = NO_TROUBLE
    # Each lane of the first warp stands for one warp. The shuffle shows the assembler that whole
    # warps take this branch, which saves registers.
    if shuffle(rank, 0) == 0:
        last = (block_size() - 1) >> 5
        running = inclusive_scan(totals[min(rank, last)], operation)
        own = shuffle(running, last)
        trouble, before = total_before_block(own, operation, workspace, block, spent)
        if block > 0:
            starts[rank] = exclusive_from(running, operation, before)
        else:
            starts[rank] = shuffle_up(running, 1)
    stop_at(trouble, total)
    cuda.syncthreads()
    return inclusive, starts[rank >> 5], (rank >= 32) | (block > 0)


@called_as(signatures.grid_scan)
@specialised
def grid_scan(
    value: types.Type,
    operation: types.Type,
    workspace: types.Type,
    initial: types.Type = None,
    block: types.Type = None,
) -> DeviceFunction:
    """Give each thread of a grid the running total. Every thread must make the call.

    Blocks follow each other with x counting fastest, as do the threads of a block. For one grid
    and block shape the results are the same on every run, bit for bit.

    Args:
        value: A number, a vector, or a tuple of them.
        operation: An associative function of two values, such as `operator.add` or `max`.
        workspace: A zeroed, contiguous uint32 array of 3 + 2 * blocks * words elements, where
            `words` counts the 32-bit words of the result. Later scans can reuse it as it is, but
            calls that may overlap, as two in one kernel do, need one each.
        initial: The start of an exclusive scan. Without it the scan is inclusive.
        block: This block's place in the scan, instead of its index. A block waits for those
            before it, so with numbers drawn from an atomic counter it waits only for blocks that
            have started, in whatever order the GPU starts them.

    Returns:
        The values up to and with this thread's, combined, or else `initial` combined with those
        before it. The type is that of `block_reduce`.

    Raises:
        KernelTypeError: The workspace is not a writable 1-D uint32 array, or the operation does
            not take two such values and return one. A workspace that is too small or in use, or
            an earlier block that never makes the call, stops the kernel with a message.

    Example:
        slot = dk.grid_scan(x[i] > 0, operator.add, workspace, 0)
    """
    require_workspace(workspace)
    if not workspace.mutable:
        raise refuse("the workspace must be writable, and this array is read-only")
    if not isinstance(block, (types.Integer, types.NoneType)):
        raise refuse(f"block must be an integer, not {describe(block)}")

    def inclusive(
        value: Data, operation: Combiner[Data], workspace: DeviceArray, block: int | None
    ) -> Data:
        own, before, has_before = _scan_warps(value, operation, workspace, _number_of(block))
        return combine(operation, before, own) if has_before else as_total(own, operation)

    def exclusive(
        value: Data,
        operation: Combiner[Data],
        workspace: DeviceArray,
        initial: Data,
        block: int | None,
    ) -> Data:
        own, before, has_before = _scan_warps(value, operation, workspace, _number_of(block))
        start = cast_like(initial, before)
        start = combine(operation, start, before) if has_before else start
        return exclusive_from(own, operation, start)

    return inclusive if initial == types.none else exclusive
