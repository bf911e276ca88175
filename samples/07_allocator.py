"""The allocator under buffers that keep growing: it maps little more than is live."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np
from numba import cuda

import devkit as dk
from devkit.testing import emulated

from .course import ON_GPU, picture, size


def grow():
    """Replace one of four buffers after another by a longer copy, and return the seconds."""
    buffers, start = (
        [cuda.to_device(np.full(1024, n, np.uint8)) for n in range(4)],
        time.perf_counter(),
    )
    for step in range(size(200, 40)):
        old = buffers[step % 4]
        buffers[step % 4] = new = cuda.device_array(len(old) * 5 // 4, np.uint8)
        new[: len(old)].copy_to_device(old)
    assert [buffer[:1024].copy_to_host().mean() for buffer in buffers] == [0, 1, 2, 3]
    return time.perf_counter() - start


if sys.argv[1:] == ["--numba"]:
    grow()
    sys.exit(print(f"  {'plain Numba':<28} {grow() * 1e6:9.1f} us"))

dk.memory.install(trace=True)  # or set NUMBA_CUDA_MEMORY_MANAGER=devkit.memory
with contextlib.nullcontext() if ON_GPU else emulated():
    grow()
print("The result is right.")
if ON_GPU:
    _, file = picture("allocator")
    dk.memory.plot_timeline(file)
    stats = dk.memory.stats()
    live, mapped = stats.peak_live_bytes >> 20, stats.peak_mapped_bytes >> 20
    print(f"At the peak {live} MiB were live, in {mapped}.")
    print(f"  {'devkit':<28} {grow() * 1e6:9.1f} us", flush=True)
    environment = os.environ | {"NUMBA_CUDA_MEMORY_MANAGER": "default"}
    subprocess.run([sys.executable, "-m", __spec__.name, "--numba"], env=environment, check=True)
else:
    print("This ran on host memory. On a GPU it is timed, and draws the allocator's timeline.")
