"""Physical memory, and the addresses that it is mapped at."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .driver import Driver


def _runs(pieces: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Adjacent pieces joined, since one call can give access to them all."""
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
        self._loose: defaultdict[int, list[Any]] = defaultdict(list)
        self.mapped: dict[int, tuple[int, Any]] = {}  # size and handle, by address
        self.bytes = 0

    def map(self, addresses: Sequence[int], size: int) -> None:
        """A chunk at each address, loose ones first. If that fails, none stays mapped."""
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
        size, handle = self.mapped[address]
        self._driver.unmap(address, size)
        del self.mapped[address]
        self._loose[size].append(handle)

    def release_loose(self, keeping: int = 0) -> None:
        for size in self._loose.keys() - {keeping}:
            while handles := self._loose[size]:
                self._driver.release(handles[-1])
                handles.pop()
                self.bytes -= size
            del self._loose[size]

    def under(self, start: int, size: int) -> list[tuple[int, int, Any]]:
        """The address, size and handle of each chunk that a block lies on."""
        return [
            (address, *self.mapped[address])
            for address in sorted(self.mapped)
            if start - self.mapped[address][0] < address < start + size
        ]

    def add_device(self, device: int) -> None:
        for address, (size, _) in self.mapped.items():
            self._driver.allow_access(address, size, [device])
        self._devices.append(device)

    def remove_device(self, device: int) -> None:
        """From the chunks to come."""
        self._devices.remove(device)

    def close(self) -> None:
        for address in list(self.mapped):
            self.loosen(address)
        self.release_loose()
