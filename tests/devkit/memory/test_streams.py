"""Freed blocks and work in flight, on a GPU."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest
from cuda.bindings import driver as api
from numba import cuda

import devkit as dk
from devkit.memory.driver import Driver, checked

from .on_gpu import (
    MIB,
    address,
    filled,
    holds,
    is_running,
    non_blocking_stream,
    warm_up,
    with_the_plugin,
    write_one,
)

LARGE = 64 * MIB


@pytest.mark.parametrize("is_fenced", [True, False])
@with_the_plugin(initial="1 GiB")
def test_reuse_across_streams_corrupts_only_without_the_fence(is_fenced):
    if not is_fenced:
        Driver.is_complete = lambda *_: True
    warm_up()
    stream = non_blocking_stream()
    write_one(filled(LARGE, 0), milliseconds=2000, stream=stream)
    second = filled(LARGE, 0)
    for size in [100] * 500 + [LARGE] * 5:
        cuda.device_array(size, np.uint8)
    assert is_running(stream), "an allocation waited for the device"
    cuda.synchronize()
    assert holds(second, 0) == is_fenced


@with_the_plugin()
def test_trim_during_a_kernel():
    warm_up()
    stream, kept = non_blocking_stream(), filled(LARGE + 1, 9)
    write_one(filled(LARGE, 0), LARGE - 1, milliseconds=1000, stream=stream)
    assert is_running(stream)
    assert dk.memory.trim() >= LARGE and not is_running(stream) and holds(kept, 9)


@with_the_plugin()
def test_a_free_inside_a_stream_callback():
    warm_up()
    stream, arrays, has_run = cuda.stream(), [filled(LARGE, 0), filled(1, 0)], threading.Event()
    write_one(arrays[0], milliseconds=300, stream=stream)
    # Numba's own add_callback fails with cuda-bindings 13.5.
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: (arrays.clear(), has_run.set()))
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    assert not launch(ctypes.c_void_p(int(stream)), callback, None)
    filled(1, 0)
    dk.memory.trim()  # holds the lock while it waits for the callback
    assert has_run.wait(60)
    dk.memory.trim()
    assert not dk.memory.stats().mapped_bytes


@contextlib.contextmanager
def captured(stream):
    """Yields a list that ends up holding the function that replays the graph."""
    mode, replays = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL, []
    checked(api.cuStreamBeginCapture, int(stream), mode)
    yield replays
    graph = checked(api.cuGraphInstantiate, checked(api.cuStreamEndCapture, int(stream)), 0)
    replays.append(lambda: (checked(api.cuGraphLaunch, graph, int(stream)), stream.synchronize()))


def allocate_and_write(stream):
    """Enough frees to make a fence due, and enough bytes to need mapping."""
    arrays = [cuda.device_array(3 * LARGE, np.uint8) for _ in range(2)]
    del arrays[0]
    write_one(result := cuda.device_array(4 * LARGE, np.uint8), stream=stream)
    return result


@with_the_plugin(cache="0")
def test_a_capture_on_a_blocking_stream_survives():
    warm_up()
    with captured(stream := cuda.stream()) as replays:
        result = allocate_and_write(stream)
    result[0] = 0
    replays[0]()
    assert result[0] == 1


@with_the_plugin()
def test_hold_keeps_a_graphs_temporaries():
    warm_up()
    with dk.memory.hold() as kept, captured(stream := non_blocking_stream()) as replays:
        temporary = address(allocate_and_write(stream))
    dk.memory.trim()
    later = filled(4 * LARGE, 0)
    replays[0]()
    assert address(later) != temporary and holds(later, 0)
    del kept[:], later
    assert dk.memory.stats().live_bytes == 0


@with_the_plugin()
def capture_with_torch():
    import torch

    warm_up()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = allocate_and_write(torch.cuda.current_stream())
    result[0] = 0
    graph.replay()
    assert result[0] == 1


@pytest.mark.gpu
def test_a_capture_on_torchs_stream_survives(torch):
    capture_with_torch()
