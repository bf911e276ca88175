"""What the samples share: arrays that suit the machine, and a table of times."""

from pathlib import Path

import numpy as np
from numba import cuda

import devkit as dk

ON_GPU = dk.uses_gpu()
rng = np.random.default_rng(0)


def size(on_gpu, on_emulator):
    return on_gpu if ON_GPU else on_emulator


def normal(shape, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def placed(*arrays):
    """Return the arrays on the GPU if there is one, and otherwise as they are."""
    return [cuda.to_device(array) if ON_GPU else array.copy() for array in arrays]


def fetched(array):
    return array.copy_to_host() if ON_GPU else array


def report(calls):
    """Say that the result is right, and on a GPU time the `calls`, of which devkit's is first."""
    print("The result is right.")
    if not ON_GPU:
        print("This ran on the CPU emulator. On a GPU it is also timed.")
        return
    times = {name: dk.benchmark(call, repeats=9).median for name, call in calls.items()}
    for name, time in times.items():
        print(f"  {name:<28} {time * 1e6:9.1f} us {time / next(iter(times.values())):6.2f} x")


def picture(name):
    """Return a new figure, and the file in the current folder for it."""
    from matplotlib.figure import Figure

    print(f"The picture is {name}.png.")
    return Figure(layout="constrained"), Path(f"{name}.png")
