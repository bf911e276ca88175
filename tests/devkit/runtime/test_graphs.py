"""Host operations inside CUDA graphs."""

import contextlib
import time
import weakref

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

import devkit as dk
from devkit.memory.driver import checked
from tests.processes import own_process

pytestmark = pytest.mark.gpu
SPLIT_PRODUCT = (64, 8192), (8192, 128), (64, 128)  # So few tiles need workspace for parts of K.


@contextlib.contextmanager
def captured(stream):
    """Gives a list, which holds the instantiated graph after the block."""
    instances, mode = [], driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    checked(driver.cuStreamBeginCapture, stream, mode)
    try:
        yield instances
    finally:
        graph = checked(driver.cuStreamEndCapture, stream)
    instances.append(checked(driver.cuGraphInstantiate, graph, 0))
    checked(driver.cuGraphDestroy, graph)


def replay_among_new_arrays(ones, stream):
    """`ones(shape)` makes float16 arrays on the stream."""
    a, b, out = map(ones, SPLIT_PRODUCT)
    for _ in range(3):
        dk.matmul(a, b, out=out)
    with captured(stream) as graph:
        dk.matmul(a, b, dk.stages.scale(0.5), out=out)
        dk.matmul(a, b, out=out)
    later = [ones((size,)) for size in (2**14, 2**17, 2**18) for _ in range(30)]
    dk.apply(out, dk.stages.scale(0.0), out=out)
    checked(driver.cuGraphLaunch, graph[0], stream)
    checked(driver.cuStreamSynchronize, stream)
    assert (cuda.as_cuda_array(out).copy_to_host() == 8192).all()
    assert all((cuda.as_cuda_array(x).copy_to_host() == 1).all() for x in later)


def test_a_graph_keeps_its_workspace_from_cupy_and_torch(cupy, torch):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        replay_among_new_arrays(lambda shape: cupy.ones(shape, "f2"), stream.ptr)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        replay_among_new_arrays(lambda s: torch.ones(s, device="cuda").half(), stream.cuda_stream)


@pytest.mark.parametrize("has_allocator", [False, True])
@own_process()
def test_a_graph_keeps_its_workspace_from_numba(has_allocator):
    if has_allocator:
        dk.memory.install()
    stream = cuda.stream()
    replay_among_new_arrays(lambda shape: cuda.to_device(np.ones(shape, "f2"), stream), int(stream))


def test_a_graph_keeps_a_result_that_the_caller_drops_until_it_is_destroyed():
    stream = cuda.stream()
    x, out = (cuda.to_device(np.full(64, -3, "f4"), stream) for _ in range(2))
    with captured(int(stream)) as graph:
        between = dk.apply(x, dk.stages.scale(-1.0))
        dk.apply(between, dk.relu, out=out)
    between = weakref.ref(between)
    checked(driver.cuGraphLaunch, graph[0], int(stream))
    assert between() is not None and (out.copy_to_host() == 3).all()
    checked(driver.cuGraphExecDestroy, graph[0])
    deadline = time.monotonic() + 20  # The driver reports the graph's end from another thread.
    while between() is not None and time.monotonic() < deadline:
        dk.apply(np.ones(2), dk.relu)
        cuda.synchronize()
    assert between() is None
