"""The physical memory under an address range."""

import contextlib
from collections import Counter
from typing import Any

from .driver import Driver


class Chunks:
    """Equal chunks, mapped while a block lies on them and cached after."""

    def __init__(self, driver: Driver, base: int, size: int) -> None:
        self._driver, self._base, self._size = driver, base, size
        self._handles: dict[int, Any] = {}
        self._users: Counter[int] = Counter()

    @property
    def mapped_bytes(self) -> int:
        return len(self._handles) * self._size

    @property
    def idle_bytes(self) -> int:
        return len(self._idle()) * self._size

    def _under(self, start: int, size: int) -> range:
        return range(start - (start - self._base) % self._size, start + size, self._size)

    def _idle(self) -> list[int]:
        return [address for address in self._handles if not self._users[address]]

    def are_mapped(self, start: int, size: int) -> bool:
        return all(address in self._handles for address in self._under(start, size))

    def use(self, start: int, size: int) -> None:
        """Map what a block needs. If that fails, nothing has changed."""
        under = self._under(start, size)
        with contextlib.ExitStack() as undo:
            for address in under:
                if address not in self._handles:
                    self._map(address)
                    undo.callback(self._unmap, address)
            undo.pop_all()
        self._users.update(under)

    def leave(self, start: int, size: int) -> None:
        self._users.subtract(self._under(start, size))

    def unmap_idle(self) -> None:
        for address in self._idle():
            self._unmap(address)

    def unmap_all(self) -> None:
        self._users.clear()
        self.unmap_idle()

    def _map(self, address: int) -> None:
        with contextlib.ExitStack() as undo:
            handle = self._driver.create(self._size)
            undo.callback(self._driver.release, handle)
            self._driver.map(address, self._size, handle)
            undo.callback(self._driver.unmap, address, self._size)
            self._driver.allow_access(address, self._size)
            undo.pop_all()
        self._handles[address] = handle

    def _unmap(self, address: int) -> None:
        self._driver.unmap(address, self._size)
        self._driver.release(self._handles.pop(address))
