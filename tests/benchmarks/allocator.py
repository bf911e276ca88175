"""The allocator beside Numba's default, RMM's pool and RMM's async resource."""

import contextlib
import gc
import random
import statistics
import sys
import time
from collections import defaultdict

import numpy as np
from numba import cuda

import devkit as dk

from .registry import Measurement, benchmark

MIB = 2**20
RMM = "RMM pool", "RMM async"
CONTENDERS = "devkit", "Numba", *RMM
TURNS = 15


def free_bytes():
    return cuda.driver.driver.cuMemGetInfo()[0]


@contextlib.contextmanager
def allocating_with(name):
    """Yields the plugin, which Numba uses meanwhile, and takes back its memory afterwards."""
    import rmm
    from rmm.allocators.numba import RMMNumbaManager

    context, plain = cuda.current_context(), rmm.mr.CudaMemoryResource()
    ours = context.memory_manager
    if name in RMM:
        resource = (
            rmm.mr.CudaAsyncMemoryResource()
            if name == RMM[1]
            else rmm.mr.PoolMemoryResource(plain, initial_pool_size=2**30)
        )
        rmm.mr.set_current_device_resource(resource)
        del resource
        context.memory_manager = RMMNumbaManager(context=context)
    elif name == "Numba":
        context.memory_manager = cuda.driver.NumbaCUDAMemoryManager(context=context)
    try:
        context.memory_manager.initialize()
        yield context.memory_manager
    finally:
        context.memory_manager.deallocations.clear()
        context.memory_manager = ours
        rmm.mr.set_current_device_resource(plain)
        cuda.synchronize()
        dk.memory.trim()


def microseconds_each(allocate, sizes, rounds):
    """Each result is dropped at once."""

    def once():
        start = time.perf_counter()
        for size in sizes:
            allocate(size)
        return (time.perf_counter() - start) / len(sizes) * 1e6

    return statistics.median([once() for _ in range(rounds + 2)][2:])


def check_distinct_and_usable(manager, sizes):
    blocks = [manager.memalloc(size) for size in sizes]
    for byte, block in enumerate(blocks):
        block.memset(byte)
    for byte, block in enumerate(blocks):
        last = np.empty(1, np.uint8)
        cuda.driver.device_to_host(last, block.view(block.size - 1), 1)
        assert last[0] == byte


def against_rmm(workloads, meaning, allocator_of=lambda manager: manager.memalloc):
    """The allocators take turns, since the host's speed drifts by more than they differ."""
    samples = defaultdict(list)
    for name in CONTENDERS * TURNS:
        with allocating_with(name) as manager:
            for label, sizes in workloads.items():
                check_distinct_and_usable(manager, sizes[:4])
                fewer = sizes[: 20 if name == "Numba" else None]
                each = microseconds_each(allocator_of(manager), fewer, rounds=3)
                samples[f"{name}, {label}"].append(each)
    times = {name: statistics.median(found) for name, found in samples.items()}
    ratios = [times[f"devkit, {w}"] / min(times[f"{r}, {w}"] for r in RMM) for w in workloads]
    return Measurement(max(ratios), meaning, times)


def scattered_sizes(count, largest):
    rng = random.Random(0)
    return [int(256 * (largest / 256) ** rng.random()) for _ in range(count)]


@benchmark
def allocate_free():
    workloads = {"1 KiB": [1024] * 2000, "1 MiB": [MIB] * 2000}
    workloads["50 sizes"] = scattered_sizes(50, MIB) * 40
    return against_rmm(workloads, "time over the faster RMM's, the highest of three")


@benchmark
def allocate_free_hard():
    """A fence for each block, and sizes that seldom repeat."""
    workloads = {"64 MiB": [64 * MIB] * 2000, "2000 sizes": scattered_sizes(2000, MIB)}
    return against_rmm(workloads, "time over the faster RMM's, the higher of two")


@benchmark
def device_array():
    def allocator_of(_):
        return lambda size: cuda.device_array(size, np.uint8)

    return against_rmm({"1 MiB": [MIB] * 1000}, "time over the faster RMM's", allocator_of)


@benchmark
def allocate_flat():
    """With a free block between every ten live ones."""
    samples, sizes = defaultdict(list), scattered_sizes(50, 16384) * 40
    held = {count: scattered_sizes(count * 11 // 10, 4096) for count in (100, 100_000)}
    for name in ("devkit",) * TURNS + RMM:  # The ratio is of devkit's times alone.
        for count, held_sizes in held.items():
            with allocating_with(name) as manager:
                blocks = [manager.memalloc(size) for size in held_sizes]
                del blocks[::11]
                each = microseconds_each(manager.memalloc, sizes, rounds=5)
                samples[f"{name}, {count} live"].append(each)
                del blocks
    times = {name: statistics.median(found) for name, found in samples.items()}
    ratio = times["devkit, 100000 live"] / times["devkit, 100 live"]
    return Measurement(ratio, "time with 100,000 live blocks over that with 100", times)


def empty_the_card():
    gc.collect()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    dk.memory.trim()


@benchmark
def growing_trace():
    """Eight buffers, each time one of them replaced by a copy a quarter larger, up to 8 GiB."""
    empty_the_card()
    overheads = {}
    for name in CONTENDERS:
        rng, at_first = random.Random(0), free_bytes()
        with allocating_with(name) as manager:
            buffers = [manager.memalloc(rng.randrange(MIB, 64 * MIB)) for _ in range(8)]
            for byte, buffer in enumerate(buffers):
                buffer.memset(byte)
            peak_live = peak_mapped = 0
            while (live := sum(buffer.size for buffer in buffers)) < 8 * 2**30:
                i = rng.randrange(8)
                buffer = manager.memalloc(buffers[i].size * 5 // 4)
                peak_live = max(peak_live, live + buffer.size)
                peak_mapped = max(peak_mapped, at_first - free_bytes())
                cuda.driver.device_to_device(buffer, buffers[i], buffers[i].size)
                buffers[i] = buffer
            firsts = np.empty((8, 1), np.uint8)
            for first, buffer in zip(firsts, buffers, strict=True):
                cuda.driver.device_to_host(first, buffer, 1)
            assert list(firsts.flat) == list(range(8))
            overheads[name] = round(peak_mapped / peak_live, 4)
            del buffers, buffer
    return Measurement(overheads["devkit"], "peak mapped over peak live", {}, overheads)


@benchmark
def scattered():
    """90 % of the card in 64 MiB arrays, every other one freed, then one array of 40 %."""
    empty_the_card()
    total, times, outcomes = cuda.driver.driver.cuMemGetInfo()[1], {}, {}
    for name in CONTENDERS:
        with allocating_with(name) as manager:
            arrays = []
            try:
                arrays += (manager.memalloc(64 * MIB) for _ in range(int(0.9 * total / 64 / MIB)))
                del arrays[::2]
                start = time.perf_counter()
                arrays.append(manager.memalloc(int(0.4 * total)))
                times[name], outcomes[name] = (time.perf_counter() - start) * 1e6, "succeeds"
                arrays[-1].memset(1)
            except (MemoryError, cuda.driver.CudaAPIError):
                outcomes[name] = "fails"
            del arrays
    assert outcomes["devkit"] == "succeeds"
    return Measurement(None, "one array of 40 % among scattered free blocks", times, outcomes)
