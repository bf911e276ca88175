"""A Julia set from complex32 points, which take half the memory of complex64."""

import numpy as np
from numba import cuda

import devkit as dk

from .course import fetched, picture, placed, report, size

C, STEPS = np.complex64(-0.4 + 0.6j), 48


@cuda.jit
def julia(points, counts):
    index = cuda.blockIdx.y, cuda.grid(1) * 4
    z, count = dk.load(points, index, 4), dk.float16x4(0)  # four complex32 in one load
    for _ in range(STEPS):
        z = z * z + dk.complex32(C)
        count += dk.where(abs(z.real) < 2, dk.float16x4(1), 0)  # NaN, after overflow, is outside
    dk.store(counts, index, count)


@cuda.jit
def plain_julia(points, counts):
    index = cuda.blockIdx.y, cuda.grid(1)
    z, count = points[index], 0
    for _ in range(STEPS):
        z = z * z + C
        count += abs(z.real) < 2
    counts[index] = count


side = size(2048, 128)
line = np.linspace(-1.6, 1.6, side, dtype=np.float16)
points = (line + 1j * line[:, None]).astype(np.complex64)
halves, wide, counts, plain_counts = placed(
    points.view(np.float32).astype(np.float16), points, *np.zeros((2, side, side), np.uint8)
)
calls = {
    "devkit": lambda: dk.launch(
        julia, (side // 128, side), 32, dk.view(halves, dk.complex32), counts
    ),
    "plain Numba, in complex64": lambda: dk.launch(
        plain_julia, (side // 128, side), 128, wide, plain_counts
    ),
}
for call in calls.values():
    call()
# Near the set, orbits are chaotic, and rounding decides. Elsewhere both agree.
assert (abs(fetched(counts).astype(int) - fetched(plain_counts)) <= 1).mean() > 0.9

figure, file = picture("julia")
figure.subplots().imshow(fetched(counts), cmap="magma", extent=(-1.6, 1.6, 1.6, -1.6))
figure.savefig(file)
report(calls)
