"""The free parts of an address range."""

import bisect
from collections.abc import Container


class FreeList:
    """Finds the best fit. Free neighbours merge, unless one of the `walls` is between them.

    Only distinct sizes are kept sorted, so the cost does not grow with the number of blocks.
    """

    def __init__(self, walls: Container[int] = ()) -> None:
        self._walls = walls
        self._sizes: list[int] = []
        self._starts_by_size: dict[int, dict[int, None]] = {}
        self._size_at: dict[int, int] = {}
        self._start_of_end: dict[int, int] = {}

    def find(self, size: int) -> int | None:
        """Return the start of the smallest block that holds `size`, or None if none does."""
        place = bisect.bisect_left(self._sizes, size)
        if place == len(self._sizes):
            return None
        starts = self._starts_by_size[self._sizes[place]]
        # Unlike reversed(), popitem() does not walk over deleted entries again and again.
        start = starts.popitem()[0]
        starts[start] = None
        return start

    def size_at(self, start: int) -> int:
        """Return the size of the free block that begins at `start`, or 0 if none does."""
        return self._size_at.get(start, 0)

    def take(self, start: int, size: int) -> None:
        """Remove `size` bytes from the front of the block at `start`."""
        if rest := self._remove(start) - size:
            self._add(start + size, rest)

    def give(self, start: int, size: int) -> tuple[int, int]:
        """Add a free block, and return the start and size of the one that it became part of."""
        if start + size in self._size_at and start + size not in self._walls:
            size += self._remove(start + size)
        if start in self._start_of_end and start not in self._walls:
            start = self._start_of_end[start]
            size += self._remove(start)
        self._add(start, size)
        return start, size

    def _add(self, start: int, size: int) -> None:
        if size in self._starts_by_size:
            self._starts_by_size[size][start] = None
        else:
            self._starts_by_size[size] = {start: None}
            bisect.insort(self._sizes, size)
        self._size_at[start], self._start_of_end[start + size] = size, start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        starts = self._starts_by_size[size]
        del self._start_of_end[start + size], starts[start]
        if not starts:
            del self._starts_by_size[size], self._sizes[bisect.bisect_left(self._sizes, size)]
        return size
