"""The blocks that nobody owns: in quarantine, then ready for their own size, then merged."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator

from .chunks import Chunks
from .driver import OUT_OF_MEMORY, CudaAPIError, Driver
from .growth import Growth
from .quarantine import Quarantine
from .regions import Regions
from .segments import Segments
from .store import Store
from .zones import Zones

# A fence costs more than the rest of an allocation, so small blocks share one.
_BLOCKS_A_FENCE, _GRANULES_A_FENCE = 64, 8


class Pool:
    """Finds room for blocks, for one thread at a time. It tells `on_remap` of bytes (un)mapped."""

    def __init__(
        self, driver: Driver, is_deferring: Callable[[], bool], on_remap: Callable[[int], None]
    ) -> None:
        self._driver, self._is_deferring, self._on_remap = driver, is_deferring, on_remap
        self._growth = Growth(driver.granularity)
        self._bytes_a_fence = _GRANULES_A_FENCE * driver.granularity
        self.chunks, self.quarantine = Chunks(driver), Quarantine(driver)
        self._store: Store = Zones(driver, self.chunks) if driver.has_vmm else Segments(driver)
        self._regions = Regions(driver, self.chunks)
        self._ended_regions: list[int] = []
        self.ready: defaultdict[int, list[int]] = defaultdict(list)
        self.limit = driver.total_bytes
        self.mapped_bytes = self.peak_mapped_bytes = 0

    def is_paused(self) -> bool:
        """Return whether cleanup is deferred or a graph is being captured.

        Nothing is then fenced or waited for, and memory is unmapped only to avoid failing.
        """
        return self._is_deferring() or self._driver.is_capturing()

    def reuse(self, size: int) -> int | None:
        """Return a block that is mapped and safe to use already, or None if there is none."""
        quarantine = self.quarantine
        is_due = (
            quarantine.unfenced_bytes >= self._bytes_a_fence
            or len(quarantine.unfenced) >= _BLOCKS_A_FENCE
        )
        if (is_due or quarantine.fenced) and not self.is_paused():
            if is_due:
                quarantine.fence()
            self._release()
            if ready := self.ready.get(size):
                return ready.pop()
        return self._store.take(size)

    def place(self, size: int, peak_live_bytes: int) -> int:
        """Return a block when `reuse` has none, by merging, waiting or mapping more."""
        growth, quarantine = self._growth, self.quarantine
        growth.note_shortage(peak_live_bytes)
        ready_bytes = sum(held * len(starts) for held, starts in self.ready.items())
        if growth.should_merge(ready_bytes, self.limit):
            self._merge_ready()
        if start := self._store.take(size):
            return start
        while growth.should_wait(size, quarantine, self.limit) and not self.is_paused():
            if quarantine.unfenced:
                quarantine.fence()
            quarantine.wait(0)
            self._release()
            self._merge_ready()
            if start := self._store.take(size):
                return start
        with self._remapping():
            return self._store.grow(size, self._make_room)

    def preload(self, size: int) -> None:
        with self._remapping():
            self._store.preload(size, self._make_room)

    def open_region(self, capacity: int, size: int, ends_at_the_edge: bool) -> int:
        if not self._driver.has_vmm:
            raise RuntimeError(
                "guarded and growable arrays need virtual memory management, "
                f"which GPU {self._driver.device} lacks"
            )
        self.settle(wait=False)
        address = self._regions.open(capacity, ends_at_the_edge)
        try:
            self.extend_region(address, size)
        except BaseException:
            self._ended_regions.append(address)
            self._close_ended_regions()
            raise
        return address

    def extend_region(self, address: int, size: int) -> None:
        self._growth.note_record()
        with self._remapping():
            self._regions.extend(address, size, self._make_room)

    def settle(self, wait: bool) -> None:
        """Merge the freed blocks that the GPU is done with, or will be."""
        if not self.is_paused():
            if self.quarantine.unfenced:
                self.quarantine.fence()
            if wait:
                self.quarantine.wait(-1)
            self._release()
        self._merge_ready()

    def shed(self, size: int) -> None:
        if not self.is_paused():
            with self._remapping():
                self._store.shed(size)
                self.chunks.release_loose()

    def close(self) -> None:
        """Give back all memory, but no address. After a device fault, the driver refuses steps."""
        for driver in list(self.quarantine.drivers):
            with contextlib.suppress(CudaAPIError):
                self.quarantine.remove(driver)
        self.ready.clear()
        with contextlib.suppress(CudaAPIError), self._remapping():
            self._store.close()
            self.chunks.close()

    def unreserve(self) -> None:
        with contextlib.suppress(CudaAPIError):
            self._ended_regions = list(self._regions)
            self._close_ended_regions()
            self._store.unreserve()

    def _release(self) -> None:
        ready, regions = self.ready, self._regions
        for start, size in self.quarantine.release():
            (self._ended_regions if start in regions else ready[size]).append(start)
        if self._ended_regions:
            self._close_ended_regions()

    def _close_ended_regions(self) -> None:
        while self._ended_regions:
            with self._remapping():
                self._regions.close(self._ended_regions[-1])
                self._ended_regions.pop()

    def _merge_ready(self) -> None:
        while self.ready:
            size, starts = self.ready.popitem()
            for start in starts:
                self._store.give(start, size)
            starts.clear()  # An allocation that a finalizer has interrupted may hold this list.

    def _make_room(self, size: int) -> None:
        """Shed idle memory so that `size` more bytes fit the budget, or raise out of memory."""
        if not size:
            return
        mapped = self._store.mapped_bytes
        available = mapped + self._driver.free_bytes()
        budget = min(self.limit, available)
        if mapped + size - self._store.idle_bytes > budget:
            raise CudaAPIError(OUT_OF_MEMORY, "no room")
        if not self.is_paused():
            budget = self._growth.budget(self.peak_mapped_bytes, available, self.limit)
        self._store.shed(mapped + size - budget)

    @contextlib.contextmanager
    def _remapping(self) -> Iterator[None]:
        try:
            with self._driver.current():
                yield
        finally:
            if change := self._store.mapped_bytes - self.mapped_bytes:
                self.mapped_bytes += change
                self.peak_mapped_bytes = max(self.peak_mapped_bytes, self.mapped_bytes)
                self._on_remap(change)
