"""Any program, with a failure at any driver step: no overlap, no early reuse, no leak."""

import contextlib
import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from devkit.memory.arena import Arena
from devkit.memory.driver import OUT_OF_MEMORY, CudaAPIError
from devkit.memory.settings import Settings
from devkit.memory.sizes import round_up

from .fake_driver import GRANULE, STEPS, FakeDriver

pytestmark = pytest.mark.usefixtures("young_collections_only")

TOTAL, LARGEST_CHUNK = 512 * GRANULE, 8 * GRANULE
SIZES = st.one_of(
    st.sampled_from([0, 1, GRANULE - 1, GRANULE + 1, 40 * GRANULE]),
    *(st.integers(0, most) for most in (GRANULE, 64 * GRANULE, TOTAL)),
)
FAILURES = st.just((None,)) | st.tuples(st.sampled_from(STEPS), st.integers(0, 2))


class Program(RuleBasedStateMachine):
    has_vmm, addresses = True, math.inf

    def __init__(self):
        super().__init__()
        self.driver = FakeDriver(TOTAL, self.has_vmm, addresses=self.addresses)
        self.peer = FakeDriver(TOTAL, device=1)
        self.driver.peers.append(self.peer)
        self.arena, self.gpus = Arena(self.driver), [self.driver]
        self.live, self.growable, self.limit = {}, [], TOTAL

    @contextlib.contextmanager
    def failing(self, failure, size=0):
        self.driver.fail(*failure)
        try:
            yield
        except CudaAPIError as error:
            if error.code != OUT_OF_MEMORY:
                assert "was made to fail" in str(error)
            elif "addresses" in str(error):
                left = self.driver.addresses - sum(self.driver.ranges.values())
                assert left < size + 2 * LARGEST_CHUNK or "for this array" in str(error)
            elif self.has_vmm and not self.driver.capturing:
                sizes = [*self.live.values(), size]
                assert sum(n + 2 * min(n + GRANULE, LARGEST_CHUNK) for n in sizes) > self.limit
        self.driver.fail(None)

    def own(self, start, size):
        others = [(s, n) for s, n in self.live.items() if s != start]
        assert all(start + size <= s or s + n <= start for s, n in others)
        self.live[start] = size

    @rule(size=SIZES, failure=FAILURES)
    def allocate(self, size, failure):
        mapped = self.driver.held_bytes()
        with self.failing(failure, size):
            start = self.arena.allocate(size)
            assert start not in self.live and not self.driver.is_busy(start, size)
            self.own(start, max(size, 1))
        assert self.driver.held_bytes() <= max(self.limit, mapped)

    @precondition(lambda self: self.has_vmm)
    @rule(failure=FAILURES)
    def open_growable(self, failure):
        with self.failing(failure):
            self.growable.append(self.arena.open_growable(TOTAL))
            self.own(self.growable[-1], 0)

    @precondition(lambda self: self.growable)
    @rule(data=st.data(), size=SIZES, failure=FAILURES)
    def grow(self, data, size, failure):
        start = data.draw(st.sampled_from(self.growable))
        with self.failing(failure, size):
            self.arena.extend_growable(start, size)
            self.own(start, max(size, self.live[start]))

    @precondition(lambda self: self.live)
    @rule(data=st.data(), is_in_use=st.booleans())
    def free(self, data, is_in_use):
        start = data.draw(st.sampled_from(list(self.live)))
        size = self.live.pop(start)
        if is_in_use:
            data.draw(st.sampled_from(self.gpus)).launch(start, size, self.driver)
        self.growable = [other for other in self.growable if other != start]
        self.arena.free(start)

    @rule(data=st.data())
    def finish_a_kernel(self, data):
        gpu = data.draw(st.sampled_from(self.gpus))
        gpu.finish(gpu.finished + 1)

    @rule(failure=FAILURES)
    def tidy(self, failure):
        waits = self.driver.waits
        with self.failing(failure):
            self.arena.tidy()
        assert self.driver.waits == waits

    @rule(failure=FAILURES)
    def trim(self, failure):
        with self.failing(failure):
            self.arena.trim()
            assert self.live or self.driver.capturing or not self.driver.held_bytes()

    @rule(capturing=st.sampled_from([False, False, True]))
    def capture(self, capturing):
        self.driver.capturing = capturing

    @precondition(lambda self: self.has_vmm)
    @rule(failure=FAILURES)
    def add_the_peer(self, failure):
        with self.failing(failure):
            self.arena.add_peer(self.peer)
            self.gpus = [self.driver, self.peer]

    @rule(
        limit=st.sampled_from([TOTAL // 2, TOTAL]), cache=st.integers(0, TOTAL), guard=st.booleans()
    )
    def configure(self, limit, cache, guard):
        self.arena.configure(Settings.read(limit=limit, cache=cache, guard=guard and self.has_vmm))
        self.limit = limit

    @invariant()
    def accounts_are_right(self):
        stats = self.arena.stats()
        assert stats.live_bytes == sum(round_up(n, 512) for n in self.live.values())
        assert stats.live_blocks == len(self.live)
        assert stats.mapped_bytes == self.driver.held_bytes() <= stats.peak_mapped_bytes
        assert stats.live_bytes <= stats.peak_live_bytes
        for gpu in self.gpus:
            assert all(self.driver.is_accessible(*b, gpu.device) for b in self.live.items())

    def teardown(self):
        self.driver.capturing = False
        self.driver.fail(None)
        self.arena.close()
        self.arena.unreserve()
        assert self.driver.holds_nothing() and self.peer.holds_nothing()


class ProgramOnSegments(Program):
    has_vmm = False


class ProgramWithFewAddresses(Program):
    addresses = 3 * TOTAL // 2


TestProgramWithFewAddresses = ProgramWithFewAddresses.TestCase
TestProgram, TestProgramOnSegments = Program.TestCase, ProgramOnSegments.TestCase
TestProgram.settings = settings(max_examples=200, stateful_step_count=60)
