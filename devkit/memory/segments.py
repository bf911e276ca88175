"""A pool of plain driver allocations, for GPUs without virtual memory management."""

from .driver import Driver
from .free_list import FreeList
from .sizes import round_up
from .store import MakeRoom


class Segments:
    """A `Store` of whole driver allocations. A segment is idle when it is one free block."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._sizes: dict[int, int] = {}
        self._idle: dict[int, int] = {}
        # The driver refuses a copy across two segments, so blocks never merge into the next one.
        self._small, self._large = FreeList(walls=self._sizes), FreeList(walls=self._sizes)
        self._homes: dict[int, FreeList] = {}
        self.mapped_bytes = self.idle_bytes = 0

    def _list_for(self, size: int) -> FreeList:
        return self._small if size < self._driver.granularity // 2 else self._large

    def take(self, size: int) -> int | None:
        free = self._list_for(size)
        start = free.find(size)
        if start is not None:
            free.take(start, size)
            self.idle_bytes -= self._idle.pop(start, 0)
        return start

    def grow(self, size: int, make_room: MakeRoom) -> int:
        whole, free = round_up(size, self._driver.granularity), self._list_for(size)
        make_room(whole)
        start = self._driver.allocate_segment(whole)
        self._sizes[start], self._homes[start] = whole, free
        self.mapped_bytes += whole
        free.give(start, whole)
        free.take(start, size)
        return start

    def give(self, start: int, size: int) -> None:
        start, size = self._list_for(size).give(start, size)
        if self._sizes.get(start) == size:
            self._idle[start] = size
            self.idle_bytes += size

    def preload(self, size: int, make_room: MakeRoom) -> None:
        start = self.take(size) or self.grow(size, make_room)
        self.give(start, size)

    def shed(self, size: int) -> None:
        for start, whole in list(self._idle.items()):
            if size <= 0:
                return
            self._driver.free_segment(start)
            self._homes.pop(start).take(start, whole)
            del self._idle[start], self._sizes[start]
            self.mapped_bytes -= whole
            self.idle_bytes -= whole
            size -= whole

    def close(self) -> None:
        while self._sizes:
            self._driver.free_segment(self._sizes.popitem()[0])

    def unreserve(self) -> None:
        """Do nothing, since segments have no addresses apart from their memory."""
