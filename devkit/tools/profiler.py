"""`Profiler`, which shows where a kernel's cycles go."""

import json
import operator
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from ..runtime.arrays.trees import Composite
from ..runtime.device.target import uses_gpu
from . import tables
from .regions import EVENT, STRIPES, TOTALS, ProfilerType

_MOST_REGIONS, _LONGEST_NAME, _MOST_EVENTS = 64, 64, 1 << 24


class Region(NamedTuple):
    """How many times a warp passed through a region, and the cycles of all and of one pass."""

    count: int  # type: ignore[assignment]
    cycles: int
    fewest: int
    most: int


class Profiler(Composite):
    """An argument for a kernel, which marks regions with `begin(name)` and `end(span)`.

    It adds up over launches, until `reset`.

    Args:
        *regions: The names of 1 to 64 regions.
        enabled: If false, the kernel compiles as if it had neither the argument nor the marks.
        events: How many of the first passes to keep for the trace.

    Raises:
        ValueError: A name is empty, too long or repeated, or `events` is out of range.

    Example:
        profiler = dk.Profiler("load", "compute")
        dk.launch(kernel, grid, block, x, profiler)
        print(profiler)
    """

    def __init__(self, *regions: str, enabled: bool = True, events: int = 65536) -> None:
        if not all(isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME for name in regions):
            raise ValueError(f"a region's name is a string of 1 to {_LONGEST_NAME} characters")
        if not 0 < len(regions) == len(set(regions)) <= _MOST_REGIONS:
            raise ValueError(f"a Profiler takes 1 to {_MOST_REGIONS} different names of regions")
        if not 0 <= operator.index(events) <= _MOST_EVENTS:
            raise ValueError(f"events must be 0 to {_MOST_EVENTS}, not {events}")
        self._names, self._numba_type_ = regions, ProfilerType(regions, bool(enabled))
        self._room = events
        place = cuda.to_device if enabled and uses_gpu() else np.asarray
        self._arrays: tuple[Any, ...] = tuple(map(place, self._blank())) if enabled else ()

    def _blank(self) -> list[NDArray[np.int64]]:
        totals = np.zeros((STRIPES, len(self._names), len(TOTALS)), np.int64)
        totals[..., TOTALS.index("negated_fewest")] = np.iinfo(np.int64).min
        return [totals, np.zeros((self._room, len(EVENT)), np.int64), np.zeros(1, np.int64)]

    def _read(self) -> list[NDArray[np.int64]]:
        """Wait for the GPU, and return the totals, the events and their count."""
        if self._arrays and not isinstance(self._arrays[0], np.ndarray):
            cuda.synchronize()
            return [array.copy_to_host() for array in self._arrays]
        return list(self._arrays) or self._blank()

    def reset(self) -> None:
        """Forget what was recorded."""
        self._read()  # This waits for kernels that still record.
        for array, blank in zip(self._arrays, self._blank(), strict=False):
            if isinstance(array, np.ndarray):
                array[...] = blank
            else:
                array.copy_to_device(blank)

    @property
    def regions(self) -> dict[str, Region]:
        """The totals of each region, by name. Reading them waits for the GPU."""
        totals = self._read()[0]
        sums, highest = totals[..., :2].sum(0).tolist(), totals[..., 2:].max(0).tolist()
        return {
            name: Region(count, cycles, -negated if count else 0, most)
            for name, (count, cycles), (negated, most) in zip(
                self._names, sums, highest, strict=True
            )
        }

    def _rows(self) -> list[tuple[object, ...]]:
        regions = self.regions
        total = sum(region.cycles for region in regions.values()) or 1
        return [("region", "count", "cycles", "share", "mean", "fewest", "most")] + [
            (name, count, cycles, f"{cycles / total:.1%}", round(cycles / (count or 1)), *extremes)
            for name, (count, cycles, *extremes) in regions.items()
        ]

    def __str__(self) -> str:
        return tables.as_text(self._rows())

    def _repr_html_(self) -> str:
        return tables.as_html(self._rows())

    def trace(self) -> dict[str, Any]:
        """Return the passes in Chrome's trace format, with multiprocessors as the processes."""
        _, events, (taken,) = self._read()
        events = events[:taken].tolist()
        origin = min((event[EVENT.index("start")] for event in events), default=0)
        tracks: dict[tuple[int, int, int], int] = {}
        trace = [
            {
                "name": self._names[region],
                "ph": "X",
                "pid": unit + 1,
                "tid": tracks.setdefault((unit, block, warp), len(tracks) + 1),
                "ts": (start - origin) / 1e3,
                "dur": (end - start) / 1e3,
                "args": {"cycles": cycles},
            }
            for region, unit, block, warp, start, end, cycles in events
        ]

        def label(kind: str, unit: int, track: int, name: str) -> dict[str, object]:
            return {"name": kind, "ph": "M", "pid": unit + 1, "tid": track, "args": {"name": name}}

        trace += [label("process_name", unit, 0, f"SM {unit}") for unit in {t[0] for t in tracks}]
        trace += [
            label("thread_name", unit, track, f"block {block}, warp {warp}")
            for (unit, block, warp), track in tracks.items()
        ]
        notes = {"format": 1, "dropped_events": int(taken) - len(events)}
        return {"traceEvents": trace, "displayTimeUnit": "ns", "otherData": notes}

    def save_trace(self, path: "str | os.PathLike[str]") -> None:
        """Write the trace to `path`, as a JSON file that Perfetto opens."""
        Path(path).write_text(json.dumps(self.trace()))

    # As an argument of a kernel.

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self._numba_type_, *self._arrays

    @classmethod
    def _of_parts(cls, numba_type: ProfilerType, *arrays: object) -> "Profiler":
        made = cls(*numba_type.regions, enabled=False)
        made._numba_type_, made._arrays = numba_type, arrays
        return made

    _plain_parts = Composite._members
