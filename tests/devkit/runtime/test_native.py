"""The native path makes the same driver calls as the Python executor, whatever changes.

The driver's launch is replaced by one that takes notes. With no GPU, CPU tensors stand in.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from devkit.runtime import calls
from devkit.runtime.arrays import Array, results, trees
from devkit.runtime.device import driver
from devkit.runtime.launch import descriptors, gpu
from tests.devkit.epilogs.test_chain import keep, scaled
from tests.processes import own_process

from .test_plans import H100

torch = pytest.importorskip("torch")
WORD = ctypes.c_size_t


def c_function(python):
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(python)


class Recorder:
    def __init__(self):
        self.launches, self.notes, self.statuses, self.python_runs = [None], [], [], 0
        self.pool, self.counter = {}, itertools.count()
        self.device = "cuda" if dk.uses_gpu() else "cpu"
        real = driver.library() if dk.uses_gpu() else None
        library = SimpleNamespace(
            cuLaunchKernelEx=c_function(self.launch),
            cuMemsetD8Async=c_function(lambda *args: self.notes.append(args) or 0),
            **{
                name: getattr(real, name) if real else c_function(lambda *_: 0)
                for name in ("cuCtxGetId", "cuPointerGetAttribute", "cuStreamIsCapturing")
            },
        )
        driver.library = lambda: library
        gpu.GpuLauncher.load = lambda _, launch: self.load(launch)
        self.maker, results.maker = results.maker, self.same_results
        self.execute, calls.execute = calls.execute, self.counted
        if not real:
            self.pretend()

    def pretend(self):
        def on_gpu(value, leaf_of=trees.leaf_of):
            leaf = leaf_of(value)
            return replace(leaf, device=0) if isinstance(leaf, Array) else leaf

        trees.leaf_of, calls.target_of = on_gpu, lambda _: H100
        driver.device_count = lambda: 2
        torch._C._cuda_getDevice = lambda: 0
        driver.on_device, driver.device_of = lambda _: contextlib.nullcontext(), lambda _: 0
        descriptors._encode = lambda *args: repr(args).encode()[-128:].ljust(128)
        gpu.GpuLauncher.copy = lambda _, *args: self.notes.append(args)

    def load(self, launch):
        identity = launch.kernel, launch.signature, launch.parameters.positions
        if identity not in [known and known[0] for known in self.launches]:
            self.launches.append((identity, len(launch.parameters.template)))
        return gpu.Loaded(None, [known and known[0] for known in self.launches].index(identity))

    def counted(self, *args):
        self.python_runs += 1
        return self.execute(*args)

    def same_results(self, like, allocation):
        """The n-th allocation of a call is always the same array, so that addresses compare."""
        make, kind = self.maker(like, allocation), like.kind
        return lambda: self.pool.setdefault((next(self.counter), kind, allocation), make())

    def launch(self, config, function, pointers, extra):
        (*_, positions), size = self.launches[function]
        if extra:
            key, start, size_key, size_address, end = (WORD * 5).from_address(extra)
            assert (key, size_key, end, WORD.from_address(size_address).value) == (1, 2, 0, size)
            data = ctypes.string_at(start, size)
        else:
            starts, sizes = (
                (WORD * len(positions)).from_address(pointers),
                np.diff([*positions, size]),
            )
            data = b"".join(map(ctypes.string_at, starts, sizes.tolist()))
        self.notes.append(
            (ctypes.string_at(config, ctypes.sizeof(gpu.LaunchConfig)), function, data)
        )
        return self.statuses.pop(0) if self.statuses else 0

    def observe(self, call, watched):
        """Return a call's driver calls, its value or error, and its announcements."""
        self.notes, self.counter = [], itertools.count()
        before = [tensor._version for tensor in watched]
        try:
            value = call()
            outcome = type(value), [(a.address, a.shape, a.strides) for a in trees.arrays_in(value)]
        except (TypeError, ValueError, OverflowError) as error:
            outcome = repr(error)
        return self.notes, outcome, [t._version - n for t, n in zip(watched, before, strict=True)]

    def compare(self, variants, watched=()):
        """Return how many of the calls were native, when each comes after every other."""
        with mock.patch.multiple(calls.native, repeat=lambda *_: calls.MISSED, record=mock.DEFAULT):
            expected = [self.observe(call, watched) for call in variants]
        for first in range(len(variants)):
            for place in [first, first, *range(len(variants))]:
                assert self.observe(variants[place], watched) == expected[place], (first, place)
        native = 0
        for call in variants:
            self.observe(call, watched)
            self.python_runs = 0
            native += bool(self.observe(call, watched)[0]) and not self.python_runs
        return native


@cuda.jit
def kernel(flag, x, byte, pair, epilog, number, view):
    x[0, 0] = flag


def launches(new):
    x, y, whole = new(3, 8), new(3, 8), new(100)
    usual = {"flag": True, "x": x, "byte": np.int8(-1), "pair": (1, 0.5), "number": np.float32(2)}
    usual |= {"epilog": keep(y) | scaled(0.1), "view": dk.view(y, dk.float32x4)}
    changes = [
        {},
        {"flag": False, "byte": np.int8(7), "pair": (-(2**40), -0.0), "number": np.float32(3)},
        {"x": y, "epilog": keep(x) | scaled(1e300), "view": dk.view(x, dk.float32x4)},
        {"x": whole[1:25].view(3, 8)},
        {"x": whole[:48].view(3, 16)[:, ::2]},
        {"number": 2 + 3j},
        {"number": dk.half2(1, 2)},
        {"number": dk.half2(3, 4)},
        {"number": dk.float32x2(3, 4)},
        {"pair": (2**63, 0.5)},  # This and the rest are left to Python.
        {"view": dk.view(x, dk.float32x2), "number": [1]},
        {"x": x._neg_view(), "number": None},
    ]
    names = kernel.py_func.__code__.co_varnames

    def launch(change, grid=(2, 3)):
        dk.launch(kernel, grid, 4, *((usual | change)[name] for name in names), shared=16)

    variants = [functools.partial(launch, change) for change in changes]
    return [*variants, lambda: launch({}, 5), lambda: launch({}, [5])], [x, y], 10


def elementwise(new):
    x, y, whole, b = new(4, 64), new(4, 64), new(1024), new(64)
    tracked, sums = torch.nn.Parameter(new(64)), new(4)
    pieces = [whole[start : start + 256].view(4, 64) for start in (0, 4, 256, 512, 513)]
    variants = [
        lambda: dk.apply(x, dk.bias(b) | dk.relu),
        lambda: dk.apply(y, dk.bias(x[1]) | dk.relu),
        lambda: dk.apply(x, dk.bias(b) | dk.relu, dtype=torch.float16),
        torch.no_grad()(lambda: dk.apply(x, dk.bias(tracked) | dk.relu)),
        lambda: dk.apply(x, dk.stages.row_sums(sums), out=y),
        lambda: dk.mx.quantize(x, axis=0),
        lambda: dk.mx.quantize_per_tensor(x, scale=2.0),
        lambda: dk.rms_norm(x, b, eps=1e-3),
        lambda: dk.rms_norm(x, b),
        lambda: dk.apply(x, dk.bias(tracked) | dk.relu, out=y),  # The rest are refused.
        lambda: dk.apply(x, dk.stages.row_sums(y[0, :4]), out=y),
    ]
    variants += [functools.partial(dk.apply, pieces[0], dk.relu, out) for out in pieces]
    return variants, [x, y, whole, sums, b], 9 + 4


def products(new):
    a, other, b, deep = (
        new(*shape).half() for shape in ((256, 64), (256, 64), (64, 256), (16, 8192))
    )
    out, scale = new(256, 256).half(), new(256)
    weights = dk.mx.MXArray(*(new(n, 256).to(torch.uint8) for n in (64, 2)), axis=0)
    variants = [
        lambda: dk.matmul(a, b),
        lambda: dk.matmul(other, b, out=out),
        lambda: dk.matmul(a, b, c=out, out=out, alpha=2, b_scale=scale),
        lambda: dk.matmul(a, b, c=out, out=out, alpha=3.5, b_scale=scale, beta=-1),
        lambda: dk.matmul(a, b, c=out, out=out, alpha=3.5, b_scale=scale, beta=0),
        lambda: dk.matmul(deep, deep.T),
        lambda: dk.matmul(a, weights, gate=dk.relu),
        lambda: dk.matmul(a[:100], b, dtype=dk.mx.DType(layout="tiled")),
        lambda: dk.matmul(out[:, :64], b, out=out),  # This is refused.
    ]
    return variants, [a, b, out], 8


@pytest.mark.parametrize("case", ["launches", "elementwise", "products"])
@own_process()
def test_both_paths_make_the_same_calls(case):
    recorder = Recorder()
    variants, watched, native = globals()[case](lambda *s: torch.ones(s, device=recorder.device))
    assert recorder.compare(variants, watched) == native


@pytest.mark.gpu
@own_process()
def test_both_paths_agree_on_other_libraries_and_streams():
    import cupy

    recorder, host = Recorder(), np.ones((4, 64), np.float32)
    on_stream = cuda.to_device(host, cuda.stream())
    arrays = [cuda.to_device(host), on_stream, cuda.to_device(host)[:, 1:], cupy.asarray(host)]
    arrays += [cupy.asarray(host).T, torch.ones(4, 64, device="cuda")]
    variants = [functools.partial(dk.apply, x, dk.relu) for x in arrays]

    def within(context, call):
        with context():
            return call()

    cupys, torchs = cupy.cuda.Stream(), torch.cuda.Stream()
    variants.append(functools.partial(within, lambda: cupys, variants[3]))
    variants.append(functools.partial(within, lambda: torch.cuda.stream(torchs), variants[5]))
    assert recorder.compare(variants) == len(variants)


@own_process()
def test_failures_references_and_threads():
    recorder = Recorder()
    a, x = (
        torch.ones(16, 8192, device=recorder.device).half(),
        torch.ones(8, device=recorder.device),
    )
    for _ in range(3):
        dk.matmul(a, a.T), dk.apply(x, scaled(2.0), x)

    recorder.statuses, recorder.notes = [1], []  # The first launch fails, so Python starts over.
    dk.matmul(a, a.T)
    assert len(recorder.notes) == 3
    recorder.statuses, recorder.notes = [0, 1], []  # Starting over now would repeat a write.
    with pytest.raises(cuda.driver.CudaAPIError, match="INVALID_VALUE"):
        dk.matmul(a, a.T)
    assert len(recorder.notes) == 2

    def count():
        for _ in range(100):
            recorder.observe(lambda: (dk.apply(x, scaled(2.0), x), dk.matmul(a, a.T)), [])
        return [sys.getrefcount(value) for value in (x, a, calls.MISSED, *recorder.pool.values())]

    assert count() == count()

    recorder.notes, recorder.python_runs = [], 0
    threads = [
        threading.Thread(
            target=lambda n=n: [
                torch.ones(1, device=x.device),
                *(dk.apply(x, scaled(n / 2), x) for _ in range(200)),
            ]
        )
        for n in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    launched = [data for _, _, data in recorder.notes]
    assert sorted(map(launched.count, set(launched))) == [200] * 4
