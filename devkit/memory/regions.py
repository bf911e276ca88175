"""Blocks with addresses of their own, followed by unmapped space: guarded and growable arrays."""

from dataclasses import dataclass, field

from .addresses import OutOfAddresses, reserve_up_to
from .chunks import Chunks
from .driver import OUT_OF_MEMORY, Driver
from .sizes import round_up
from .store import MakeRoom


@dataclass
class _Region:
    start: int
    span: int
    mapped_bytes: int = 0
    chunks: list[int] = field(default_factory=list)


class Regions(dict[int, _Region]):
    """The open regions, by the address of their block."""

    def __init__(self, driver: Driver, chunks: Chunks) -> None:
        self._driver, self._chunks = driver, chunks

    def open(self, capacity: int, ends_at_the_edge: bool = False) -> int:
        """Return the address of a block that may grow to `capacity`. Nothing is mapped yet.

        Where addresses are scarce, a block that need not end at the edge gets a lower capacity.
        """
        granule = self._driver.granularity
        usable = round_up(capacity, granule)
        least = usable if ends_at_the_edge else granule
        start, span = reserve_up_to(self._driver, usable + granule, least + granule)
        address = start + usable - capacity if ends_at_the_edge else start
        self[address] = _Region(start, span)
        return address

    def extend(self, address: int, size: int, make_room: MakeRoom) -> None:
        """Map what the block lacks to hold `size` bytes."""
        region = self[address]
        end = region.start + region.mapped_bytes
        lacking = round_up(address + size - end, self._driver.granularity)
        if region.mapped_bytes + lacking > (usable := region.span - self._driver.granularity):
            reason = f"only {usable} bytes of addresses could be reserved for this array"
            raise OutOfAddresses(OUT_OF_MEMORY, reason)
        if lacking > 0:
            make_room(lacking)
            self._chunks.map([end], lacking)
            region.chunks.append(end)
            region.mapped_bytes += lacking

    def close(self, address: int) -> None:
        """Unmap a region and give back its addresses. After a failure, it can be called again."""
        region = self[address]
        for chunk in self._chunks.mapped.keys() & region.chunks:
            self._chunks.loosen(chunk)
        self._chunks.release_loose()
        self._driver.unreserve(region.start, region.span)
        del self[address]
