"""Reduction across a whole grid, in one launch and in a fixed order."""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import UINT32
from typing_ext.core.hints import Combiner, Data, DeviceArray
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector, describe, format_of
from typing_ext.language.inline_ptx import ptx
from typing_ext.threads.combining import (
    accumulator,
    as_total,
    cast_like,
    combine,
    in_words_of,
    is_widened,
)
from typing_ext.threads.words import read_words, word_count, write_words

from .. import signatures
from .block import reduce_first
from .warp import block_size, thread_rank

_trap = ptx("trap;", None)


def require_workspace(workspace: types.Type) -> None:
    if not (
        isinstance(workspace, types.Array)
        and (workspace.dtype, workspace.ndim) == (types.uint32, 1)
    ):
        raise refuse(f"the workspace must be a 1-D uint32 array, not {describe(workspace)}")


@inlined
def block_count() -> int:
    return cuda.gridDim.x * cuda.gridDim.y * cuda.gridDim.z


@inlined
def _has_room(workspace: DeviceArray, partial: Data) -> bool:
    return workspace.size >= 1 + block_count() * word_count(partial)


@inlined
def _across_blocks(
    partial: Data, total: Data, operation: Combiner[Data], workspace: DeviceArray
) -> tuple[bool, Data]:
    """Publish this block's `partial`. The last block combines them all, in the type of `total`."""
    place, size = cuda.blockIdx, cuda.gridDim
    blocks, rank = block_count(), np.int64(thread_rank())
    words, arrived = word_count(partial), 0
    if not _has_room(workspace, partial):
        _trap()
    if rank == 0:
        own = place.x + size.x * (place.y + size.y * place.z)
        write_words(workspace, 1 + own * words, partial)
        cuda.threadfence()
        arrived = cuda.atomic.inc(workspace, 0, blocks - 1) + 1  # It wraps to 0 for next time.
        cuda.threadfence()
    is_last = cuda.syncthreads_or(np.int32(arrived == blocks)) != 0
    if is_last:
        share = (blocks + block_size() - 1) // block_size()
        for block in range(rank * share, min(rank * share + share, blocks)):
            theirs = cast_like(read_words(workspace, 1 + block * words, partial), total)
            total = combine(operation, total, theirs) if block > rank * share else theirs
        total = reduce_first(total, operation, (blocks + share - 1) // share)
    return is_last, total


@called_as(signatures.grid_reduce)
@specialised
def grid_reduce(value: types.Type, operation: types.Type, workspace: types.Type) -> DeviceFunction:
    """Combine the values of a grid's threads. Every thread of the grid must make the call.

    Args:
        value: A number, a vector, or a tuple of them.
        operation: An associative function of two values, such as `operator.add` or `max`.
        workspace: A zeroed uint32 array of 1 + blocks * words elements, where `words` counts the
            32-bit words of the total. Later launches can reuse it as it is. For an integer sum or
            product the words of the value are enough, as long as each block's total fits in them.

    Returns:
        (is_last, total). The threads of the block that finishes last get True and the total, which
        does not depend on which block that is. Its type is that of `block_reduce`.

    Raises:
        KernelTypeError: The workspace is not a 1-D uint32 array. One that is too small traps.

    Example:
        is_last, total = dk.grid_reduce(x[i], operator.add, workspace)
    """
    require_workspace(workspace)
    may_be_short, is_vector = is_widened(value, operation), isinstance(value, Vector)
    may_wrap = format_of(value) is UINT32  # Checksums count on it.
    differ = inlined((lambda a, b: (a != b).any()) if is_vector else lambda a, b: a != b)

    def reduce(value: Data, operation: Combiner[Data], workspace: DeviceArray) -> tuple[bool, Data]:
        partial = reduce_first(accumulator(value, operation), operation, block_size())
        total = as_total(partial, operation)
        if may_be_short:  # noqa: SIM102  (Numba prunes only a plain test)
            if not _has_room(workspace, partial):
                short = in_words_of(partial, value)
                if differ(cast_like(short, total), total) and not may_wrap:
                    _trap()
                return _across_blocks(short, total, operation, workspace)
        return _across_blocks(partial, total, operation, workspace)

    return reduce
