"""Bias, GELU and MXFP8 in one hand-written kernel, at the speed of a copy.

    python -m samples.bias_gelu_mx [FILE.npy | FILE.npz | FILE.safetensors]

It checks the kernel against NumPy and, on a GPU, times it beside a copy and beside plain Numba.
"""

import argparse
import sys

import numpy as np
from cuda.bindings import driver
from ml_dtypes import bfloat16
from numba import cuda

import devkit as dk

from . import plain_numba
from .inputs import Matrix, read_matrices
from .reference import count_mismatches
from .timing import median_seconds

LANES = 32  # a whole MX block, so a thread finds its scale alone
THREADS = (32, 2)
MOST_ROWS = 65535 * THREADS[1]  # in one grid


@cuda.jit
def bias_gelu_mx(x, codes, scales, epilog):
    block, row = cuda.grid(2)
    index = row, block * LANES
    # No bounds checks: lanes past an edge read as zero, and are dropped when stored.
    v = epilog(dk.load(x, index, LANES), index, x.shape)
    elements, scale = dk.mx.quantize_block(v, "e4m3")
    dk.store(codes, index, elements.view(np.uint8))
    dk.store(scales, (row, block), scale)


def launcher(x, bias):
    """Return the kernel's outputs, and a function that launches it."""
    rows, columns = x.shape
    place = cuda.to_device if dk.uses_gpu() else np.asarray
    codes = place(np.empty((rows, columns), np.uint8))
    scales = place(np.empty((rows, -(-columns // 32)), np.uint8))
    arrays, epilog = (place(x), codes, scales), dk.bias(place(bias)) | dk.gelu_tanh
    grid = -(-scales.shape[1] // THREADS[0]), -(-min(rows, MOST_ROWS) // THREADS[1])
    parts = [[a[first : first + MOST_ROWS] for a in arrays] for first in range(0, rows, MOST_ROWS)]

    def launch():
        for part in parts:
            dk.launch(bias_gelu_mx, grid, THREADS, *part, epilog)

    return (codes, scales), launch


def check(name, x, bias):
    outputs, launch = launcher(x, bias)
    launch()
    codes, scales = (a.copy_to_host() if dk.uses_gpu() else a for a in outputs)
    wrong = count_mismatches(x, bias, codes, scales)
    verdict = f"{wrong} elements DIFFER from NumPy" if wrong else "matches NumPy"
    print(f"{name:<42} {x.dtype!s:>8} {x.shape[0]:>6} x {x.shape[1]:<6} {verdict}")
    return not wrong


def compare_speed(name, x, bias):
    (codes, scales), ours = launcher(x, bias)
    source, target = cuda.to_device(x), cuda.device_array_like(x)
    addresses = [a.__cuda_array_interface__["data"][0] for a in (target, source)]
    moved = x.nbytes + codes.nbytes + scales.nbytes
    jobs = {
        "device copy": (lambda: driver.cuMemcpyDtoDAsync(*addresses, x.nbytes, 0), 2 * x.nbytes),
        "devkit": (ours, moved),
        "plain Numba": (plain_numba.launcher(source, cuda.to_device(bias), codes, scales), moved),
    }
    seconds = median_seconds({job: call for job, (call, _) in jobs.items()})
    speeds = {job: size / seconds[job] for job, (_, size) in jobs.items()}
    print(f"\n{name} on {cuda.get_current_device().name}:")
    for job, speed in speeds.items():
        share = speed / speeds["device copy"]
        print(
            f"  {job:<12} {seconds[job] * 1e6:8.1f} us {speed / 1e9:7.0f} GB/s {share:5.2f} x copy"
        )
    print(f"  devkit.memory holds {dk.memory.stats().mapped_bytes >> 20} MiB")


def random_matrix():
    shape = (16384, 8192) if dk.uses_gpu() else (256, 1000)
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32).astype(bfloat16)
    return Matrix("random", x, rng.standard_normal(shape[1]).astype(bfloat16))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "file", nargs="?", help="a .npy, .npz or .safetensors file with float matrices"
    )
    file = parser.parse_args().file
    dk.memory.install()
    try:
        matrices = read_matrices(file) if file else [random_matrix()]
    except (OSError, ValueError, MemoryError) as error:
        reason = getattr(error, "strerror", None) or str(error) or "does not fit in memory"
        parser.exit(2, f"{file}: {reason.splitlines()[0]}\n")
    all_match = all([check(*matrix) for matrix in matrices])  # noqa: C419  (checks every one)
    if dk.uses_gpu():
        compare_speed(*max(matrices, key=lambda matrix: matrix.x.nbytes))
    else:
        print("This ran on the CPU emulator. On a GPU it also measures bandwidth.")
    sys.exit(not all_match)


if __name__ == "__main__":
    main()
