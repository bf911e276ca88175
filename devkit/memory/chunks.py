"""Physical memory, and the addresses that it is mapped at."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .driver import Driver, Handle


class Chunk(NamedTuple):
    address: int
    size: int
    handle: Handle


def _runs(pieces: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Join adjacent pieces, since one call can give access to them all."""
    start = end = 0
    for address, size in pieces:
        if address != end:
            if end:
                yield start, end - start
            start = address
        end = address + size
    if end:
        yield start, end - start


class Chunks:
    """Every chunk is either mapped or loose, so a failed step loses none.

    A loose chunk is on its way to another address, or back to the driver.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._devices = [driver.device]
        self._loose: defaultdict[int, list[Handle]] = defaultdict(list)
        self.mapped: dict[int, tuple[int, Handle]] = {}  # Each size and handle, by address.
        self.bytes = 0

    def map(self, addresses: Sequence[int], size: int) -> None:
        """Map a chunk at each address, using loose ones first. If one fails, none stays mapped."""
        try:
            self.release_loose(keeping=size)
            loose = self._loose[size]
            for address in addresses:
                if not loose:
                    loose.append(self._driver.create(size))
                    self.bytes += size
                self._driver.map(address, size, loose[-1])
                self.mapped[address] = size, loose.pop()
            for run in _runs((address, size) for address in addresses):
                self._driver.allow_access(*run, self._devices)
            self.release_loose()
        except BaseException:
            for address in self.mapped.keys() & addresses:
                self.loosen(address)
            self.release_loose()
            raise

    def loosen(self, address: int) -> None:
        """Unmap a chunk, and keep its memory for `map` or `release_loose`."""
        size, handle = self.mapped[address]
        self._driver.unmap(address, size)
        del self.mapped[address]
        self._loose[size].append(handle)

    def release_loose(self, keeping: int = 0) -> None:
        """Give the loose chunks back to the driver, except those of size `keeping`."""
        for size in self._loose.keys() - {keeping}:
            while handles := self._loose[size]:
                self._driver.release(handles[-1])
                handles.pop()
                self.bytes -= size
            del self._loose[size]

    def under(self, start: int, size: int) -> list[Chunk]:
        """Return the chunks that a block lies on, in the order of their addresses."""
        return [
            Chunk(address, *self.mapped[address])
            for address in sorted(self.mapped)
            if start - self.mapped[address][0] < address < start + size
        ]

    def add_device(self, device: int) -> None:
        for address, (size, _) in self.mapped.items():
            self._driver.allow_access(address, size, [device])
        self._devices.append(device)

    def remove_device(self, device: int) -> None:
        """Stop granting this GPU access to chunks that are mapped from now on."""
        self._devices.remove(device)

    def close(self) -> None:
        for address in list(self.mapped):
            self.loosen(address)
        self.release_loose()
