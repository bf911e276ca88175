"""One device's address range, and the blocks handed out of it."""

import contextlib
import gc
import threading
from collections import deque
from dataclasses import dataclass

from .chunks import Chunks
from .driver import OUT_OF_MEMORY, CudaAPIError, Driver
from .free_list import FreeList
from .quarantine import Block, Quarantine

ALIGNMENT = 512
CHUNK_BYTES = 32 << 20
# Addresses cost nothing, and spare ones let a large block start past scattered small ones.
_ADDRESSES_PER_BYTE = 8
# A host that runs ahead of the GPU frees blocks that cannot be reused yet. Past this many
# requests' worth, and this many chunks, it waits for the oldest rather than mapping more.
_REQUESTS_AHEAD, _CHUNKS_AHEAD = 4, 32


@dataclass(frozen=True)
class Stats:
    """Bytes in live arrays, each rounded up to 512, and bytes of the GPU's memory held."""

    live_bytes: int = 0
    mapped_bytes: int = 0


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Arena:
    def __init__(self, driver: Driver, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._driver = driver
        self._chunk_bytes = _round_up(chunk_bytes, driver.granularity)
        self._size = _round_up(driver.total_bytes * _ADDRESSES_PER_BYTE, self._chunk_bytes)
        self._base = driver.reserve(self._size)
        self._free = FreeList(self._base, self._size)
        self._chunks = Chunks(driver, self._base, self._chunk_bytes)
        self._quarantine = Quarantine(driver)
        self._live_bytes = 0
        self._lock = threading.RLock()
        self._freed: deque[Block] = deque()

    def free(self, block: Block) -> None:
        """Only queues: finalizers run inside the garbage collector and in stream callbacks."""
        self._freed.append(block)

    def allocate(self, size: int) -> Block:
        if size < 0:
            raise ValueError(f"cannot allocate {size} bytes")
        rounded = _round_up(max(size, 1), ALIGNMENT)
        with self._lock:
            start = self._place(rounded)
            if start is None and rounded <= self._driver.total_bytes:
                gc.collect()
                self.trim()
                start = self._place(rounded)
            if start is None:
                raise CudaAPIError(
                    OUT_OF_MEMORY,
                    f"out of memory: {size} bytes requested, with {self._live_bytes} live, "
                    f"{self._chunks.mapped_bytes} mapped and {self._driver.free_bytes()} free",
                )
            self._live_bytes += rounded
            return start, rounded

    def stats(self) -> Stats:
        with self._lock:
            self._accept_freed()
            return Stats(self._live_bytes, self._chunks.mapped_bytes)

    def free_and_total_bytes(self) -> tuple[int, int]:
        with self._lock:
            self._reclaim(wait=False)
            return self._driver.free_bytes() + self._chunks.idle_bytes, self._driver.total_bytes

    def trim(self) -> int:
        """Wait for freed blocks, unmap the chunks that hold no live one, and return their bytes."""
        with self._lock:
            mapped = self._chunks.mapped_bytes
            self._reclaim(wait=True)
            self._chunks.unmap_idle()
            return mapped - self._chunks.mapped_bytes

    def close(self) -> None:
        """Give everything back, live blocks too."""
        with self._lock:
            # After a device fault these fail, and no kernel is left to wait for.
            with contextlib.suppress(CudaAPIError):
                self._driver.synchronize()
                self._quarantine.close()
            self._chunks.unmap_all()
            self._driver.unreserve(self._base, self._size)

    def _accept_freed(self) -> None:
        while self._freed:
            block = self._freed.popleft()
            self._live_bytes -= block[1]
            self._quarantine.add(block)

    def _reclaim(self, wait: bool) -> None:
        self._accept_freed()
        self._quarantine.fence()
        while self._reclaim_oldest(wait):
            pass

    def _reclaim_oldest(self, wait: bool) -> bool:
        blocks = self._quarantine.release_oldest(wait)
        for block in blocks:
            self._chunks.leave(*block)
            self._free.give(*block)
        return bool(blocks)

    def _place(self, size: int) -> int | None:
        """None if the GPU has no room."""
        if size > self._driver.total_bytes:
            return None
        self._reclaim(wait=False)
        allowance = max(_REQUESTS_AHEAD * size, _CHUNKS_AHEAD * self._chunk_bytes)
        start = self._free.find(size)
        while self._quarantine.bytes >= allowance and not (
            start and self._chunks.are_mapped(start, size)
        ):
            self._reclaim_oldest(wait=True)
            start = self._free.find(size)
        if start is None:
            return None
        try:
            self._chunks.use(start, size)
        except CudaAPIError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return None
        self._free.take(start, size)
        return start
