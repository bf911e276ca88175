"""Blocks with addresses of their own, followed by unmapped space: guarded and growable arrays."""

from dataclasses import dataclass, field

from .chunks import Chunks
from .driver import Driver
from .sizes import round_up
from .store import MakeRoom


@dataclass
class _Region:
    start: int
    span: int
    mapped_bytes: int = 0
    chunks: list[int] = field(default_factory=list)


class Regions(dict[int, _Region]):
    """By the address of their block."""

    def __init__(self, driver: Driver, chunks: Chunks) -> None:
        self._driver, self._chunks = driver, chunks

    def open(self, capacity: int, ends_at_the_edge: bool = False) -> int:
        """The address of a block that may grow to `capacity`. Nothing is mapped yet."""
        granule = self._driver.granularity
        usable = round_up(capacity, granule)
        start = self._driver.reserve(usable + granule)
        address = start + usable - capacity if ends_at_the_edge else start
        self[address] = _Region(start, usable + granule)
        return address

    def extend(self, address: int, size: int, make_room: MakeRoom) -> None:
        """Map what the block lacks to hold `size` bytes."""
        region = self[address]
        end = region.start + region.mapped_bytes
        lacking = round_up(address + size - end, self._driver.granularity)
        if lacking > 0:
            make_room(lacking)
            self._chunks.map([end], lacking)
            region.chunks.append(end)
            region.mapped_bytes += lacking

    def close(self, address: int) -> None:
        """After a failure, it can be called again."""
        region = self[address]
        for chunk in self._chunks.mapped.keys() & region.chunks:
            self._chunks.loosen(chunk)
        self._chunks.release_loose()
        self._driver.unreserve(region.start, region.span)
        del self[address]
