"""The shape of a launch."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, SupportsIndex

Dim3 = tuple[int, ...]
Extents = SupportsIndex | Sequence[SupportsIndex]
Team = Literal["cluster", "memory"]
PORTABLE_CLUSTER = 8
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_SHARED_BYTES = 227 * 1024


def _dim3(name: str, given: Extents, least: int, limits: Dim3) -> Dim3:
    try:
        extents = list(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        shown = "an array" if getattr(given, "shape", None) else repr(given)
        raise TypeError(f"{name} must be an integer or a tuple of integers, not {shown}") from None
    if not 1 <= len(extents) <= 3:
        raise ValueError(f"{name} has one to three extents, not {given!r}")
    if not all(least <= n <= limit for n, limit in zip(extents, limits, strict=False)):
        raise ValueError(f"{name} {given!r} is out of range: extents run from {least} to {limits}")
    return (*extents, 1, 1)[:3]


@dataclass(frozen=True)
class Geometry:
    """With `is_early`, the kernel may start before the last one ends, and itself waits for it.

    With a `team`, the blocks along x wait for each other, as one cluster or through memory.
    """

    grid: Dim3
    block: Dim3
    shared: int
    is_early: bool = False
    team: Team | None = None

    @classmethod
    def checked(
        cls,
        grid: Extents,
        block: Extents,
        shared: int,
        is_early: bool = False,
        team: Team | None = None,
    ) -> "Geometry":
        geometry = cls(
            _dim3("grid", grid, 0, MAX_GRID),
            _dim3("block", block, 1, MAX_BLOCK),
            operator.index(shared),
            is_early,
            team,
        )
        if math.prod(geometry.block) > MAX_THREADS:
            raise ValueError(f"block {block!r} has more than {MAX_THREADS} threads")
        if not 0 <= geometry.shared <= MAX_SHARED_BYTES:
            raise ValueError(f"shared must be 0 to {MAX_SHARED_BYTES} bytes, not {shared}")
        return geometry

    @property
    def cluster(self) -> int:
        """The blocks of a cluster that the launch must ask for, or 0."""
        return self.grid[0] if self.team == "cluster" else 0

    @property
    def is_empty(self) -> bool:
        return 0 in self.grid
