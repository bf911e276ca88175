"""What a program asks of the current GPU's allocator."""

import contextlib
import operator
from collections.abc import Iterator

from numba import cuda

from .arena import Stats
from .plugin import allow_access, current_arena, manager_of
from .pointer import Pointer


def stats() -> Stats:
    """Return the current GPU's `Stats`, which are all zero until devkit allocates there.

    print(dk.memory.stats().peak_live_bytes)
    """
    arena = current_arena()
    return arena.stats() if arena else Stats()


def reset_peaks() -> None:
    """Let the current GPU's peaks start again from the present figures.

    dk.memory.reset_peaks()
    step()
    print(dk.memory.stats().peak_live_bytes)
    """
    if arena := current_arena():
        arena.reset_peaks()


def trim() -> int:
    """Wait for the current GPU's freed blocks, and give its cache back to the driver.

    Returns the bytes given back, which is 0 inside `cuda.defer_cleanup()` or a graph capture.

        del activations
        dk.memory.trim()  # Other libraries can now have that memory.
    """
    arena = current_arena()
    return arena.trim() if arena else 0


@contextlib.contextmanager
def hold() -> Iterator[list[Pointer]]:
    """Return a context for capturing a graph, in which the allocator never ends a capture.

    It yields a list that ends up owning every block freed inside, so keep the list as long as the
    graph. Raises RuntimeError if devkit's allocator is off.

        with dk.memory.hold() as kept, torch.cuda.graph(graph):
            step()
    """
    manager = manager_of(cuda.current_context())
    arena = manager._require_arena()
    kept: list[Pointer] = []
    with manager.defer_cleanup():
        first = arena.count_unfenced()
        try:
            yield kept
        finally:
            if manager._arena is arena:
                kept += [Pointer(manager.context, *b, arena.free) for b in arena.revive(first)]


def allow_peer(device: int) -> None:
    """Let kernels on another GPU read and write this one's arrays, present and future.

    `device` is that GPU's number. Raises ValueError if there is no such GPU or it has no path to
    the current one, and RuntimeError if devkit's allocator is off.

        with cuda.gpus[0]:
            dk.memory.allow_peer(1)
    """
    context, device = cuda.current_context(), operator.index(device)
    manager_of(context)
    if device == (owner := context.device.id):
        return
    if not 0 <= device < len(cuda.gpus):
        raise ValueError(f"device must be one of the {len(cuda.gpus)} GPUs, not {device}")
    if not cuda.gpus[device].get_primary_context().can_access_peer(owner):
        raise ValueError(f"device {device} has no path to the memory of GPU {owner}")
    allow_access(owner, device)
