"""What a program asks of the current GPU's allocator."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from numba import cuda

from .arena import Stats
from .plugin import allow_access, current_arena, manager_of
from .pointer import Pointer


def stats() -> Stats:
    """All zero if nothing has been allocated through devkit."""
    arena = current_arena()
    return arena.stats() if arena else Stats()


def reset_peaks() -> None:
    """Let the peaks of `stats` start again from now."""
    if arena := current_arena():
        arena.reset_peaks()


def trim() -> int:
    """Wait for freed blocks, give the cache back to the driver, and return how many bytes."""
    arena = current_arena()
    return arena.trim() if arena else 0


@contextlib.contextmanager
def hold() -> Iterator[list[Any]]:
    """For capturing a graph: yields a list that ends up owning every block freed meanwhile.

    Keep the list as long as the graph. Inside, the allocator does nothing that ends a capture.
    """
    manager = manager_of(cuda.current_context())
    arena = manager._require_arena()
    kept: list[Any] = []
    with manager.defer_cleanup():
        first = arena.count_unfenced()
        try:
            yield kept
        finally:
            if manager._arena is arena:
                kept += [Pointer(manager.context, *b, arena.free) for b in arena.revive(first)]


def allow_peer(device: int) -> None:
    """Let kernels on another GPU read and write this one's arrays, present and future."""
    context, device = cuda.current_context(), operator.index(device)
    manager_of(context)
    if device == (owner := context.device.id):
        return
    if not 0 <= device < len(cuda.gpus):
        raise ValueError(f"device must be one of the {len(cuda.gpus)} GPUs, not {device}")
    if not cuda.gpus[device].get_primary_context().can_access_peer(owner):
        raise ValueError(f"device {device} has no path to the memory of GPU {owner}")
    allow_access(owner, device)
