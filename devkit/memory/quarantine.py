"""Freed blocks, held back until the GPU has finished the work that may still touch them."""

from collections import deque
from typing import Any

from .driver import Driver

Block = tuple[int, int]  # start and size


class Quarantine:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._unfenced: list[Block] = []
        self._fenced: deque[tuple[Any, list[Block]]] = deque()
        self._spare_events: list[Any] = []
        self.bytes = 0

    def add(self, block: Block) -> None:
        self._unfenced.append(block)
        self.bytes += block[1]

    def fence(self) -> None:
        """Put the blocks added since the last fence behind one event."""
        if self._unfenced:
            if not self._spare_events:
                self._spare_events.append(self._driver.create_event())
            self._driver.record(self._spare_events[-1])
            self._fenced.append((self._spare_events.pop(), self._unfenced))
            self._unfenced = []

    def release_oldest(self, wait: bool) -> list[Block]:
        """The blocks behind the oldest fence, if the GPU has passed it."""
        if not self._fenced:
            return []
        event, blocks = self._fenced[0]
        if wait:
            self._driver.wait(event)
        elif not self._driver.is_complete(event):
            return []
        self._fenced.popleft()
        self._spare_events.append(event)
        self.bytes -= sum(size for _, size in blocks)
        return blocks

    def close(self) -> None:
        for event in self._spare_events + [event for event, _ in self._fenced]:
            self._driver.destroy_event(event)
