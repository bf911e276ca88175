"""Numba's interface, and what a program may do to it."""

import contextlib
import gc
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from devkit.memory.driver import Driver
from tests.processes import FORBID_THE_DRIVER, output_of, own_process

from .on_gpu import MIB, CudaAPIError, address, filled, holds, warm_up, with_the_plugin, write_one


def test_installing_touches_no_gpu():
    program = """
import devkit as dk
dk.memory.install(limit="80%", initial="1 GiB")
print(dk.memory.stats() == dk.memory.Stats(), dk.memory.trim(), dk.memory.leak_report())
"""
    assert output_of(FORBID_THE_DRIVER + program) == "True 0"


@pytest.mark.gpu
@own_process(NUMBA_CUDA_MEMORY_MANAGER="default")
def test_installing_too_late_says_so():
    cuda.device_array(1)
    with pytest.raises(RuntimeError, match=r"call install\(\) earlier"):
        dk.memory.install()
    with pytest.raises(RuntimeError, match="allocator is off"):
        dk.memory.GrowableArray(1)


@with_the_plugin(limit="a lot")
def test_a_bad_variable_is_named_at_the_first_allocation():
    with pytest.raises(ValueError, match="DEVKIT_MEMORY_LIMIT must be"):
        cuda.device_array(1)


@with_the_plugin()
def test_the_main_job_allocates_through_it_and_gives_back():
    x = cuda.to_device(np.ones((4096, 8192), np.float16))
    q = dk.mx.quantize(x, epilog=dk.relu)
    assert dk.memory.stats().live_bytes == 97 * MIB and holds(q.dequantize(), 1)
    del x, q
    gc.collect()
    assert dk.memory.trim() and not dk.memory.stats().mapped_bytes


@pytest.mark.parametrize("has_vmm", [True, False])
@with_the_plugin()
def test_sizes_and_copies_across_chunks(has_vmm):
    if not has_vmm:
        Driver._supports = lambda *_: False
    context = cuda.current_context()
    with pytest.raises(ValueError, match="-20 bytes"):
        context.memalloc(-20)
    with pytest.raises(CudaAPIError, match=f"out of memory: {2**63} bytes requested"):
        context.memalloc(2**63)
    assert context.memalloc(0).size == 0
    sizes = [1, *(chunks * MIB + more for chunks in (2, 16, 80) for more in (-1, 0, 1))]
    hosts = [np.random.default_rng(size).integers(0, 256, size, np.uint8) for size in sizes]
    arrays, copies = [list(map(make, hosts)) for make in (cuda.to_device, cuda.device_array_like)]
    for array, copy in zip(arrays, copies, strict=True):
        copy.copy_to_device(array)
    del arrays, array
    dk.memory.trim()
    assert all(
        (copy.copy_to_host() == host).all() for copy, host in zip(copies, hosts, strict=True)
    )


@with_the_plugin(limit="512 MiB")
def test_out_of_memory_then_success_and_deferred_cleanup():
    context, kept = cuda.current_context(), filled(MIB, 7)
    assert context.get_memory_info() == (511 * MIB, 512 * MIB)
    large = filled(400 * MIB, 1)
    with cuda.defer_cleanup(), cuda.defer_cleanup():
        del large
        with pytest.raises(CudaAPIError, match=r"out of memory.* live, .* mapped and .* free"):
            filled(200 * MIB, 2)
        assert not dk.memory.trim()
    assert holds(filled(200 * MIB, 2), 2) and holds(kept, 7)


@cuda.jit
def increment_ends(x):
    x[0] += 1
    x[-1] += 1


@pytest.mark.whole_card
@with_the_plugin(cache="100%")
def test_a_full_card_then_a_host_array_with_a_full_cache():
    host, arrays = np.zeros(2**30, np.uint8), []
    increment_ends[1, 1](host[:2])
    with pytest.raises(CudaAPIError, match="out of memory"):
        while True:
            arrays.append(cuda.device_array(256 * MIB, np.uint8))
    del arrays
    assert cuda.driver.driver.cuMemGetInfo()[0] < host.nbytes
    increment_ends[1, 1](host)
    assert host[0] == 2 and host[-1] == 1


@with_the_plugin(cache="64 MiB")
def test_numbas_calls_bring_the_cache_under_its_ceiling():
    filled(256 * MIB, 0)
    for _ in range(2):
        cuda.synchronize()
    assert dk.memory.stats().mapped_bytes == 64 * MIB


@with_the_plugin()
def test_eight_threads_with_a_busy_collector():
    def work(byte):
        for size in np.random.default_rng(byte).integers(1, 3 * MIB, 40).tolist():
            cycle = [filled(size, byte)]
            cycle.append(cycle)
            assert holds(cycle[0], byte)

    cuda.current_context()
    gc.freeze()
    gc.set_threshold(1)
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    gc.collect()
    dk.memory.trim()
    assert dk.memory.stats().allocations == 320 and not dk.memory.stats().mapped_bytes


@with_the_plugin()
def test_stale_arrays_alias_nothing_after_reset_and_close():
    stale = filled(100, 1)
    cuda.current_context().reset()
    fresh = filled(100, 2)
    assert address(fresh) != address(stale)
    del stale
    assert holds(filled(100, 3), 3) and holds(fresh, 2) and dk.memory.stats().live_blocks == 1
    cuda.close()
    del fresh


@with_the_plugin()
def test_many_resets_do_not_use_up_the_addresses():
    stale = []
    for byte in range(100):
        stale.append(filled(1, byte))
        assert holds(stale[-1], byte)
        cuda.current_context().reset()


@with_the_plugin()
def test_a_forked_child_leaves_the_parents_memory_alone():
    array = filled(100 * MIB, 5)
    array.get_ipc_handle()
    if not (child := os.fork()):
        del array
        os._exit(dk.memory.trim() + dk.memory.stats().live_blocks)
    assert os.waitpid(child, 0)[1] == 0 and holds(array, 5)


@with_the_plugin(trace="1")
def test_the_interpreter_exits_with_arrays_in_use():
    sys.left_over = [filled(MIB, 0), dk.memory.GrowableArray(5)]
    sys.left_over += [sys.left_over, sys.left_over[0].get_ipc_handle()]
    write_one(sys.left_over[0], milliseconds=300)
    threading.Thread(
        target=lambda _: threading.Event().wait(), args=[filled(1, 0)], daemon=True
    ).start()
    assert dk.memory.leak_report().count("on_gpu.py") == 1 and len(dk.memory.timeline()) > 3


@with_the_plugin()
def test_a_sticky_fault_is_reported_and_the_process_can_end():
    warm_up()
    array = filled(100 * MIB, 0)
    write_one(array, index=2**33)
    with pytest.raises(CudaAPIError, match="ILLEGAL_ADDRESS"):
        cuda.synchronize()
    del array
    with pytest.raises(CudaAPIError, match="ILLEGAL_ADDRESS"):
        filled(100 * MIB, 0)
    assert dk.memory.stats().live_bytes == 0
    with contextlib.suppress(CudaAPIError):  # Numba's own, from unloading modules
        cuda.current_context().reset()
    assert not dk.memory.stats().mapped_bytes


def negate_in_place(handle):
    with handle as array:
        array.copy_to_device(-array.copy_to_host())


@with_the_plugin()
def test_another_process_writes_to_an_array_that_spans_chunks():
    host = np.arange(12 * MIB)
    array, growable = cuda.to_device(host), dk.memory.GrowableArray(0, host.dtype)
    for part in np.split(host, 3):
        growable.append(part)
    dead = filled(1, 0).get_ipc_handle()
    dead._ipc_handle.base.free()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        for shared in (array, growable.array):
            other.submit(negate_in_place, shared[3 * MIB + 1 : -5].get_ipc_handle()).result()
        with pytest.raises(RuntimeError, match="has been freed"):
            other.submit(negate_in_place, dead).result()
    host[3 * MIB + 1 : -5] *= -1
    assert (array.copy_to_host() == host).all() and (growable.array.copy_to_host() == host).all()


@cuda.jit
def copy_first(source, target):
    target[0] = source[0]


@with_the_plugin()
def read_from_a_peer():
    owner, before = cuda.current_context(), filled(1, 3)
    with cuda.gpus[1]:
        cuda.current_context().enable_peer_access(owner.handle)
    for source, byte in ((before, 3), (filled(100 * MIB, 4), 4)):
        with cuda.gpus[1]:
            copy_first[1, 1](source, target := filled(1, 0))
            assert holds(target, byte)


@pytest.mark.gpu
def test_peer_access():
    if len(cuda.gpus) < 2 or not cuda.current_context().can_access_peer(1):
        pytest.skip("needs two GPUs that can reach each other")
    read_from_a_peer()
