"""A finalizer may use the allocator wherever the collector can interrupt an allocation."""

import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from devkit.memory.arena import Arena

from .fake_driver import GRANULE, FakeDriver

pytestmark = pytest.mark.usefixtures("young_collections_only")


def with_blocks_ready_and_freed(driver):
    arena = Arena(driver)
    arena.allocate(512)  # This keeps the granule mapped.
    for start in [arena.allocate(512) for _ in range(70)]:
        arena.free(start)
    for start in [arena.allocate(512) for _ in range(3)]:
        arena.free(start)
    return arena


def interrupted(call, place, finalizer):
    """Make the call, and run the finalizer before its line of that number.

    Only the lines that run with the collector on count. Return the call's result, and whether it
    had so many lines.
    """
    lines, earlier = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and gc.isenabled() and next(lines) == place:
            finalizer()
        return trace

    sys.settrace(trace)
    try:
        result = call()
    finally:
        sys.settrace(earlier)
    return result, next(lines) > place


def test_no_block_is_handed_out_twice_or_lost(driver):
    for place in itertools.count():
        arena = with_blocks_ready_and_freed(driver)
        first, was_reached = interrupted(lambda a=arena: a.allocate(512), place, arena.trim)
        starts = [first, *(arena.allocate(512) for _ in range(4 * GRANULE // 512 + 80))]
        assert len(set(starts)) == len(starts), place
        for start in starts:
            arena.free(start)
        assert (arena.stats().live_blocks, arena.stats().live_bytes) == (1, 512), place
        arena.close()
        arena.unreserve()
        if not was_reached:
            break
    assert place > 20


@pytest.mark.parametrize("size", [512, 1536, 2 * GRANULE], ids=["ready", "cached", "unmapped"])
def test_a_finalizer_that_allocates_gets_a_block_of_its_own(driver, size):
    for place in itertools.count():
        arena, starts = with_blocks_ready_and_freed(driver), []

        def allocate(arena=arena, starts=starts):
            starts.append(arena.allocate(size))

        _, was_reached = interrupted(allocate, place, allocate)
        allocate()
        assert all(b - a >= size for a, b in itertools.pairwise(sorted(starts))), place
        assert arena.stats().live_bytes == 512 + len(starts) * size, place
        assert gc.isenabled(), place
        arena.close()
        arena.unreserve()
        if not was_reached:
            break
    assert place > 20


@pytest.mark.parametrize("method, args", [("allocate", [512]), ("trim", [])])
def test_the_collector_stays_on_if_another_gpus_arena_turns_it_on_meanwhile(arena, method, args):
    with mock.patch.object(gc, "isenabled", return_value=False):  # The other arena had it off.
        getattr(arena, method)(*args)
    was_on = gc.isenabled()
    gc.enable()
    assert was_on


def test_the_collector_stays_off_until_the_last_of_two_gpus_arenas_is_done():
    first, second = (Arena(FakeDriver(64 * GRANULE)) for _ in range(2))
    first_began, second_began = threading.Event(), threading.Event()
    seen = []

    def hold_first(*_):
        first_began.set()
        assert second_began.wait(60)

    def outlast_first(*_):
        second_began.set()
        first_call.result(60)
        seen.append(gc.isenabled())

    with (
        mock.patch.object(first._pool, "shed", hold_first),
        mock.patch.object(second._pool, "shed", outlast_first),
        ThreadPoolExecutor(1) as thread,
    ):
        first_call = thread.submit(first.trim)
        assert first_began.wait(60)
        second.trim()
    assert (seen, gc.isenabled()) == ([False], True)


def test_a_collector_that_the_user_turned_off_stays_off(arena):
    gc.disable()
    try:
        arena.free(arena.allocate(512))
        arena.trim()
        assert not gc.isenabled()
    finally:
        gc.enable()
