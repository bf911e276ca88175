"""The exchange of descriptors over a real socket, between two fake drivers."""

import os
import threading

import pytest

from devkit.memory import exports
from devkit.memory.driver import CudaAPIError
from devkit.memory.ipc import map_shared

from .fake_driver import GRANULE, FakeDriver

SIZE = 50 * GRANULE


def ticket_for(arena, start, offset=0, size=None):
    _, serial = arena.live_blocks()[start]
    return exports.offer(arena, start, serial, start + offset, size or SIZE - offset)


@pytest.fixture
def other():
    return FakeDriver(4096 * GRANULE, device=1)


def test_a_view_that_spans_chunks_maps_just_those_in_order(driver, arena, other):
    start, offset = arena.allocate(SIZE), 9 * GRANULE + 8
    address, mapping = map_shared(other, ticket_for(arena, start, offset, 20 * GRANULE))
    theirs = {a - address: other.origins[handle] for a, handle in other.mappings.items()}
    ours = {a - start - offset: handle for a, handle in driver.mappings.items()}
    assert len(theirs) == 3 and theirs.items() <= ours.items()
    other.launch(address, 20 * GRANULE)
    mapping.close()
    assert other.holds_nothing()


@pytest.mark.parametrize("step", ["reserve", "import_descriptor", "map", "allow_access"])
def test_a_failure_while_opening_leaves_nothing(arena, other, step):
    ticket = ticket_for(arena, arena.allocate(SIZE))
    other.fail(step, after=2 * (step in ("import_descriptor", "map")))
    with pytest.raises(CudaAPIError, match="made to fail"):
        map_shared(other, ticket)
    assert other.holds_nothing() and map_shared(other, ticket)


def test_the_owners_failure_reaches_the_opener(driver, arena, other):
    driver.fail("export_descriptor", after=1)
    with pytest.raises(RuntimeError, match="could not export it"):
        map_shared(other, ticket_for(arena, arena.allocate(SIZE)))
    assert other.holds_nothing()


def test_a_ticket_dies_with_its_block_even_if_the_address_is_reused(arena, other):
    ticket = ticket_for(arena, start := arena.allocate(SIZE))
    arena.free(start)
    assert arena.allocate(SIZE) == start
    with pytest.raises(RuntimeError, match="has been freed"):
        map_shared(other, ticket)


def test_dead_tickets_are_swept_and_live_ones_kept(arena, other):
    kept = ticket_for(arena, arena.allocate(SIZE))
    for _ in range(500):
        ticket_for(arena, start := arena.allocate(1), size=1)
        arena.free(start)
    assert len(exports._servers[0].exports) < 200 and map_shared(other, kept)


@pytest.mark.parametrize(
    "place, error, message",
    [(0, ValueError, "has format 0"), (4, RuntimeError, "has ended"), (20, RuntimeError, "freed")],
)
def test_an_altered_ticket(arena, other, place, error, message):
    ticket = bytearray(ticket_for(arena, arena.allocate(SIZE)))
    ticket[place] ^= 1
    with pytest.raises(error, match=message):
        map_shared(other, bytes(ticket))


def test_each_side_refuses_another_user(driver, arena, other, monkeypatch):
    ticket, user = ticket_for(arena, arena.allocate(SIZE)), os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    with pytest.raises(PermissionError, match="only the user who made"):
        map_shared(other, ticket)

    def in_the_server_alone():
        return user + (threading.current_thread().name == "devkit IPC")

    monkeypatch.setattr(os, "geteuid", in_the_server_alone)
    with pytest.raises((RuntimeError, ConnectionError)):
        map_shared(other, ticket)
    assert "export_descriptor" not in driver.calls
