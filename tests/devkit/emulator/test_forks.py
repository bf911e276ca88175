"""A child that is forked while another thread uses the emulator can use it too."""

import contextlib
import multiprocessing
import threading
import time

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from devkit.testing import emulated
from tests.processes import own_process


def add_one(x):
    x[cuda.grid(1)] += 1


def spin(flags):
    flags[1] = 1
    while cuda.atomic.add(flags, 0, 0) == 0:
        pass


def compile_and_launch(is_plain):
    x = np.zeros(64)
    cuda.jit(add_one)[2, 32](x) if is_plain else dk.launch(cuda.jit(add_one), 2, 32, x)
    assert (x == 1).all()


def assert_a_child_can_launch(is_plain):
    child = multiprocessing.get_context("fork").Process(target=compile_and_launch, args=[is_plain])
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0


@pytest.mark.slow
@own_process(DEVKIT_DEVICE="cpu")
def test_a_fork_while_a_kernel_runs():
    flags = np.zeros(2, np.int32)
    other = threading.Thread(target=dk.launch, args=(cuda.jit(spin), 1, 32, flags), daemon=True)
    other.start()
    while not flags[1]:
        time.sleep(0.01)
    assert_a_child_can_launch(is_plain=False)
    flags[0] = 1
    other.join()
    compile_and_launch(is_plain=False)


@pytest.mark.slow
@pytest.mark.parametrize("is_plain", [False, True])
@own_process(DEVKIT_DEVICE="cpu")
def test_forks_while_kernels_compile(is_plain):
    is_over, launches = threading.Event(), []

    def keep_compiling():
        while not is_over.is_set():
            launches.append(compile_and_launch(is_plain))

    with emulated() if is_plain else contextlib.nullcontext():
        other = threading.Thread(target=keep_compiling, daemon=True)
        other.start()
        for _ in range(4):  # The first comes as the other thread starts to load the emulator.
            time.sleep(0.02)
            assert_a_child_can_launch(is_plain)
        assert other.is_alive()
        is_over.set()
        other.join()
    assert launches
