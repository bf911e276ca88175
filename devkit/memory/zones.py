"""One reserved address range, with small blocks apart from large ones."""

import itertools

from .chunks import Chunks
from .driver import OUT_OF_MEMORY, CudaAPIError, Driver
from .free_list import FreeList
from .sizes import round_up
from .store import MakeRoom

# A zone's chunk and its smallest block, in granules of (so far) 2 MiB, and its span in cards.
# Small chunks waste less, and large ones map faster. Addresses cost nothing, and the spare ones
# let a block start past scattered others.
_ZONES = (8, 32, 10), (1, 0.5, 4), (1, 0, 2)


class _Zone:
    def __init__(self, start: int, span: int, chunk: int, smallest: float) -> None:
        self.start, self.chunk, self.smallest = start, chunk, smallest
        self.free = FreeList()
        self.free.give(start, span)
        self.idle: dict[int, None] = {}  # the longest idle first

    def under(self, start: int, size: int) -> range:
        return range(start - (start - self.start) % self.chunk, start + size, self.chunk)


class Zones:
    """A `Store`. A chunk is idle when a free block covers it whole."""

    def __init__(self, driver: Driver, chunks: Chunks) -> None:
        self._driver, self._chunks = driver, chunks
        granule = driver.granularity
        card = round_up(driver.total_bytes, _ZONES[0][0] * granule)
        self._span = card * sum(cards for *_, cards in _ZONES)
        start = self._start = driver.reserve(self._span)
        self._zones = []
        for chunk, smallest, cards in _ZONES:
            self._zones.append(_Zone(start, cards * card, chunk * granule, smallest * granule))
            start += cards * card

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
            for address in list(itertools.islice(zone.idle, max(0, -(-size // zone.chunk)))):
                self._chunks.loosen(address)
                del zone.idle[address]
                size -= zone.chunk

    def close(self) -> None:
        """Zones have no memory but chunks."""

    def unreserve(self) -> None:
        self._driver.unreserve(self._start, self._span)

    def _claim(self, zone: _Zone, start: int, size: int) -> None:
        zone.free.take(start, size)
        for address in zone.under(start, size):
            zone.idle.pop(address, None)

    def _grow(self, zone: _Zone, size: int, make_room: MakeRoom) -> int:
        start = zone.free.find(size)
        if start is None:
            raise CudaAPIError(OUT_OF_MEMORY, "no free addresses")
        self._claim(zone, start, size)  # first, or its own chunks could be shed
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
