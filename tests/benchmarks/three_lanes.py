"""Pixels and particles, beside the same algorithms in plain Numba with fastmath."""

import numpy as np
from numba import cuda
from numba.cuda import libdevice

import devkit as dk
from samples.timing import median_seconds

from .registry import Measurement, benchmark

HALF, ZERO, RADIUS, SOFTENING = np.float32([0.5, 0, 0.1, 0.01])
THREADS, PIXELS = 256, 4


@cuda.jit(fastmath=True, forceinline=True)
def source_of(i, scale, extent):
    """Return the two source indices around a result's pixel, and the weight of the second."""
    place = max((np.float32(i) + HALF) * scale - HALF, ZERO)
    first = np.uint32(place)
    return first, min(np.uint32(first + 1), np.uint32(extent - 1)), place - np.float32(first)


@cuda.jit(fastmath=True, forceinline=True)
def pixel(image, rows, x, scale):
    (above, below, down), (left, right, across) = rows, source_of(x, scale, image.shape[1])
    a = dk.float32x6(image[above, left], image[below, left])
    b = dk.float32x6(image[above, right], image[below, right])
    both = a + (b - a) * across
    return both[:3] + (both[3:] - both[:3]) * down


@cuda.jit(fastmath=True)
def resize(image, out, scale):
    """`image` holds pixels. `out` has rows of bytes, so that four pixels are three words."""
    x, y = cuda.grid(2)
    rows, x = source_of(y, scale, image.shape[0]), np.uint32(x * PIXELS)
    a, b = pixel(image, rows, x, scale), pixel(image, rows, np.uint32(x + 1), scale)
    c, d = pixel(image, rows, np.uint32(x + 2), scale), pixel(image, rows, np.uint32(x + 3), scale)
    dk.store(out, (y, 3 * x), dk.concat(a, b, c, d))


@cuda.jit(fastmath=True)
def plain_resize(image, out, scale):
    x, y = cuda.grid(2)
    above, below, down = source_of(np.uint32(y), scale, image.shape[0])
    left, right, across = source_of(np.uint32(x), scale, image.shape[1])
    for c in range(3):
        a, b = np.float32(image[above, left, c]), np.float32(image[below, left, c])
        a += (np.float32(image[above, right, c]) - a) * across
        b += (np.float32(image[below, right, c]) - b) * across
        out[np.uint32(y), np.uint32(x), c] = np.uint8(a + (b - a) * down + HALF)


@cuda.jit(fastmath=True, launch_bounds=(THREADS, 4))
def accelerate(bodies, out):
    tile, total = cuda.shared.array(THREADS, dk.float32x4), dk.float32x3(0)
    own = dk.load(bodies, (cuda.grid(1), 0), 4).xyz
    for first in range(0, len(bodies), THREADS):
        tile[cuda.threadIdx.x] = dk.load(bodies, (first + cuda.threadIdx.x, 0), 4)
        cuda.syncthreads()
        for group in range(0, THREADS, 64):
            for j in dk.unroll(64):
                other = tile[group + j]
                d = other.xyz - own
                softened = dk.concat(RADIUS, d)  # The sum then starts from the softening.
                inverse = dk.rsqrt(dk.dot(softened, softened))
                total += d * (other.w * inverse * inverse * inverse)
        cuda.syncthreads()
    dk.store(out, (cuda.grid(1), 0), total)


@cuda.jit(fastmath=True, launch_bounds=(THREADS, 4))
def plain_accelerate(bodies, out):
    tile, i = cuda.shared.array((THREADS, 4), np.float32, alignment=16), cuda.grid(1)
    x, y, z = bodies[i, 0], bodies[i, 1], bodies[i, 2]
    ax = ay = az = ZERO
    for first in range(0, len(bodies), THREADS):
        for c in range(4):
            tile[cuda.threadIdx.x, c] = bodies[first + cuda.threadIdx.x, c]
        cuda.syncthreads()
        j = np.uint32(0)
        while j < THREADS:  # The compiler unrolls this, and with a range takes twice the time.
            dx, dy, dz = tile[j, 0] - x, tile[j, 1] - y, tile[j, 2] - z
            inverse = libdevice.rsqrtf(SOFTENING + dx * dx + dy * dy + dz * dz)
            pull = tile[j, 3] * inverse * inverse * inverse
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
            j = np.uint32(j + 1)
        cuda.syncthreads()
    out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


def beside_plain_numba(calls, check):
    for call in calls.values():
        call()
        check()
    seconds = median_seconds(calls, repeats=5)
    ratio = seconds["plain Numba"] / seconds["devkit"]
    return Measurement.of_seconds(ratio, "speed over plain Numba's", seconds)


def device():
    return "cuda" if dk.uses_gpu() else "cpu"


@benchmark
def rgb_resize(side=6144):
    import torch

    image = torch.randint(0, 256, (side * 2 // 3, side * 2 // 3, 3), device=device()).byte()
    out, scale = image.new_empty((side, side, 3)), np.float32(2 / 3)
    planes = image.permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(planes, (side, side), mode="bilinear")[0]
    rows, grid = out.view(side, -1), (side // 32, side // 8)

    pixels = dk.view(image.view(len(image), -1), dk.uint8x3)

    def check():
        assert (out - expected.permute(1, 2, 0)).abs().max() < 0.75
        out.zero_()

    calls = {
        "devkit": lambda: dk.launch(
            resize, (grid[0] // PIXELS, grid[1]), (32, 8), pixels, rows, scale
        ),
        "plain Numba": lambda: dk.launch(plain_resize, grid, (32, 8), image, out, scale),
    }
    return beside_plain_numba(calls, check)


@benchmark
def n_body(count=132 * 4 * THREADS):
    import torch

    bodies = torch.rand((count, 4), device=device())
    out, d = bodies.new_empty((count, 3)), (bodies[:, :3] - bodies[-64:, None, :3]).double()
    pulls = bodies[:, 3] * (d.square().sum(2) + float(SOFTENING)) ** -1.5
    expected = (d * pulls[..., None]).sum(1)

    def check():
        assert (out[-64:] - expected).norm() < 1e-4 * expected.norm()
        out.zero_()

    calls = {
        name: lambda kernel=kernel: dk.launch(kernel, count // THREADS, THREADS, bodies, out)
        for name, kernel in (("devkit", accelerate), ("plain Numba", plain_accelerate))
    }
    return beside_plain_numba(calls, check)
