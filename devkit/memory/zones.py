"""Reserved addresses, in zones that keep small blocks apart from large ones."""

import contextlib
import itertools
from typing import NamedTuple

from .addresses import OutOfAddresses, Reservation, reserve_up_to
from .chunks import Chunks
from .driver import CudaAPIError, Driver
from .free_list import FreeList
from .sizes import ceil_div, round_up
from .store import MakeRoom


class _Layout(NamedTuple):
    """A zone's chunk and smallest block, in granules of (so far) 2 MiB, and its span in cards."""

    chunk: int
    smallest: float
    cards: int


# Small chunks waste less, and large ones map faster. Addresses usually cost nothing, and the spare
# ones let a block start past scattered others.
_ZONES = _Layout(8, 32, 10), _Layout(1, 0.5, 4), _Layout(1, 0, 2)
_FEWEST_CHUNKS_A_RANGE = 16


class _Zone:
    """The addresses for one class of sizes. Chunks lie a whole number of chunks from `start`."""

    def __init__(self, start: int, chunk: int, smallest: float) -> None:
        self.start, self.chunk, self.smallest = start, chunk, smallest
        self.ranges: dict[int, int] = {}  # Each one's size, by its start. No block spans two.
        self.free = FreeList(walls=self.ranges)
        self.idle: dict[int, None] = {}  # The chunk that has been idle longest comes first.

    def add_range(self, start: int, size: int) -> None:
        self.ranges[start] = size
        self.free.give(start, size)

    def under(self, start: int, size: int) -> range:
        """Return the addresses of the chunks that a block lies on."""
        return range(start - (start - self.start) % self.chunk, start + size, self.chunk)


class Zones:
    """A `Store` of mapped chunks. A chunk is idle when a free block covers it whole.

    One reservation usually serves all zones for good. If the driver refuses one that large, or
    a zone outgrows its part, the zone reserves further ranges as it needs them.
    """

    def __init__(self, driver: Driver, chunks: Chunks) -> None:
        self._driver, self._chunks = driver, chunks
        granule = driver.granularity
        card = self._card = round_up(driver.total_bytes, _ZONES[0].chunk * granule)
        span = card * sum(layout.cards for layout in _ZONES)
        self._whole: Reservation | None = None
        self._further: dict[int, Reservation] = {}  # The key is the start of the zone's range.
        with contextlib.suppress(CudaAPIError):
            self._whole = Reservation(driver.reserve(span), span)
        start = self._whole.start if self._whole else 0
        self._zones = []
        for layout in _ZONES:
            self._zones.append(_Zone(start, layout.chunk * granule, layout.smallest * granule))
            if self._whole:
                self._zones[-1].add_range(start, layout.cards * card)
                start += layout.cards * card

    @property
    def mapped_bytes(self) -> int:
        return self._chunks.bytes

    @property
    def idle_bytes(self) -> int:
        large, medium, small = self._zones
        return len(large.idle) * large.chunk + (len(medium.idle) + len(small.idle)) * small.chunk

    def _zone_for(self, size: int) -> _Zone:
        large, medium, small = self._zones
        return small if size < medium.smallest else medium if size < large.smallest else large

    def take(self, size: int) -> int | None:
        zone = self._zone_for(size)
        start = zone.free.find(size)
        if start is None or not all(map(self._chunks.mapped.__contains__, zone.under(start, size))):
            return None
        self._claim(zone, start, size)
        return start

    def grow(self, size: int, make_room: MakeRoom) -> int:
        return self._grow(self._zone_for(size), size, make_room)

    def give(self, start: int, size: int) -> None:
        self._give(self._zone_for(size), start, size)

    def preload(self, size: int, make_room: MakeRoom) -> None:
        large = self._zones[0]
        self._give(large, self._grow(large, size, make_room), size)

    def shed(self, size: int) -> None:
        for zone in self._zones:
            for address in list(itertools.islice(zone.idle, max(0, ceil_div(size, zone.chunk)))):
                self._chunks.loosen(address)
                del zone.idle[address]
                size -= zone.chunk

    def close(self) -> None:
        """Do nothing, since all of the zones' memory belongs to `Chunks`."""

    def unreserve(self) -> None:
        for reservation in filter(None, (self._whole, *self._further.values())):
            self._driver.unreserve(*reservation)

    def _add_range(self, zone: _Zone, size: int) -> int:
        """Reserve room for a block, doubling the zone if that can be had, and return its start."""
        slack = zone.chunk - self._driver.granularity  # This lets the range start on a chunk.
        least = round_up(size, zone.chunk) + slack
        doubling = max(sum(zone.ranges.values()), _FEWEST_CHUNKS_A_RANGE * zone.chunk)
        wanted = min(doubling, self._card) + slack
        try:
            reservation = reserve_up_to(self._driver, wanted, least)
        except OutOfAddresses:
            self._remove_empty_ranges()
            reservation = reserve_up_to(self._driver, least, least)
        skipped = (zone.start - reservation.start) % zone.chunk
        start = reservation.start + skipped
        self._further[start] = reservation
        zone.add_range(start, (reservation.span - skipped) // zone.chunk * zone.chunk)
        return start

    def _remove_empty_ranges(self) -> None:
        for zone in self._zones:
            for start, size in list(zone.ranges.items()):
                if start in self._further and zone.free.size_at(start) == size:
                    for address in zone.idle.keys() & zone.under(start, size):
                        self._chunks.loosen(address)
                        del zone.idle[address]
                    self._chunks.release_loose()
                    self._driver.unreserve(*self._further[start])
                    zone.free.take(start, size)
                    del zone.ranges[start], self._further[start]

    def _claim(self, zone: _Zone, start: int, size: int) -> None:
        zone.free.take(start, size)
        for address in zone.under(start, size):
            zone.idle.pop(address, None)

    def _grow(self, zone: _Zone, size: int, make_room: MakeRoom) -> int:
        start = zone.free.find(size) or self._add_range(zone, size)
        self._claim(zone, start, size)  # This comes first, or its own chunks could be shed.
        try:
            missing = [a for a in zone.under(start, size) if a not in self._chunks.mapped]
            make_room(len(missing) * zone.chunk)
            self._chunks.map(missing, zone.chunk)
        except BaseException:
            self._give(zone, start, size)
            raise
        return start

    def _give(self, zone: _Zone, start: int, size: int) -> None:
        low, length = zone.free.give(start, size)
        if length >= zone.chunk:
            last, mapped = low + length - zone.chunk, self._chunks.mapped
            for address in zone.under(start, size):
                if low <= address <= last and address in mapped:
                    zone.idle[address] = None
