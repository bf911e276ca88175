"""Keeps Python's garbage collector off while the allocator works, since a finalizer may allocate.

All threads and GPUs share the collector, so the last pause to end turns it back on. There is no
lock here: a finalizer could run while it was held, and wait for an arena that wants the lock.
"""

import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_pauses: set[object] = set()
_was_on = False


def without_collector(action: Callable[..., T], *args: object) -> T:
    """Return `action(*args)`, which runs with the collector off."""
    global _was_on
    pause = object()
    try:
        _pauses.add(pause)
        if gc.isenabled():
            _was_on = True
            gc.disable()
        return action(*args)
    finally:
        _pauses.discard(pause)
        # CPython switches threads only at calls and loops, so no pause can begin in these lines.
        if _was_on and not _pauses:
            _was_on = False
            gc.enable()
