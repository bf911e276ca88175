"""Freed blocks, held back until the GPU has finished the work that may still touch them."""

from collections import deque
from collections.abc import Iterator

from .driver import Driver, Event

Block = tuple[int, int]  # These are its start and its size.
Fence = dict[Driver, Event]


class Quarantine:
    """Queues freed blocks behind fences. A fence is an event on each GPU that can reach them."""

    def __init__(self, driver: Driver) -> None:
        self.drivers = [driver]
        self.unfenced: list[Block] = []
        self.fenced: deque[tuple[Fence, list[Block], int]] = deque()
        self._spare_fences: list[Fence] = []
        self.unfenced_bytes = self.fenced_bytes = 0

    @property
    def bytes(self) -> int:
        return self.unfenced_bytes + self.fenced_bytes

    def holds_one_of(self, size: int) -> bool:
        batches = (self.unfenced, *(blocks for _, blocks, _ in self.fenced))
        return any(held == size for blocks in batches for _, held in blocks)

    def withdraw(self, first: int) -> list[Block]:
        """Remove and return the unfenced blocks from place `first` on."""
        blocks = self.unfenced[first:]
        del self.unfenced[first:]
        self.unfenced_bytes -= sum(size for _, size in blocks)
        return blocks

    def fence(self) -> None:
        """Put the blocks added since the last fence behind a new one."""
        if not self._spare_fences:
            self._spare_fences.append({})
        events = self._spare_fences[-1]
        for driver in self.drivers:
            if driver not in events:
                events[driver] = driver.create_event()
            driver.record(events[driver])
        self.fenced.append((self._spare_fences.pop(), self.unfenced, self.unfenced_bytes))
        self.fenced_bytes += self.unfenced_bytes
        self.unfenced, self.unfenced_bytes = [], 0

    def wait(self, place: int) -> None:
        """Wait for the fence at that place in the queue, and so for those before it."""
        for driver, event in self.fenced[place][0].items() if self.fenced else ():
            driver.wait(event)

    def release(self) -> Iterator[Block]:
        """Remove and yield the blocks behind the fences that every GPU has passed."""
        while self.fenced:
            events, blocks, size = self.fenced[0]
            for driver in events:
                if not driver.is_complete(events[driver]):
                    return
            self.fenced.popleft()
            self._spare_fences.append(events)
            self.fenced_bytes -= size
            yield from blocks

    def remove(self, driver: Driver) -> None:
        """Wait for a GPU one last time, and leave it out of all fences."""
        self.drivers.remove(driver)
        fences = (*self._spare_fences, *(events for events, *_ in self.fenced))
        events = [fence.pop(driver) for fence in fences if driver in fence]
        try:
            driver.synchronize()
        finally:
            for event in events:
                driver.destroy_event(event)
