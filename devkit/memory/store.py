"""What the arena needs of the memory under its blocks."""

from collections.abc import Callable
from typing import Protocol

MakeRoom = Callable[[int], None]
"""Called with the bytes about to be mapped. It sheds idle memory, or raises out of memory."""


class Store(Protocol):
    @property
    def mapped_bytes(self) -> int: ...

    @property
    def idle_bytes(self) -> int:
        """Mapped, and under no block."""

    def take(self, size: int) -> int | None:
        """The best fit, if that needs no driver call."""

    def grow(self, size: int, make_room: MakeRoom) -> int:
        """The best fit, with whatever it lacks mapped. If that fails, nothing is taken."""

    def give(self, start: int, size: int) -> None:
        """A block that no work can touch any more."""

    def shed(self, size: int) -> None:
        """Give up this many idle bytes, or as many as there are."""

    def preload(self, size: int, make_room: MakeRoom) -> None:
        """Have this many bytes idle, in one piece."""

    def close(self) -> None:
        """Give back all memory that is not `Chunks`' to give back."""

    def unreserve(self) -> None:
        """After `close`, give back the addresses."""
