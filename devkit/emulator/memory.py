"""The pretend device's memory: stretches of host memory that any plain launch may touch."""

import bisect
import collections
import weakref

import numpy as np

from . import forks

UNWRITTEN = 0xFF  # This is NaN in every float format, so reading unwritten memory shows.
ALIGNMENT = 256  # as the driver's allocations have
Span = tuple[int, int]  # an address, and a number of bytes

_spans: list[Span] = []  # in order of address
_released: collections.deque[Span] = collections.deque()  # A finalizer may only queue.


class Stretch:
    """Makes host memory count as device memory for as long as this object lives."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.address, self.size, self._owner = address, size, owner
        with forks.memory_lock:
            bisect.insort(_live_spans(), (address, size))
        weakref.finalize(self, _released.append, (address, size)).atexit = False


def _live_spans() -> list[Span]:
    while _released:
        del _spans[bisect.bisect_left(_spans, _released.popleft())]
    return _spans


def allocate(size: int) -> Stretch:
    """Return new memory, in which every byte is `UNWRITTEN`."""
    owner = np.full(size + ALIGNMENT, UNWRITTEN, np.uint8)
    return Stretch(owner.ctypes.data + -owner.ctypes.data % ALIGNMENT, size, owner)


def spans() -> list[Span]:
    with forks.memory_lock:
        return _live_spans().copy()


def used_bytes() -> int:
    return sum(size for _, size in spans())


def span_around(address: int, size: int = 1) -> Span | None:
    """Return the stretch that holds all these bytes, if there is one."""
    with forks.memory_lock:
        place = bisect.bisect_left(_live_spans(), (address + 1, 0))
        for before in reversed(range(place)):  # Stretches that a user pinned may overlap.
            start, length = _spans[before]
            if address + size <= start + length:
                return start, length
    return None
