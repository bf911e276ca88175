"""Time on the host: a launch, a first compile, and the import."""

import os
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np
from numba import cuda

import devkit as dk

from .registry import Measurement, benchmark

SIZE = 128


@cuda.jit
def add(x, y, out):
    i = cuda.grid(1)
    out[i] = x[i] + y[i]


def host_microseconds(calls, rounds=15, repeats=500):
    def once(call):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        cuda.synchronize()
        return (time.perf_counter() - start) / repeats * 1e6

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Grid size")
        samples = [{name: once(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


@benchmark
def launch():
    x, y, out = (cuda.to_device(np.full(SIZE, n, np.float32)) for n in (1, 2, 0))
    for expected in (3, 5, 7):  # The third launch is native.
        dk.launch(add, 1, SIZE, x, y, out)
        assert (out.copy_to_host() == expected).all()
        x, out = out, x
    times = host_microseconds(
        {
            "devkit": lambda: dk.launch(add, 1, SIZE, x, y, out),
            "Numba": lambda: add[1, SIZE](x, y, out),
        }
    )
    return Measurement(times["devkit"] / times["Numba"], "time over Numba's launch", times)


@benchmark
def launch_torch():
    import torch

    for _ in range(3):
        x, y, out = torch.randn(3, SIZE, device="cuda")
        dk.launch(add, 1, SIZE, x, y, out)
        assert torch.equal(out, x + y)
    times = host_microseconds(
        {
            "devkit": lambda: dk.launch(add, 1, SIZE, x, y, out),
            "torch.add": lambda: torch.add(x, y),
            "torch.add with out=": lambda: torch.add(x, y, out=out),
            "Numba": lambda: add[1, SIZE](x, y, out),
        }
    )
    fastest = min(times["torch.add"], times["torch.add with out="])
    return Measurement(times["devkit"] / fastest, "time over the faster torch.add's", times)


def in_a_new_process(setup, timed, runs=3, **environment):
    program = (
        f"import time\n{setup}\nt = time.perf_counter()\n{timed}\nprint(time.perf_counter() - t)"
    )
    command, environment = [sys.executable, "-c", program], os.environ | environment
    outputs = [subprocess.check_output(command, env=environment) for _ in range(runs)]
    return statistics.median(map(float, outputs)) * 1e6


DEMO = (
    "from samples.bias_gelu_mx import *\n"
    "_, launch = launcher(np.ones((64, 64), bfloat16), np.ones(64, bfloat16))",
    "launch(); cuda.synchronize()",
)


@benchmark
def first_compile():
    times = {"devkit": in_a_new_process(*DEMO, DEVKIT_CACHE_SIZE="0")}
    return Measurement(None, "the demo's kernel, in a new process", times)


@benchmark
def import_time():
    times = {"devkit": in_a_new_process("from numba import cuda", "import devkit")}
    return Measurement(None, "on top of `from numba import cuda`", times)
