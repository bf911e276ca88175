import signal

import numpy as np
import pytest
from numba import cuda

import devkit as dk

pytestmark = pytest.mark.emulator
elsewhere = cuda.declare_device("defined_elsewhere", "int64(int64)")


def around(x):
    if cuda.threadIdx.x < 16:
        cuda.syncthreads()
    x[0] = 1


def apart(x):
    if cuda.threadIdx.x < 16:
        cuda.syncthreads()
    else:
        cuda.syncthreads()


def uneven_loop(x):
    for _ in range(cuda.threadIdx.x):
        cuda.syncthreads()


def deadlock(x):
    if cuda.threadIdx.x:
        cuda.syncthreads()
    else:
        cuda.syncwarp()


def stranger(x):
    cuda.syncwarp(1)


def far_write(x):
    x[1 << 40] = 1


def just_past(x):
    x[0] = x[x.size]


def shared_overrun(x):
    cuda.shared.array(8, np.int64)[cuda.threadIdx.x] = 1


def local_overrun(x):
    own = cuda.local.array(4, np.int64)
    for i in range(100_000):
        own[i] = i
    x[0] = own[x[0]]


def huge_local(x):
    own = cuda.local.array(1 << 20, np.int64)
    own[x[0]] = 1
    x[0] = own[x[1]]


def misaligned(x):
    x.view(np.uint8)[1:9].view(np.int64)[0] = 1


@cuda.jit("int64(int64)", device=True)
def bottomless(n):
    return bottomless(n + 1) + 1 if n >= 0 else 0


def endless_recursion(x):
    x[0] = bottomless(x[0])


def external(x):
    x[0] = elsewhere(x[0])


def around_the_grid(x):
    if cuda.threadIdx.x < 16:
        cuda.cg.this_grid().sync()
    x[0] = 1


FAULTS = {
    around: r"divergent barrier in around \(.*test_faults.py, line 15\).*\(16, 0, 0\) went around",
    apart: "divergent barrier.*line 21.*waits at another, on line 23",
    uneven_loop: "divergent barrier",
    deadlock: "divergent barrier.*warp operation",
    stranger: r"thread \(1, 0, 0\) .* is not in the mask 0x1",
    far_write: r"line 43\): thread \(0, 0, 0\) of block \(0, 0, 0\) wrote 8 bytes outside",
    just_past: "read 8 bytes outside",
    shared_overrun: r"thread \(8, 0, 0\) .* wrote 8 bytes outside",
    local_overrun: "wrote 8 bytes outside",
    huge_local: "bytes of local memory",
    misaligned: "misaligned address",
    endless_recursion: "recursed too deeply",
    external: "cannot run external: it uses the external function defined_elsewhere",
    around_the_grid: "waits at a grid-wide barrier, and thread .* went around it",
}


@cuda.jit
def count(x):
    cuda.syncthreads()
    cuda.atomic.add(x, 0, 1)


def assert_still_works():
    x = np.zeros(1, np.int64)
    dk.launch(count, 2, 40, x)
    assert x[0] == 80


@pytest.mark.parametrize("function", FAULTS, ids=lambda function: function.__name__)
def test_a_fault_is_named_and_the_process_goes_on(function):
    with pytest.raises(dk.EmulatorError, match=FAULTS[function]):
        dk.launch(cuda.jit(function), 1, 32, np.zeros(4, np.int64))
    assert_still_works()


def test_integer_division_never_traps():
    @cuda.jit
    def kernel(x):
        x[3], x[4] = x[0] // x[1], x[0] % x[2]

    x = np.array([-(2**31), 0, -1, 9, 9], np.int32)
    dk.launch(kernel, 1, 1, x)
    assert x[3:].tolist() == [0, 0]


def test_unwritten_shared_memory_reads_as_nan():
    @cuda.jit
    def kernel(x):
        shared = cuda.shared.array(1, np.float32)
        x[cuda.blockIdx.x] = shared[0]
        shared[0] = 1

    x = np.zeros(2)
    dk.launch(kernel, 2, 1, x)
    assert np.isnan(x).all()


def test_an_endless_loop_can_be_interrupted():
    @cuda.jit
    def kernel(x):
        while x[0] == 0:
            x[1] += 1

    dk.launch(kernel, 1, 1, np.ones(2))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 2)  # Again, if a collector's callback swallows it.
    with pytest.raises(KeyboardInterrupt):
        dk.launch(kernel, 1, 1, np.zeros(2))
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)
    assert_still_works()
