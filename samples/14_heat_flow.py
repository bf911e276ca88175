"""Heat flow in an insulated plate: a stencil as a stage, with `at.offset` and a boundary mode."""

import numpy as np
from numba import cuda
from scipy import ndimage

import devkit as dk

from .course import fetched, picture, placed, report, size

RATE, STEPS = np.float32(0.2), 40


@dk.epilog
def diffuse(v, at, u):  # With "edge", a cell outside equals its neighbour, so no heat leaves.
    up, down = dk.load(u, at.offset(-1, 0), mode="edge"), dk.load(u, at.offset(1, 0), mode="edge")
    left, right = (
        dk.load(u, at.offset(0, -1), mode="edge"),
        dk.load(u, at.offset(0, 1), mode="edge"),
    )
    return v + RATE * (up + down + left + right - 4 * v)


@cuda.jit
def plain_diffuse(u, out):
    (j, i), (rows, columns) = cuda.grid(2), u.shape
    if i < rows and j < columns:
        around = u[max(i - 1, 0), j] + u[min(i + 1, rows - 1), j]
        around += u[i, max(j - 1, 0)] + u[i, min(j + 1, columns - 1)]
        out[i, j] = u[i, j] + RATE * (around - np.float32(4) * u[i, j])


side = size(2048, 64)
y, x = np.ogrid[0 : 1 : side * 1j, 0 : 1 : side * 1j]
start = np.float32((np.hypot(x - 0.3, y - 0.3) < 0.2) | (x > 0.9))
u, spare = placed(start, start)
expected = start.astype(np.float64)
for _ in range(STEPS):
    u, spare = dk.apply(u, diffuse(u), out=spare), u
    expected += RATE * ndimage.laplace(expected, mode="nearest")
np.testing.assert_allclose(fetched(u), expected, atol=1e-5)

figure, file = picture("heat_flow")
for axes, field in zip(figure.subplots(1, 2), (start, fetched(u)), strict=True):
    axes.imshow(field, cmap="inferno", vmin=0, vmax=1)
figure.savefig(file)

calls = {
    "devkit": lambda: dk.apply(u, diffuse(u), out=spare),
    "plain Numba": lambda: dk.launch(plain_diffuse, (side // 32, side // 8), (32, 8), u, spare),
}
for call in calls.values():
    call()
    expected = fetched(u) + RATE * ndimage.laplace(fetched(u), mode="nearest")
    np.testing.assert_allclose(fetched(spare), expected, atol=1e-5)
report(calls)
