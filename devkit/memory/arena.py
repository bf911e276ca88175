"""One GPU's live blocks, for any number of threads."""

import contextlib
import gc
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from logging import DEBUG
from typing import TypeVar

from .addresses import OutOfAddresses
from .collector import without_collector
from .driver import OUT_OF_MEMORY, CudaAPIError, Driver
from .journal import Journal, Sample, logger
from .pool import Pool
from .quarantine import Block
from .settings import Settings
from .sizes import ALIGNMENT, round_up

T = TypeVar("T")


@dataclass(frozen=True)
class Stats:
    """The allocator's figures for one GPU.

    `live_bytes` counts the `live_blocks`, each rounded up to 512, and `mapped_bytes` is the GPU
    memory held for them and for the cache. `allocations` counts every block ever handed out.
    `peak_live_bytes` and `peak_mapped_bytes` are the highest figures since `reset_peaks`.
    """

    live_bytes: int = 0
    mapped_bytes: int = 0
    peak_live_bytes: int = 0
    peak_mapped_bytes: int = 0
    live_blocks: int = 0
    allocations: int = 0


class Arena:
    """Hands out blocks and takes them back. While `is_deferring()`, no freed block is reused."""

    def __init__(self, driver: Driver, is_deferring: Callable[[], bool] = bool) -> None:
        self.driver, self.journal = driver, Journal(driver.device)
        self._pool = Pool(driver, is_deferring, self._note_remap)
        self._quarantine = self._pool.quarantine
        self._ready: dict[int, list[int]] = self._pool.ready
        self._lock = threading.RLock()
        self._live: dict[int, tuple[int, int]] = {}  # Each size and serial number, by address.
        self._live_bytes = self._peak_live_bytes = self._allocations = 0
        self._cache_bytes = driver.total_bytes
        self._is_guarding = self._is_untidy = self._is_closed = False
        self._freed: deque[int] = deque()
        # It only queues: finalizers run inside the garbage collector and in stream callbacks.
        self.free = self._freed.append

    def configure(self, settings: Settings) -> None:
        limit, cache, initial = settings.in_bytes(self.driver.total_bytes)
        if settings.guard and not self.driver.has_vmm:
            raise ValueError(f"guard needs virtual memory, which GPU {self.driver.device} lacks")
        with self._lock:
            self._pool.limit, self._cache_bytes = limit, cache
            self._is_guarding, self.journal.is_tracing = settings.guard, settings.trace
            self._ready = {} if settings.guard else self._pool.ready
            self._is_untidy = True
            lacking = round_up(initial - self._pool.mapped_bytes, ALIGNMENT)
        if lacking > 0:
            self._insist(initial, self._pool.preload, lacking)

    def allocate(self, size: int) -> int:
        """Return the address of a new block, or raise CudaAPIError with the figures."""
        if size < 0:
            raise ValueError(f"cannot allocate {size} bytes")
        rounded = (size + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT
        with self._lock:
            if self._freed:
                self._accept_freed()
            if ready := self._ready.get(rounded):
                try:
                    block = ready.pop()
                except IndexError:  # The collector is still on, and a finalizer came in between.
                    pass
                else:
                    return self._hand_out(block, rounded)
            if not (self._is_guarding or self._is_closed) and (
                start := without_collector(self._pool.reuse, rounded)
            ):
                return self._hand_out(start, rounded)
        return self._insist(size, self._place, size, rounded)

    def open_growable(self, capacity: int) -> int:
        """Return the address of an empty block that may grow to `capacity`."""
        return self._exclusively(
            lambda: self._hand_out(self._pool.open_region(capacity, 0, False), 0)
        )

    def extend_growable(self, address: int, size: int) -> None:
        def extend() -> None:
            held, serial = self._live[address]
            if (more := round_up(size, ALIGNMENT) - held) > 0:
                self._pool.settle(wait=False)
                self._pool.extend_region(address, size)
                self._live[address] = held + more, serial
                self._live_bytes += more
                self._peak_live_bytes = max(self._peak_live_bytes, self._live_bytes)
                self._note("grow", address, more)

        self._insist(size, extend)

    def tidy(self) -> None:
        """Bring the cache under its ceiling, as far as that needs no wait."""
        if (self._freed or self._is_untidy) and self._lock.acquire(blocking=False):
            try:
                self._accept_freed()
                self._is_untidy = False
                if self._excess() > 0:
                    self._exclusively(self._shed_excess)
            except CudaAPIError:  # Whatever Numba is about to do will report a device fault.
                pass
            finally:
                self._lock.release()

    def trim(self) -> int:
        """Wait for freed blocks, give back the idle memory, and return its bytes."""

        def trim() -> int:
            mapped = self._pool.mapped_bytes
            self._pool.settle(wait=True)
            self._pool.shed(mapped)
            return mapped - self._pool.mapped_bytes

        return self._exclusively(trim)

    def stats(self) -> Stats:
        with self._lock:
            self._accept_freed()
            now = self._live_bytes, self._pool.mapped_bytes
            peaks = self._peak_live_bytes, self._pool.peak_mapped_bytes
            return Stats(*now, *peaks, len(self._live), self._allocations)

    def reset_peaks(self) -> None:
        with self._lock:
            self._accept_freed()
            self._peak_live_bytes = self._live_bytes
            self._pool.peak_mapped_bytes = self._pool.mapped_bytes

    def free_and_total_bytes(self) -> tuple[int, int]:
        stats, limit = self.stats(), self._pool.limit
        available = min(limit, stats.mapped_bytes + self.driver.free_bytes())
        return max(available - stats.live_bytes, 0), limit

    def live_blocks(self) -> dict[int, tuple[int, int]]:
        """Return the size and serial number of each live block, by its address."""
        return self._exclusively(self._live.copy)

    def samples(self) -> list[Sample]:
        return self._exclusively(lambda: list(self.journal.samples))

    def inspect_block(self, start: int, serial: int, look: Callable[[Pool], T]) -> T:
        """Return `look(pool)` while a block surely lives, or raise LookupError if it is freed."""
        with self._lock:
            self._accept_freed()
            if self._is_closed or self._live.get(start, (0, 0))[1] != serial:
                raise LookupError(start)
            return look(self._pool)

    def count_unfenced(self) -> int:
        """Return how many blocks have been freed since the last fence."""
        return self._exclusively(lambda: len(self._quarantine.unfenced))

    def revive(self, first: int) -> list[Block]:
        """Make live again the blocks freed since `count_unfenced`, with no fence between."""

        def revive() -> list[Block]:
            blocks = self._quarantine.withdraw(first)
            return [(self._hand_out(start, size), size) for start, size in blocks]

        return self._exclusively(revive)

    def add_peer(self, peer: Driver) -> None:
        """Let another GPU reach every block, and make freed blocks wait for that GPU too."""

        def add() -> None:
            if all(driver.device != peer.device for driver in self._quarantine.drivers):
                self._pool.chunks.add_device(peer.device)
                self._quarantine.drivers.append(peer)

        self._exclusively(add)

    def remove_peer(self, device: int) -> None:
        def remove() -> None:
            for peer in [d for d in self._quarantine.drivers[1:] if d.device == device]:
                self._pool.chunks.remove_device(device)
                with contextlib.suppress(CudaAPIError):  # It may have faulted.
                    self._quarantine.remove(peer)

        self._exclusively(remove)

    def close(self) -> None:
        """Give back all memory, that of live blocks too. The addresses wait for `unreserve`."""
        with self._lock:
            self._exclusively(self._pool.close)
            self._is_closed, self._cache_bytes = True, self.driver.total_bytes

    def unreserve(self) -> None:
        self._pool.unreserve()

    def _exclusively(self, action: Callable[..., T], *args: object) -> T:
        """Run an action under the lock, with the collector off: a finalizer may allocate."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError(f"the memory of GPU {self.driver.device} has been reset")
            if self._freed:
                self._accept_freed()
            return without_collector(action, *args)

    def _insist(self, size: int, action: Callable[..., T], *args: object) -> T:
        """Run an action that needs `size` bytes, and do more to find them each time it cannot."""
        cause = ""
        for attempt in range(3 if size <= self._pool.limit else 0):
            if attempt == 1:
                self._exclusively(self._pool.settle, True)
            elif attempt == 2:
                gc.collect()
                self.trim()
            try:
                return self._exclusively(action, *args)
            except CudaAPIError as error:
                if error.code != OUT_OF_MEMORY:
                    raise
                cause = f"; {error.msg}" if isinstance(error, OutOfAddresses) else ""
        stats, limit = self.stats(), self._pool.limit
        self._note("out of memory for", 0, size)
        raise CudaAPIError(
            OUT_OF_MEMORY,
            f"out of memory: {size} bytes requested, with {stats.live_bytes} live, "
            f"{stats.mapped_bytes} mapped and {self.driver.free_bytes()} free"
            + (f"; the limit is {limit}" if limit < self.driver.total_bytes else "")
            + ("; cleanup is deferred or a graph is being captured" * self._pool.is_paused())
            + cause,
        )

    def _place(self, size: int, rounded: int) -> int:
        pool = self._pool
        if self._is_guarding:
            start = pool.open_region(size or 1, size or 1, True)
        else:
            start = pool.place(rounded, max(self._peak_live_bytes, self._live_bytes + rounded))
        return self._hand_out(start, rounded)

    def _hand_out(self, start: int, size: int) -> int:
        self._allocations += 1
        self._live[start] = size, self._allocations
        self._live_bytes += size
        if self._live_bytes > self._peak_live_bytes:
            self._peak_live_bytes = self._live_bytes
        if self.journal.is_tracing or logger.isEnabledFor(DEBUG):
            self._note("allocate", start, size)
        return start

    def _accept_freed(self) -> None:
        freed, quarantine = self._freed, self._quarantine
        while freed:
            try:
                start = freed.popleft()
            except IndexError:  # A finalizer came in between, and drained the queue.
                break
            size = self._live.pop(start)[0]
            block = start, size  # Making this may run a finalizer, which may replace `unfenced`.
            self._live_bytes -= size
            quarantine.unfenced.append(block)
            quarantine.unfenced_bytes += size
            if self.journal.is_tracing or logger.isEnabledFor(DEBUG):
                self._note("free", start, size)
        self._is_untidy = True

    def _excess(self) -> int:
        kept = min(self._live_bytes + self._cache_bytes, self._pool.limit)
        return self._pool.mapped_bytes - kept

    def _shed_excess(self) -> None:
        self._pool.settle(wait=False)
        self._pool.shed(self._excess())
        is_stuck = not self._quarantine.bytes and not self._pool.is_paused()
        self._is_untidy = self._excess() > 0 and not is_stuck

    def _note_remap(self, change: int) -> None:
        self._is_untidy = True
        self._note("map" if change > 0 else "unmap", 0, abs(change))

    def _note(self, event: str, address: int, size: int) -> None:
        self.journal.note(event, address, size, self._live_bytes, self._pool.mapped_bytes)
