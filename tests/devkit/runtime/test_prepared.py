"""The short path of a launch, against a stand-in for the driver's C function."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from devkit.runtime import arrays, gpu
from devkit.runtime.arguments import flatten, parameter_types
from devkit.runtime.device.geometry import Geometry
from devkit.runtime.fingerprints import READERS
from tests.devkit.epilogs.test_chain import scaled, times

ADDRESSES = ctypes.POINTER(ctypes.c_size_t)
LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ADDRESSES
)


@pytest.fixture
def driver(monkeypatch):
    state = SimpleNamespace(status=0, launches=[])

    def launch(config, kernel, _, extra):
        assert (extra[0], extra[2], extra[4]) == (1, 2, 0)
        size = ctypes.c_size_t.from_address(extra[3]).value
        words = list((ctypes.c_uint * 10).from_address(config))
        state.launches.append((kernel, words[:7], words[8], ctypes.string_at(extra[1], size)))
        return state.status

    function = LAUNCH(launch)
    function.argtypes = [ctypes.c_void_p] * 4
    monkeypatch.setattr(gpu, "_library", lambda: SimpleNamespace(cuLaunchKernelEx=function))
    monkeypatch.setattr(gpu, "checked", lambda _, handle: int(handle) + 1)
    monkeypatch.setattr(gpu.kernels, "handle_of", lambda _: 54)
    return state


@cuda.jit
def kernel(flag, x, byte, pair, epilog, single, view):
    pass


def arguments(n):
    x = replace(arrays.of_numpy(np.zeros((3, 8), np.float32)), address=4096 * n, device=0)
    epilog = times(x) | scaled(n / 3, shift=n)
    return n == 1, x, np.int8(-n), (n, 0.5 * n), epilog, np.float32(n), dk.view(x, dk.float32x4)


def fingerprint(args):
    key, values = [], []
    READERS[tuple](args, key, values)
    return key, values


def in_full(args):
    return flatten(kernel, parameter_types(kernel, args), args)


def prepared(device):
    context = device.primary_context = SimpleNamespace(device=device)
    return gpu.Prepared(None, context, Geometry.checked((2, 3), 4, 16), 9, in_full(arguments(1)))


def test_it_sends_what_a_full_launch_would(driver):
    key, values = fingerprint(arguments(2))
    assert key == fingerprint(arguments(1))[0] and prepared(SimpleNamespace()).run(values) == 0
    assert driver.launches == [(55, [2, 3, 1, 4, 1, 1, 16], 9, in_full(arguments(2)).packed())]


def test_it_passes_on_a_refusal_and_never_uses_a_closed_context(driver):
    launch = prepared(device := SimpleNamespace())
    driver.status = 400
    assert launch.run(launch.values) == 400
    device.primary_context = None
    assert launch.run(launch.values) and len(driver.launches) == 1
