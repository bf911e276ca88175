import inspect

import numpy as np
import pytest
from numba import cuda

import devkit as dk

pytestmark = pytest.mark.emulator


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.py_func)
    return first + next(i for i, line in enumerate(lines) if text in line)


@cuda.jit
def exchange(out, distance, before, after):
    tile, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    tile[t] = t + 1
    if before == 1:
        cuda.syncwarp()
    elif before == 2:
        cuda.syncthreads()
    out[t] = tile[t ^ distance]
    if after:
        cuda.syncthreads()
    tile[t] = -1 - t


@pytest.mark.parametrize("distance, before", [(0, 0), (1, 1), (32, 2)])
def test_ordered_accesses_pass(distance, before):
    out = np.zeros(64, np.float32)
    dk.launch(exchange, 3, 64, out, distance, before, True)
    assert out.tolist() == ((np.arange(64) ^ distance) + 1).tolist()


@pytest.mark.parametrize(
    "distance, before, after, message",
    [
        (
            1,
            0,
            True,
            r"line {write}\): thread \(1, 0, 0\).* wrote .* \(0, 0, 0\) read on line {read}",
        ),
        (
            32,
            1,
            True,
            r"line {read}\): thread \(0, 0, 0\).* read .* \(32, 0, 0\) wrote on line {write}",
        ),
        (32, 2, False, r"line {read}\): thread \(32, 0, 0\).* read .* wrote on line {again}"),
    ],
)
def test_a_race_names_both_threads_and_lines(distance, before, after, message):
    texts = {"write": "= t + 1", "read": "out[t] =", "again": "-1 - t"}
    lines = {name: line_of(exchange, text) for name, text in texts.items()}
    with pytest.raises(dk.EmulatorError, match="race on shared memory.*" + message.format(**lines)):
        dk.launch(exchange, 1, 64, np.zeros(64, np.float32), distance, before, after)


def test_the_check_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("DEVKIT_CHECK_RACES", "0")
    out = np.zeros(64, np.float32)
    dk.launch(exchange, 1, 64, out, 32, 1, True)
    assert out[0] == 33


@cuda.jit
def all_write(out, step):
    flag = cuda.shared.array(0, np.int32)
    flag[0] = 7 + cuda.threadIdx.x * step
    out[cuda.threadIdx.x] = flag[0]


def test_writes_race_only_if_their_values_differ():
    out = np.zeros(40, np.int32)
    dk.launch(all_write, 2, 40, out, 0, shared=4)
    assert (out == 7).all()
    with pytest.raises(dk.EmulatorError, match=r"wrote an element that thread \(0, 0, 0\) wrote"):
        dk.launch(all_write, 1, 40, out, 1, shared=4)


@cuda.jit
def count(out, waits):
    total, halves = cuda.shared.array(1, np.float32), cuda.shared.array(2, np.float16)
    total[0] = 0
    dk.store(halves, 0, dk.half2(0))
    cuda.syncthreads()
    cuda.atomic.add(total, 0, 1)
    cuda.atomic.max(total, 0, 0)
    dk.atomic_add(halves, cuda.threadIdx.x & 1, 1)
    if waits:
        cuda.syncthreads()
    out[0] = total[0] + dk.load(halves, 0, 2).x


def test_atomics_race_only_with_plain_accesses():
    out = np.zeros(1, np.float32)
    dk.launch(count, 1, 64, out, True)
    assert out[0] == 96
    with pytest.raises(dk.EmulatorError, match="race"):
        dk.launch(count, 1, 64, out, False)


def test_a_lock_with_a_fence_orders_accesses():
    @cuda.jit
    def locked(out):
        state = cuda.shared.array(2, np.int32)
        state[0] = state[1] = 0
        cuda.syncthreads()
        while cuda.atomic.compare_and_swap(state, 0, 1):
            pass
        state[1] += 1
        cuda.threadfence_block()
        cuda.atomic.exch(state, 0, 0)
        cuda.syncthreads()
        out[0] = state[1]

    out = np.zeros(1, np.int32)
    dk.launch(locked, 1, 48, out)
    assert out[0] == 48


def test_an_overrun_does_not_hide_in_the_next_shared_array():
    @cuda.jit
    def overrun(out, i):
        a, b = cuda.shared.array(4, np.int32), cuda.shared.array(4, np.int32)
        a[i] = b[i] = 1
        out[0] = a[0] + b[0]

    for i in (4, -5):
        with pytest.raises(dk.EmulatorError, match="outside every array"):
            dk.launch(overrun, 1, 1, np.zeros(1, np.int32), i)
