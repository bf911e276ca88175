"""In one process, with a group that plays the other rank."""

import json
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import devkit as dk
from devkit import distributed
from devkit.distributed import context, symmetric, wire
from devkit.distributed.transports import Engine, GroupTransport


class Mirror(distributed.ProcessGroup):
    """The other ranks send what this one does, with `changes` in their notes."""

    rank = 0

    def __init__(self, nranks=2):
        self.nranks, self.changes, self.sent_bytes = nranks, {}, 0

    def all_gather(self, sent, received):
        received.reshape(self.nranks, -1)[:] = sent
        if sent.size == 1024 and self.changes:
            note = json.dumps(json.loads(sent.tobytes()) | self.changes)
            received[1024:2048] = np.frombuffer(note.encode().ljust(1024), np.uint8)
        self.sent_bytes += sent.size * (self.nranks - 1)

    def all_to_all(self, sent, received):
        received.reshape(self.nranks, -1)[:] = sent.reshape(self.nranks, -1)[0]
        self.sent_bytes += sent.size * (self.nranks - 1) // self.nranks


@pytest.fixture(autouse=True)
def _finalized():
    yield
    distributed.finalize()


def test_the_life_of_a_context():
    assert distributed.get_context() is None
    with pytest.raises(RuntimeError, match="initialize"):
        distributed.all_reduce(np.ones(3))
    made = distributed.initialize(None, Mirror())
    assert distributed.get_context() is made and (made.rank, made.nranks, made.nccl_comm) == (
        0,
        2,
        None,
    )
    with pytest.raises(RuntimeError, match="already"):
        distributed.initialize(None, Mirror())
    with pytest.raises(ValueError, match='needs the backend "nccl" or "nvshmem"'):
        distributed.allocate_symmetric_memory(4)
    with pytest.raises(ValueError, match="backend must be one of"):
        distributed.all_reduce(np.ones(3), backend="nccl")
    distributed.finalize()
    distributed.finalize()
    assert distributed.get_context() is None


@pytest.mark.parametrize(
    "device, group, backends, message",
    [
        (0, Mirror(), [], "backends must list"),
        (0, Mirror(), ["group", "ucx"], "backends must list"),
        (99, Mirror(), ["group"], "device_id must be"),
        ("0", Mirror(), ["group"], "device_id must be"),
        (0, "world", ["group"], "process_group must be"),
    ],
)
def test_refusals(device, group, backends, message):
    with pytest.raises((ValueError, TypeError), match=message):
        distributed.initialize(device, group, backends)
    assert distributed.get_context() is None


@pytest.mark.parametrize("name", ["nccl", "nvshmem"])
def test_a_missing_engine_names_its_extra(monkeypatch, name):
    monkeypatch.setitem(sys.modules, f"{name}.core", None)
    with pytest.raises(ImportError, match=rf"numba-devkit\[{name}\]"):
        distributed.initialize(0, Mirror(), [name])


@pytest.mark.parametrize("fails_here", [True, False])
def test_a_failure_half_way_undoes_the_rest(monkeypatch, fails_here):
    closed, group = [], Mirror()

    class Working(GroupTransport):
        def close(self):
            closed.append(type(self).__name__)

    class Second(Working):
        def __init__(self, *_):
            if fails_here:
                raise OSError("no link")
            group.changes = {"error": "", "message": "no link"}

    monkeypatch.setattr(context, "TRANSPORTS", {"group": Working, "nccl": Second})
    with pytest.raises(RuntimeError, match=f"rank {int(not fails_here)}: no link"):
        distributed.initialize(0, group, ["group", "nccl"])
    assert closed == ["Second", "Working"][fails_here:] and distributed.get_context() is None


@pytest.mark.gpu
def test_symmetric_sizes_that_differ(monkeypatch):
    from numba import cuda

    class Plain(GroupTransport, Engine):
        def allocate(self, size):
            memory = cuda.current_context().memalloc(size)
            return int(memory.device_pointer), memory

        def free(self, allocation):
            freed.append(allocation)

    freed, group = [], Mirror()
    monkeypatch.setitem(context.TRANSPORTS, "nccl", Plain)
    distributed.initialize(0, group, "nccl")
    group.changes = {"shape": [5, 4]}
    with pytest.raises(ValueError, match=r"rank 0 has \[3, 4\], and rank 1 has \[5, 4\]"):
        symmetric.allocate_symmetric_memory((3, 4))
    group.changes = {"own": [5, 4]}
    array = symmetric.allocate_symmetric_memory((3, 4), bfloat16, make_symmetric=True)
    assert (array.shape, array.dtype) == ((5, 4), bfloat16)
    distributed.finalize()
    assert len(freed) == 1


@pytest.mark.parametrize("format, unit, floor", [("e4m3", 2**-4, 2**-17), ("e5m2", 2**-3, 2**-31)])
def test_the_error_bound_and_the_bytes_on_the_wire(rng, format, unit, floor):
    distributed.initialize(None, group := Mirror(8))
    share = (rng.normal(size=32768) * 2.0 ** rng.integers(-40, 1, 32768)).astype(bfloat16)
    x, group.sent_bytes = np.tile(share, 8), 0
    error = abs(distributed.all_reduce(x, dtype=np.float32, format=format) - 8 * x.astype(float))
    sizes = 8 * abs(x.astype(float))
    assert (error <= 2.2 * (unit * sizes + floor * sizes.max())).all() and error.max() > 0
    assert (
        group.sent_bytes - 7 * 1024
        == 2 * 7 * wire.packet_bytes(32768)
        <= 0.52 * 2 * 7 * share.nbytes
    )


def test_views_and_a_block_with_no_number(rng):
    distributed.initialize(None, Mirror())
    x, out = rng.integers(-8, 8, (64, 3)).astype(np.float32).T, np.zeros((3, 128), np.float32)
    x[1, 40] = np.inf
    distributed.all_reduce(x, dk.relu, out=out[:, ::2])
    expected = np.maximum(2 * x, 0)
    expected[1, 32:] = np.nan
    np.testing.assert_array_equal(out[:, ::2], expected)
