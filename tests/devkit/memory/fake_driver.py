"""A driver that asserts on everything that the real one forbids or leaves undefined."""

import itertools
from dataclasses import dataclass

from cuda.bindings.driver import CUresult

from devkit.memory.driver import OUT_OF_MEMORY, CudaAPIError

GRANULE = 4096


@dataclass(eq=False)
class Event:
    after: int = 0


class FakeDriver:
    """Kernels are numbered as they are launched, and finish in that order when told to."""

    granularity = GRANULE

    def __init__(self, total_bytes):
        self.total_bytes = total_bytes
        self.ranges, self.handles, self.mappings = {}, {}, {}
        self.accessible, self.events = set(), set()
        self.kernels, self.finished, self.waits = [], 0, 0
        self.failing = None
        self._numbers = itertools.count(1)

    def launch(self, start, size):
        assert self.is_accessible(start, size)
        self.kernels.append((start, size))

    def finish(self, count):
        self.finished = max(self.finished, min(count, len(self.kernels)))

    def is_busy(self, start, size):
        return any(s < start + size and start < s + n for s, n in self.kernels[self.finished :])

    def is_accessible(self, start, size):
        return self.accessible.issuperset(range(start - start % GRANULE, start + size, GRANULE))

    def holds_nothing(self):
        return not (self.ranges or self.handles or self.mappings or self.events)

    def _step(self, name):
        if self.failing == name:
            self.failing = None
            raise CudaAPIError(CUresult.CUDA_ERROR_UNKNOWN, f"{name} was made to fail")

    def free_bytes(self):
        return self.total_bytes - sum(self.handles.values())

    def reserve(self, size):
        address = next(self._numbers) << 40
        self.ranges[address] = size
        return address

    def unreserve(self, address, size):
        assert self.ranges.pop(address) == size
        assert not any(address <= mapped < address + size for mapped in self.mappings)

    def create(self, size):
        self._step("create")
        assert size > 0 and size % GRANULE == 0
        if size > self.free_bytes():
            raise CudaAPIError(OUT_OF_MEMORY, "cuMemCreate")
        self.handles[handle := next(self._numbers)] = size
        return handle

    def release(self, handle):
        assert handle not in self.mappings.values()
        del self.handles[handle]

    def map(self, address, size, handle):
        self._step("map")
        assert self.handles[handle] == size and address % GRANULE == 0
        assert any(s <= address and address + size <= s + n for s, n in self.ranges.items())
        assert address not in self.mappings and handle not in self.mappings.values()
        self.mappings[address] = handle

    def allow_access(self, address, size):
        self._step("allow_access")
        assert self.handles[self.mappings[address]] == size
        self.accessible.update(range(address, address + size, GRANULE))

    def unmap(self, address, size):
        assert self.handles[self.mappings.pop(address)] == size and not self.is_busy(address, size)
        self.accessible.difference_update(range(address, address + size, GRANULE))

    def create_event(self):
        self._step("create_event")
        self.events.add(event := Event())
        return event

    def destroy_event(self, event):
        self.events.remove(event)

    def record(self, event):
        self._step("record")
        event.after = len(self.kernels)

    def is_complete(self, event):
        self._step("is_complete")
        return event.after <= self.finished

    def wait(self, event):
        self._step("wait")
        self.waits += event.after > self.finished
        self.finish(event.after)

    def synchronize(self):
        self.waits += 1
        self.finish(len(self.kernels))
