"""Measures the errors of `block_fft`. As a program, it prints the table of docs/fft.md."""

import functools

import numpy as np
import scipy.fft
from numba import cuda

import devkit as dk

PARTS = {dk.complex32: np.float16, np.complex64: np.float32, np.complex128: np.float64}
BOUNDS = {dk.complex32: (0.3, 2), np.complex64: (1.6, 10), np.complex128: (1.6, 10)}


def normal(rng, *shape):
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0].copy()


@functools.cache
def transforming(size, lanes, transforms, layout="blocked"):
    stripes = dk.vector(np.int32, lanes)(*range(0, size, size // lanes))
    apart, start = (1, stripes) if layout == "striped" else (lanes, 0)

    @cuda.jit
    def transform(x, out, inverse):
        index = cuda.blockIdx.x * transforms + cuda.threadIdx.y, start + cuda.threadIdx.x * apart
        v = dk.block_fft(dk.load(x, index, lanes), size, inverse, transforms, layout)
        dk.store(out, index, v)

    return transform


def errors_of(dtype, size, lanes, transforms=1, blocks=2, layout="blocked"):
    """Return the root-mean-square error and the largest, on normal data, in either direction.

    Both are over the exact result's root mean square, in units of the parts' epsilon.
    """
    part, found = PARTS[dtype], []
    x = np.random.default_rng(0).standard_normal((blocks * transforms, 2 * size)).astype(part)
    for inverse, reference in enumerate((scipy.fft.fft, scipy.fft.ifft)):
        out = np.full_like(x, np.nan)
        arrays = (dk.view(a, dtype) if dtype is dk.complex32 else a.view(dtype) for a in (x, out))
        kernel, block = transforming(size, lanes, transforms, layout), (size // lanes, transforms)
        dk.launch(kernel, blocks, block, *arrays, bool(inverse))
        given, result = (a.astype(np.longdouble).view(np.clongdouble) for a in (x, out))
        exact = reference(given)
        error = abs(result - exact) / np.sqrt(np.mean(abs(exact) ** 2)) / np.finfo(part).eps
        found.append((np.sqrt(np.mean(error**2)), error.max()))
    return np.max(found, axis=0)


if __name__ == "__main__":
    for size in (16, 64, 256, 1024, 4096, 8192):
        counts = [lanes for lanes in (2, 4, 8, 16, 32) if 1 <= size / lanes <= 1024]
        worst = (
            np.max([errors_of(dtype, size, n, blocks=32768 // size) for n in counts], axis=0)
            for dtype in PARTS
        )
        print(f"| {size} |", *(f"{rms:.2f} | {most:.1f} |" for rms, most in worst), flush=True)
