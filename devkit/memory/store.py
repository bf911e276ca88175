"""What the arena needs of the memory under its blocks."""

from collections.abc import Callable
from typing import Protocol

MakeRoom = Callable[[int], None]
"""It sheds idle memory to fit the bytes that are about to be mapped, or raises out of memory."""


class Store(Protocol):
    @property
    def mapped_bytes(self) -> int: ...

    @property
    def idle_bytes(self) -> int:
        """The bytes that are mapped and lie under no block."""

    def take(self, size: int) -> int | None:
        """Take the best fit and return its address, or None if that would need a driver call."""

    def grow(self, size: int, make_room: MakeRoom) -> int:
        """Take the best fit, map what it lacks, and return its address. A failure takes nothing."""

    def give(self, start: int, size: int) -> None:
        """Take back a block that no work can touch any more."""

    def shed(self, size: int) -> None:
        """Give up this many idle bytes, or as many as there are."""

    def preload(self, size: int, make_room: MakeRoom) -> None:
        """Map this many bytes in one piece, and leave them idle."""

    def close(self) -> None:
        """Give back all memory that is not `Chunks`' to give back."""

    def unreserve(self) -> None:
        """After `close`, give back the addresses."""
