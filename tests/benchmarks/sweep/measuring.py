"""Checking and timing one case of the sweep."""

import statistics
import time
from collections import defaultdict

import torch

from ..graphs import graph_of

ROTATED_BYTES, MOST_COPIES, ROUNDS = 200e6, 16, 6


def size_of(value):
    if isinstance(value, torch.Tensor):
        return value.nbytes
    return sum(map(size_of, value)) if isinstance(value, (tuple, list)) else 0


def error_of(got, expected):
    if isinstance(got, (tuple, list)):
        return max(error_of(g, e) for g, e in zip(got, expected, strict=True))
    got = got.dequantize() if not isinstance(got, torch.Tensor) else got
    return ((got.to(expected.dtype) - expected).norm() / expected.norm()).item()


def replay_microseconds(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def eager_microseconds(call, count=300):
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count * 1e6


def in_turns(timer, contenders):
    """Return each one's median. The order alternates, since a card slows as it warms."""
    samples = defaultdict(list)
    for turn in range(ROUNDS):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(timer(contenders[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(case, only_compile):
    torch.compiler.reset()  # Past its limit of recompiles, torch.compile runs eagerly.
    job = case.make()
    error = error_of(job.calls["devkit"](), job.expected())
    if not error < job.tolerance:
        raise AssertionError(f"devkit's error is {error:.3g}")
    if only_compile:
        for call in job.calls.values():
            call()
        return {}
    if case.group == "host":
        return in_turns(eager_microseconds, job.calls)
    copies = min(MOST_COPIES, int(ROTATED_BYTES // size_of(job.inputs)) + 1)
    jobs = ([job] + [case.make() for _ in range(copies - 1)]) * -(-4 // copies)
    graphs = {name: graph_of([j.calls[name] for j in jobs]) for name in job.calls}
    return in_turns(lambda graph: replay_microseconds(graph) / len(jobs), graphs)
