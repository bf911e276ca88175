import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from devkit.memory import arena as arena_module
from devkit.memory.arena import Arena, Stats
from devkit.memory.driver import OUT_OF_MEMORY, CudaAPIError

from .fake_driver import GRANULE, FakeDriver

CHUNK = 2 * GRANULE
TOTAL = 64 * CHUNK
STEPS = ["create", "map", "allow_access", "create_event", "record", "is_complete", "wait"]


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    monkeypatch.setattr(arena_module.gc, "collect", lambda: None)


class Program(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.driver, self.live = FakeDriver(TOTAL), []
        self.arena = Arena(self.driver, CHUNK)

    @rule(
        size=st.integers(0, 2 * CHUNK) | st.integers(0, TOTAL),
        failing=st.none() | st.sampled_from(STEPS),
    )
    def allocate(self, size, failing):
        self.driver.failing = failing
        try:
            start, length = self.arena.allocate(size)
        except CudaAPIError as error:
            if error.code == OUT_OF_MEMORY:  # only if the live blocks, with their ends, fill it
                assert sum(n + 2 * CHUNK for _, n in [*self.live, (0, size)]) > TOTAL
        else:
            assert length >= size and start % 512 == 0 and not self.driver.is_busy(start, length)
            assert all(start + length <= s or s + n <= start for s, n in self.live)
            self.live.append((start, length))
        self.driver.failing = None

    @precondition(lambda self: self.live)
    @rule(data=st.data(), is_in_use=st.booleans())
    def free(self, data, is_in_use):
        block = self.live.pop(data.draw(st.integers(0, len(self.live) - 1)))
        if is_in_use:
            self.driver.launch(*block)
        self.arena.free(block)

    @rule()
    def finish_a_kernel(self):
        self.driver.finish(self.driver.finished + 1)

    @rule()
    def trim(self):
        self.arena.trim()
        assert self.live or not self.driver.handles

    @invariant()
    def accounts_are_right(self):
        assert self.arena.stats() == Stats(
            sum(n for _, n in self.live), TOTAL - self.driver.free_bytes()
        )
        assert all(self.driver.is_accessible(*block) for block in self.live)

    def teardown(self):
        self.arena.close()
        assert self.driver.holds_nothing()


TestProgram = Program.TestCase


@pytest.fixture
def driver():
    return FakeDriver(TOTAL)


@pytest.fixture
def arena(driver):
    return Arena(driver, CHUNK)


def test_a_block_is_reused_only_after_its_kernels(driver, arena):
    first = arena.allocate(100)
    driver.launch(*first)
    arena.free(first)
    assert arena.allocate(100) != first and not driver.waits
    driver.finish(1)
    assert arena.allocate(100) == first


def test_a_host_that_runs_ahead_waits_and_does_not_fill_the_card(driver, arena):
    for _ in range(200):
        block = arena.allocate(4 * CHUNK)
        driver.launch(*block)
        arena.free(block)
    assert arena.stats().mapped_bytes <= 36 * CHUNK
    assert len(driver.kernels) - driver.finished > 2  # and the GPU never ran dry


def test_scattered_free_blocks_serve_one_large_request(arena):
    blocks = [arena.allocate(CHUNK) for _ in range(64)]
    for block in blocks[::2]:
        arena.free(block)
    arena.allocate(32 * CHUNK)
    assert arena.stats() == Stats(TOTAL, TOTAL)


@pytest.mark.parametrize("size", [TOTAL, 2**63])
def test_out_of_memory_gives_the_figures_and_leaks_nothing(arena, size):
    arena.allocate(512)
    with pytest.raises(
        CudaAPIError, match=f"{size} bytes requested, with 512 live, {CHUNK} mapped"
    ):
        arena.allocate(size)
    assert arena.allocate(TOTAL - 512)


def test_a_negative_size(arena):
    with pytest.raises(ValueError, match="-20 bytes"):
        arena.allocate(-20)
