"""The free parts of an address range."""

import bisect


class FreeList:
    """Best fit, lowest address first. Neighbours merge as they come back."""

    def __init__(self, start: int, size: int) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_of_end: dict[int, int] = {}
        self._add(start, size)

    def find(self, size: int) -> int | None:
        """The start of the smallest block that holds `size`."""
        place = bisect.bisect_left(self._by_size, (size, 0))
        return self._by_size[place][1] if place < len(self._by_size) else None

    def take(self, start: int, size: int) -> None:
        """From the front of the block at `start`."""
        if rest := self._remove(start) - size:
            self._add(start + size, rest)

    def give(self, start: int, size: int) -> None:
        if start + size in self._size_at:
            size += self._remove(start + size)
        if start in self._start_of_end:
            start = self._start_of_end[start]
            size += self._remove(start)
        self._add(start, size)

    def _add(self, start: int, size: int) -> None:
        bisect.insort(self._by_size, (size, start))
        self._size_at[start], self._start_of_end[start + size] = size, start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_of_end[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        return size
