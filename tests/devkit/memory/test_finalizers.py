"""A finalizer may use the allocator wherever the collector can interrupt an allocation."""

import gc
import itertools
import sys
from unittest import mock

import pytest

from devkit.memory.arena import Arena

from .fake_driver import GRANULE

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


@pytest.mark.parametrize("method, args", [("allocate", [512]), ("trim", [])])
def test_the_collector_stays_on_if_another_gpus_arena_turns_it_on_meanwhile(arena, method, args):
    with mock.patch.object(gc, "isenabled", return_value=False):  # The other arena had it off.
        getattr(arena, method)(*args)
    was_on = gc.isenabled()
    gc.enable()
    assert was_on
