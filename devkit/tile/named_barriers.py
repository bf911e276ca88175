"""Barriers for some of a block's warps, by which warpgroups can take turns. Any card has them."""

import numpy as np

from typing_ext.codegen.define import inlined
from typing_ext.language.inline_ptx import ptx

_sync, _arrive = (
    ptx(f"bar.{verb} $0, $1;", None, np.uint32, np.uint32) for verb in ("sync", "arrive")
)


@inlined
def sync(number: int, threads: int) -> None:
    """Wait until so many threads have called `sync` or `arrive` for a barrier, with the whole warp.

    What those threads wrote to shared memory before can then be read.

    Args:
        number: The barrier, from 1 to 15. `cuda.syncthreads` has barrier 0.
        threads: How many threads take part, a multiple of 32.

    Raises:
        EmulatorError: On the emulator, for other arguments, or if too few threads ever come.

    Example:
        >>> tile.sync(1 + group, 256)  # Wait for this warpgroup's turn.
    """
    _sync(number, threads)


@inlined
def arrive(number: int, threads: int) -> None:
    """Count this warp's threads at a barrier of `sync`, and go on without waiting.

    Args:
        number: The barrier, from 1 to 15.
        threads: How many threads take part, a multiple of 32.

    Example:
        >>> tile.arrive(2 - group, 256)  # Give the other warpgroup its turn.
    """
    _arrive(number, threads)
