"""A driver that asserts on everything that the real one forbids or leaves undefined."""

import contextlib
import itertools
import math
import os
from dataclasses import dataclass

from cuda.bindings.driver import CUresult

from devkit.memory.driver import OUT_OF_MEMORY, CudaAPIError

GRANULE = 4096
STEPS = ["reserve", "unreserve", "create", "release", "map", "allow_access", "unmap", "free_bytes"]
STEPS += ["create_event", "record", "is_complete", "wait", "allocate_segment", "free_segment"]


@dataclass(eq=False)
class Event:
    after: int = 0


class FakeDriver:
    """Kernels are numbered as they are launched, and finish in that order when told to."""

    granularity = GRANULE

    def __init__(self, total_bytes, has_vmm=True, device=0, addresses=math.inf):
        self.addresses = addresses  # This many bytes may be reserved at once.
        self.total_bytes, self.has_vmm, self.device = total_bytes, has_vmm, device
        self.ranges, self.handles, self.mappings, self.segments = {}, {}, {}, {}
        self.access, self.events, self.origins = {}, set(), {}
        self.kernels, self.finished, self.waits = [], 0, 0
        self.calls, self.peers = [], []
        self.failing, self.has_faulted, self.capturing = None, False, False
        self._numbers, self._next_segment = itertools.count(1), 1 << 30

    def launch(self, start, size, owner=None):
        assert (owner or self).is_accessible(start, size, self.device)
        self.kernels.append((start, size))

    def finish(self, count):
        self.finished = max(self.finished, min(count, len(self.kernels)))

    def is_busy(self, start, size):
        running = [kernel for gpu in (self, *self.peers) for kernel in gpu.kernels[gpu.finished :]]
        return any(s < start + size and start < s + n for s, n in running)

    def is_accessible(self, start, size, device=None):
        if not self.has_vmm:
            return any(s <= start and start + size <= s + n for s, n in self.segments.items())
        device = self.device if device is None else device
        granules = range(start - start % GRANULE, start + size, GRANULE)
        return all(device in self.access.get(granule, ()) for granule in granules)

    def held_bytes(self):
        return sum(self.handles.values()) + sum(self.segments.values())

    def holds_nothing(self):
        return not (self.ranges or self.handles or self.mappings or self.segments or self.events)

    def fail(self, step, after=0):
        """Once, at that step's next call but `after`."""
        self.failing = step and [step, after]

    def _step(self, name):
        self.calls.append(name)
        if self.has_faulted:
            raise CudaAPIError(CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel has faulted")
        if self.failing and self.failing[0] == name:
            self.failing[1] -= 1
            if self.failing[1] < 0:
                self.failing = None
                raise CudaAPIError(CUresult.CUDA_ERROR_UNKNOWN, f"{name} was made to fail")

    def _require_room(self, size):
        assert size > 0 and size % GRANULE == 0
        if size > self.total_bytes - self.held_bytes():
            raise CudaAPIError(OUT_OF_MEMORY, "the card is full")

    def current(self):
        return contextlib.nullcontext()

    def is_capturing(self):
        return self.capturing

    def free_bytes(self):
        self._step("free_bytes")
        return self.total_bytes - self.held_bytes()

    def allocate_segment(self, size):
        self._step("allocate_segment")
        self._require_room(size)
        address = self._next_segment  # end to end, to tempt the allocator into merging them
        self.segments[address], self._next_segment = size, address + size
        return address

    def free_segment(self, address):
        self._step("free_segment")
        assert not self.is_busy(address, self.segments.pop(address))

    def reserve(self, size):
        self._step("reserve")
        assert self.has_vmm and size > 0 and size % GRANULE == 0
        if size + sum(self.ranges.values()) > self.addresses:
            raise CudaAPIError(OUT_OF_MEMORY, "the addresses are used up")
        address = (next(self._numbers) << 40) + GRANULE
        self.ranges[address] = size
        return address

    def unreserve(self, address, size):
        self._step("unreserve")
        assert self.ranges.pop(address) == size
        assert not any(address <= mapped < address + size for mapped in self.mappings)

    def create(self, size):
        self._step("create")
        self._require_room(size)
        self.handles[handle := next(self._numbers)] = size
        return handle

    def release(self, handle):
        self._step("release")
        assert handle not in self.mappings.values()
        del self.handles[handle]

    def export_descriptor(self, handle):
        self._step("export_descriptor")
        reading, writing = os.pipe()
        os.write(writing, b"%d %d" % (handle, self.handles[handle]))
        os.close(writing)
        return reading

    def import_descriptor(self, descriptor):
        self._step("import_descriptor")
        handle = next(self._numbers)
        self.origins[handle], self.handles[handle] = map(int, os.read(descriptor, 99).split())
        return handle

    def map(self, address, size, handle):
        self._step("map")
        assert self.handles[handle] == size and address % GRANULE == 0
        assert any(s <= address and address + size <= s + n for s, n in self.ranges.items())
        granules = range(address, address + size, GRANULE)
        assert not self.access.keys() & granules and handle not in self.mappings.values()
        self.mappings[address] = handle
        self.access |= {granule: set() for granule in granules}

    def allow_access(self, address, size, devices):
        self._step("allow_access")
        end = address
        while end < address + size:
            end += self.handles[self.mappings[end]]
        assert end == address + size
        for granule in range(address, end, GRANULE):
            self.access[granule].update(devices)

    def unmap(self, address, size):
        self._step("unmap")
        assert self.handles[self.mappings.pop(address)] == size and not self.is_busy(address, size)
        for granule in range(address, address + size, GRANULE):
            del self.access[granule]

    def create_event(self):
        self._step("create_event")
        self.events.add(event := Event())
        return event

    def destroy_event(self, event):
        self.events.remove(event)

    def record(self, event):
        self._step("record")
        assert event in self.events and not self.capturing
        event.after = len(self.kernels)

    def is_complete(self, event):
        self._step("is_complete")
        assert event in self.events and not self.capturing
        return event.after <= self.finished

    def wait(self, event):
        self._step("wait")
        assert event in self.events and not self.capturing
        self.waits += event.after > self.finished
        self.finish(event.after)

    def synchronize(self):
        self._step("synchronize")
        self.waits += 1
        self.finish(len(self.kernels))
