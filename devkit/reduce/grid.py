"""Across a whole grid, in one launch and in a fixed order."""

from typing import Any

import numpy as np
from numba import cuda

from typing_ext.codegen.define import specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.types import describe
from typing_ext.language.inline_ptx import ptx
from typing_ext.threads.combining import combine
from typing_ext.threads.words import read_words, word_count, write_words

from .block import block_reduce, reduce_first
from .warp import block_size, thread_rank

_trap = ptx("trap;", None)


@specialised
def grid_reduce(value: Any, operation: Any, workspace: Any) -> Any:
    """(is_last, total). The threads of the block that finishes last get True and the total.

    `workspace` is a zeroed uint32 array of 1 + blocks * (32-bit words in the value) elements,
    which later launches can reuse as it is. The total does not depend on which block is last.
    """
    if not (
        isinstance(workspace, types.Array)
        and (workspace.dtype, workspace.ndim) == (types.uint32, 1)
    ):
        raise refuse(f"the workspace must be a 1-D uint32 array, not {describe(workspace)}")

    def reduce(value: Any, operation: Any, workspace: Any) -> Any:
        place, size = cuda.blockIdx, cuda.gridDim
        blocks, rank = size.x * size.y * size.z, np.int64(thread_rank())
        total = block_reduce(value, operation)
        words, arrived = word_count(total), 0
        if workspace.size < 1 + blocks * words:
            _trap()
        if rank == 0:
            write_words(
                workspace, 1 + (place.x + size.x * (place.y + size.y * place.z)) * words, total
            )
            cuda.threadfence()
            arrived = cuda.atomic.inc(workspace, 0, blocks - 1) + 1  # wraps to 0 for next time
            cuda.threadfence()
        is_last = cuda.syncthreads_or(np.int32(arrived == blocks)) != 0
        if is_last:
            share = (blocks + block_size() - 1) // block_size()
            for block in range(rank * share, min(rank * share + share, blocks)):
                partial = read_words(workspace, 1 + block * words, total)
                total = combine(operation, total, partial) if block > rank * share else partial
            total = reduce_first(total, operation, (blocks + share - 1) // share)
        return is_last, total

    return reduce
