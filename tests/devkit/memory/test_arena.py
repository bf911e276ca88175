import gc
import itertools
import logging
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from devkit.memory.arena import Arena, Stats
from devkit.memory.driver import CudaAPIError
from devkit.memory.pointer import Pointer
from devkit.memory.reports import describe_live_blocks, draw
from devkit.memory.settings import Settings

from .fake_driver import GRANULE, STEPS, FakeDriver

pytestmark = pytest.mark.usefixtures("young_collections_only")

CHUNK, LARGE, TOTAL = 8 * GRANULE, 32 * GRANULE, 4096 * GRANULE
MAPPING = {"create", "release", "map", "unmap"}


def configure(arena, **settings):
    arena.configure(Settings.read(**settings))


def owned(arena, size):
    return Pointer(None, arena.allocate(size), size, arena.free)


def use_once(driver, arena, size):
    start = arena.allocate(size)
    driver.launch(start, size)
    arena.free(start)
    return start


def test_a_block_is_reused_only_after_its_kernels(driver, arena):
    first = use_once(driver, arena, LARGE)
    assert arena.allocate(LARGE) != first and not driver.waits
    driver.finish(1)
    assert arena.allocate(LARGE) == first


def test_a_block_waits_for_a_peers_kernels_too(driver, arena):
    first, peer = arena.allocate(LARGE), FakeDriver(TOTAL, device=1)
    arena.add_peer(peer)
    peer.launch(first, LARGE, driver)
    arena.free(first)
    assert arena.allocate(LARGE) != first
    arena.remove_peer(1)
    assert arena.allocate(LARGE) == first and peer.finished == 1 and peer.holds_nothing()


def test_best_fit_and_merging(arena):
    sizes = [4 * LARGE, LARGE, 2 * LARGE, LARGE, LARGE, LARGE]
    starts = [arena.allocate(size) for size in sizes]
    for place in (0, 2):
        arena.free(starts[place])
    assert arena.allocate(2 * LARGE - 512) == starts[2]
    for place in (3, 4):
        arena.free(starts[place])
    arena.trim()
    assert arena.allocate(2 * LARGE + 512) == starts[3] - 512


@pytest.mark.parametrize("has_vmm", [True, False])
def test_small_blocks_do_not_pin_the_memory_of_large_ones(has_vmm):
    arena = Arena(FakeDriver(TOTAL, has_vmm))
    for large, _ in [(arena.allocate(LARGE + 512), arena.allocate(1)) for _ in range(8)]:
        arena.free(large)
    arena.trim()
    assert arena.stats().mapped_bytes == GRANULE


@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.parametrize("has_vmm", [True, False])
def test_a_loop_settles_into_no_waits_and_no_mapping(has_vmm, lag):
    driver = FakeDriver(16 * TOTAL, has_vmm)
    arena = Arena(driver)
    for turn in range(300):
        if turn == 200:
            driver.calls.clear()
        for size in (100, 3 * LARGE, 5 * GRANULE, LARGE, 7 * LARGE, 20 * GRANULE):
            use_once(driver, arena, size)
            arena.tidy()
            driver.finish(len(driver.kernels) - lag)
    assert set(driver.calls) <= {"record", "is_complete"}


def test_a_host_that_runs_ahead_waits_and_does_not_fill_the_card(driver, arena):
    for _ in range(200):
        use_once(driver, arena, LARGE)
    assert arena.stats().mapped_bytes <= TOTAL // 16 + LARGE
    assert len(driver.kernels) - driver.finished > 2  # and the GPU never ran dry


@pytest.mark.parametrize("buffers, factor", [(1, 1.01), (1, 2), (4, 1.1), (8, 1.5)])
def test_growing_buffers_map_little_more_than_they_use(buffers, factor):
    """The GPU finishes nothing unless it is waited for."""
    driver = FakeDriver(8 * TOTAL)
    arena, rng = Arena(driver), random.Random(0)
    sizes = [rng.randrange(LARGE, 9 * LARGE) for _ in range(buffers)]
    starts = [arena.allocate(size) for size in sizes]
    while sum(sizes) < 1.5 * TOTAL:
        i = rng.randrange(buffers)
        grown = arena.allocate(size := int(sizes[i] * factor))
        driver.launch(starts[i], sizes[i])
        arena.free(starts[i])
        starts[i], sizes[i] = grown, size
    stats = arena.stats()
    assert stats.peak_mapped_bytes <= 1.03 * stats.peak_live_bytes


def test_scattered_free_chunks_are_remapped_for_one_large_request(driver, arena):
    for start in [arena.allocate(LARGE) for _ in range(TOTAL // LARGE)][::2]:
        arena.free(start)
    driver.calls.clear()
    arena.allocate(TOTAL // 2)
    assert MAPPING & set(driver.calls) == {"map", "unmap"}
    assert arena.stats() == Stats(TOTAL, TOTAL, TOTAL, TOTAL, 65, 129)


@pytest.mark.parametrize("cards", [15, 4, 1.25])
def test_the_whole_card_can_be_had_where_addresses_are_scarce(cards):
    arena = Arena(driver := FakeDriver(TOTAL, addresses=cards * TOTAL))
    small = [arena.allocate(size) for size in (1, GRANULE, LARGE)]
    for tenths in (3, 6, 9):
        use_once(driver, arena, tenths * TOTAL // 10)
    for start in small:
        arena.free(start)
    use_once(driver, arena, TOTAL)
    starts = [arena.allocate(4 * GRANULE) for _ in range(TOTAL // (4 * GRANULE))]
    assert all(driver.is_accessible(start, 4 * GRANULE) for start in starts)
    assert len(driver.ranges) < 20
    arena.close()
    arena.unreserve()
    assert driver.holds_nothing()


def test_a_lack_of_addresses_is_named():
    arena = Arena(driver := FakeDriver(TOTAL, addresses=TOTAL // 3))
    with pytest.raises(CudaAPIError, match=r"out of memory.*refused to reserve \d+ bytes of addr"):
        arena.allocate(TOTAL // 2)
    start = arena.open_growable(TOTAL)
    arena.extend_growable(start, TOTAL // 5)
    with pytest.raises(CudaAPIError, match="addresses could be reserved for this array"):
        arena.extend_growable(start, TOTAL // 2)
    assert driver.is_accessible(start, TOTAL // 5)


def busy_program(driver, arena):
    """Yields steps that between them reach every driver call."""
    kept = []
    yield lambda: kept.append(arena.allocate(100))
    for size in (GRANULE, LARGE, 2 * LARGE, 9 * LARGE, TOTAL // 2, TOTAL - 4 * LARGE):
        yield lambda size=size: use_once(driver, arena, size)
    yield arena.trim
    if driver.has_vmm:
        configure(arena, guard=True)
        yield lambda: use_once(driver, arena, 10)
    yield lambda: arena.free(kept.pop())
    yield arena.trim


@pytest.mark.parametrize("step", STEPS)
def test_a_failure_at_each_call_of_a_step_leaks_nothing_and_can_be_retried(step):
    for after in itertools.chain(range(6), (2**n for n in itertools.count(3))):
        driver = FakeDriver(TOTAL, has_vmm="segment" not in step)
        arena, reserved = Arena(driver), dict(driver.ranges)
        driver.fail(step, after)
        for action in busy_program(driver, arena):
            try:
                action()
            except CudaAPIError as error:
                assert f"{step} was made to fail" in str(error)
                action()
        assert not driver.held_bytes() and driver.ranges == reserved
        if driver.failing:
            assert after > 0, "the step was never reached"
            return


@pytest.mark.parametrize("size", [TOTAL, 2**63])
def test_out_of_memory_gives_the_figures_and_leaks_nothing(arena, size):
    arena.allocate(512)
    figures = f"{size} bytes requested, with 512 live, {GRANULE} mapped and {TOTAL - GRANULE} free"
    with pytest.raises(CudaAPIError, match=figures):
        arena.allocate(size)
    assert arena.allocate(TOTAL - CHUNK)


def test_garbage_is_collected_before_giving_up(arena):
    gc.disable()
    try:
        cycle = [owned(arena, TOTAL)]
        cycle.append(cycle)
        del cycle
        assert arena.allocate(TOTAL)
    finally:
        gc.enable()


def test_odd_sizes(arena):
    with pytest.raises(ValueError, match="-20 bytes"):
        arena.allocate(-20)
    starts = [arena.allocate(size) for size in (0, 0, 1, CHUNK - 1, CHUNK + 1)]
    assert len(set(starts)) == 5 and not any(start % 512 for start in starts)
    assert arena.stats().live_bytes == 2 * CHUNK + 4 * 512


def test_the_limit(arena):
    configure(arena, limit="25%")
    start = arena.allocate(TOTAL // 4)
    with pytest.raises(CudaAPIError, match=f"the limit is {TOTAL // 4}"):
        arena.allocate(1)
    assert arena.free_and_total_bytes() == (0, TOTAL // 4)
    arena.free(start)
    assert arena.free_and_total_bytes() == (TOTAL // 4, TOTAL // 4)


def test_the_cache_shrinks_to_its_ceiling_once_the_gpu_is_done(driver, arena):
    configure(arena, cache=LARGE)
    use_once(driver, arena, 10 * LARGE)
    arena.tidy()
    assert arena.stats().mapped_bytes == 10 * LARGE
    driver.finish(1)
    arena.tidy()
    assert arena.stats().mapped_bytes == LARGE and not driver.waits
    driver.calls.clear()
    arena.tidy()
    assert not driver.calls


@pytest.mark.parametrize("has_vmm", [True, False])
def test_the_initial_size_serves_arrays_with_no_driver_call(has_vmm):
    arena = Arena(driver := FakeDriver(TOTAL, has_vmm))
    configure(arena, initial="75%")
    arena.tidy()
    driver.calls.clear()
    for _ in range(3):
        arena.allocate(TOTAL // 4)
    assert not driver.calls and arena.stats().mapped_bytes == 3 * TOTAL // 4


@pytest.mark.parametrize("size", [1, 12, GRANULE, GRANULE + 4, 3 * LARGE])
def test_a_guarded_block_ends_at_unmapped_space_and_is_unmapped_when_freed(driver, arena, size):
    configure(arena, guard=True)
    start, _ = arena.allocate(size), arena.allocate(size)
    assert driver.is_accessible(start, size) and not driver.is_accessible(start + size, 1)
    arena.free(start)
    arena.allocate(1)
    assert not driver.is_accessible(start, 1)


def test_what_needs_virtual_memory_says_so():
    arena = Arena(FakeDriver(TOTAL, has_vmm=False))
    with pytest.raises(ValueError, match="guard needs virtual memory"):
        configure(arena, guard=True)
    with pytest.raises(RuntimeError, match="need virtual memory"):
        arena.open_growable(TOTAL)


def test_growing_moves_nothing(driver, arena):
    start = arena.open_growable(TOTAL)
    for size in range(0, 9 * GRANULE, 1000):
        before = dict(driver.mappings)
        arena.extend_growable(start, size)
        assert driver.is_accessible(start, size) and before.items() <= driver.mappings.items()
    with pytest.raises(CudaAPIError, match="out of memory"):
        arena.extend_growable(start, TOTAL + 1)
    assert arena.stats().mapped_bytes == 9 * GRANULE


def test_deferring_frees_nothing_and_waits_for_nothing(driver):
    deferring = [True]
    arena = Arena(driver, lambda: deferring[0])
    configure(arena, cache=0)
    starts = {use_once(driver, arena, TOTAL // 4) for _ in range(4)}
    arena.tidy()
    with pytest.raises(CudaAPIError, match="cleanup is deferred"):
        arena.allocate(1)
    assert len(starts) == 4 and not arena.trim() and "record" not in driver.calls
    deferring[0] = False
    assert arena.trim() == TOTAL


def test_blocks_freed_during_a_capture_can_be_revived(driver, arena):
    use_once(driver, arena, 100)
    driver.capturing, first = True, arena.count_unfenced()
    start = use_once(driver, arena, LARGE)
    assert arena.revive(first) == [(start, LARGE)]
    driver.capturing = False
    arena.trim()
    assert arena.stats().mapped_bytes == arena.stats().live_bytes == LARGE


def test_after_a_device_fault_only_allocating_raises(driver, arena):
    configure(arena, cache=0)
    use_once(driver, arena, LARGE)
    driver.has_faulted = True
    with pytest.raises(CudaAPIError, match="has faulted"):
        arena.allocate(LARGE)
    arena.tidy()
    arena.close()
    arena.unreserve()
    assert arena.stats().live_bytes == 0


def test_a_closed_arena_takes_frees_and_gives_nothing(driver, arena):
    stale, start = owned(arena, 100), arena.open_growable(TOTAL)
    arena.close()
    assert not driver.held_bytes()
    del stale
    for action in (lambda: arena.allocate(100), lambda: arena.extend_growable(start, 1)):
        with pytest.raises(RuntimeError, match="has been reset"):
            action()


def test_eight_threads_while_the_collector_frees_and_allocates(arena):
    owners = {}

    class Garbage:
        def __init__(self, size):
            self.cycle, self.start = self, arena.allocate(size)
            self.units = range(self.start, self.start + size, 512)
            assert all(owners.setdefault(unit, id(self)) == id(self) for unit in self.units)

        def __del__(self):
            for unit in self.units:
                del owners[unit]
            arena.free(self.start)
            owned(arena, 3000)

    def work(seed):
        rng = random.Random(seed)
        for _ in range(300):
            Garbage(rng.choice([1, 700, GRANULE, 3 * GRANULE]))

    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.freeze()
    gc.collect(2)  # With no old objects counted, full collections run often.
    gc.set_threshold(1, 1, 1)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
        gc.unfreeze()
    for generation in range(3):
        gc.collect(generation)
    arena.trim()
    assert arena.stats().mapped_bytes == 0 and arena.stats().allocations == 2 * 8 * 300


def test_peaks_can_start_again(arena):
    owned(arena, LARGE)
    arena.trim()
    assert arena.stats() == Stats(0, 0, LARGE, LARGE, 0, 1)
    arena.reset_peaks()
    assert arena.stats() == Stats(allocations=1)


def test_the_leak_report_groups_by_line(arena):
    arena.allocate(1)
    configure(arena, trace=True)
    line = sys._getframe().f_lineno + 2
    for _ in range(3):
        arena.allocate(1024)
    arena.free(arena.allocate(5000))
    _, traced, untraced = describe_live_blocks(arena).splitlines()
    assert traced.split()[:3] == ["3,072", "3", f"{__file__}:{line}"]
    assert "DEVKIT_MEMORY_TRACE=1" in untraced and not describe_live_blocks(None)


def test_the_log_and_the_timeline(arena, caplog):
    configure(arena, trace=True)
    with caplog.at_level(logging.DEBUG, "devkit.memory"):
        start = owned(arena, LARGE).address
        arena.trim()
    assert [(r.levelname, r.event, r.size) for r in caplog.records] == [
        ("INFO", "map", LARGE),
        ("DEBUG", "allocate", LARGE),
        ("DEBUG", "free", LARGE),
        ("INFO", "unmap", LARGE),
    ]
    assert caplog.messages[2] == f"GPU 0: free {LARGE} bytes at {start:#x}; 0 live, {LARGE} mapped"
    curves = {c.get_label(): list(c.get_ydata()) for c in draw(arena.samples()).axes[0].lines}
    assert curves == {"mapped": [1 / 8, 1 / 8, 1 / 8, 0], "live": [0, 1 / 8, 0, 0]}


def test_a_pointer_frees_once_and_after_its_views(arena):
    view = owned(arena, 1024).own().view(512)
    assert arena.stats().live_blocks == 1
    del view
    pointer = owned(arena, 1)
    pointer.free()
    with pytest.raises(RuntimeError, match="dead memory"):
        pointer.free()
    del pointer
    assert arena.stats().live_blocks == 0
