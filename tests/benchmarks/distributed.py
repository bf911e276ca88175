"""Bytes on the wire, and the kernels at its ends, for an all-reduce of 16384 x 8192 bfloat16."""

import devkit as dk
from devkit import distributed
from devkit.distributed import wire
from devkit.mx.formats import ELEMENTS
from devkit.runtime.arrays import require
from samples.timing import median_seconds

from .bandwidth import inputs
from .graphs import graph_of
from .registry import Measurement, benchmark

RANKS = 8


class Counting(distributed.ProcessGroup):
    """One rank of eight, whose peers hold the same values. It counts what would leave."""

    rank, nranks, sent_bytes = 0, RANKS, 0

    def all_gather(self, sent, received):
        received.reshape(RANKS, -1)[:] = sent
        self.sent_bytes += sent.size * (RANKS - 1)

    def all_to_all(self, sent, received):
        received.reshape(RANKS, -1)[:] = sent.reshape(RANKS, -1)[0]
        self.sent_bytes += sent.size * (RANKS - 1) // RANKS


@benchmark
def wire_bytes():
    x = inputs()[0].new_ones(inputs()[0].shape)
    distributed.initialize(None, group := Counting())
    try:
        assert (distributed.all_reduce(x) == RANKS).all()
    finally:
        distributed.finalize()
    plain = 2 * (RANKS - 1) * x.nbytes // RANKS
    outcomes = {"devkit": f"{group.sent_bytes} bytes", "bfloat16": f"{plain} bytes"}
    return Measurement(group.sent_bytes / plain, "bytes over bfloat16's", {}, outcomes)


def break_even(seconds, size, ranks):
    """Bytes a second: the kernels' time equals what the saved bytes take on such a link."""
    saved = 2 * (ranks - 1) / ranks * (2 * size - wire.packet_bytes(size))
    return saved / seconds


def kernel_calls(x, out, buffers):
    """By name: each call, and the bytes that it must move."""
    size = len(x) // RANKS
    packets, packet = (wire.packets_in(require("", b), size, ELEMENTS["e4m3"]) for b in buffers)
    source, whole, share = (require("", array) for array in (x, out, out[:size]))
    on_wire, one = (buffer.nbytes for buffer in buffers)
    return {
        "pack": (lambda: wire.pack(source, packets, 0, RANKS, size), x.nbytes + on_wire),
        "sum": (lambda: wire.add_up(packets, dk.identity, share), on_wire + 2 * size),
        "sum and pack": (lambda: wire.add_up_into(packets, packet), on_wire + one),
        "unpack": (lambda: wire.unpack(packets, size, dk.identity, whole), x.nbytes + on_wire),
    }


@benchmark
def collective_kernels():
    """In graphs, as the host is slower than the shortest. The ratio is of all four together."""
    import torch

    x = inputs()[0].flatten()
    out, size = torch.empty_like(x), wire.packet_bytes(len(x) // RANKS)
    buffers = [x.new_empty(count * size, dtype=torch.uint8) for count in (RANKS, 1)]
    moved = {name: size for name, (_, size) in kernel_calls(x, out, buffers).items()}
    calls = {
        name: graph_of([lambda n=name: kernel_calls(x, out, buffers)[n][0]()] * 16).replay
        for name in moved
    }
    assert torch.equal(out, dk.mx.quantize(x).dequantize(x.dtype))
    seconds = {name: time / 16 for name, time in median_seconds(calls, repeats=2).items()}
    copy = median_seconds({"device copy": lambda: out.copy_(x)})["device copy"]
    speed = 2 * x.nbytes / copy
    outcomes = {
        name: f"{moved[name] / time / speed:.2f} of a copy" for name, time in seconds.items()
    }
    spent = seconds["pack"] + seconds["sum and pack"] + seconds["unpack"]
    for ranks in (8, 1024):
        limit = break_even(spent, len(x), ranks) / 1e9
        outcomes[f"projected for {ranks} GPUs, compression wins below"] = f"{limit:.0f} GB/s"
    ratio = sum(moved.values()) / sum(seconds.values()) / speed
    times = {name: 1e6 * time for name, time in (seconds | {"device copy": copy}).items()}
    return Measurement(ratio, "bandwidth over a copy's", times, outcomes)
