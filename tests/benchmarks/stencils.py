"""Stencils in float32, as a share of a device copy's bandwidth."""

import numpy as np
from numba import cuda

import devkit as dk
from samples.timing import median_seconds

from .registry import Measurement, benchmark

SIDE_2D, SIDE_3D, PLANES_A_THREAD = 8192, 512, 8
FOUR, SIX = np.float32(4), np.float32(6)


@dk.epilog
def five_points(v, at, u):
    up, down = dk.load(u, at.offset(-1, 0), mode="edge"), dk.load(u, at.offset(1, 0), mode="edge")
    left, right = (
        dk.load(u, at.offset(0, -1), mode="edge"),
        dk.load(u, at.offset(0, 1), mode="edge"),
    )
    return up + down + left + right - 4 * v


@dk.epilog
def seven_points(v, at, u):
    total = 0
    for step in (-1, 1):
        total += (
            dk.load(u, at.offset(0, 0, planes=step), mode="edge")
            + dk.load(u, at.offset(step, 0), mode="edge")
            + dk.load(u, at.offset(0, step), mode="edge")
        )
    return total - 6 * v


@cuda.jit
def marching(u, out):
    """Each thread goes through several planes, and keeps three of them in registers."""
    x, i, z = cuda.grid(3)
    j, first = 4 * x, z * PLANES_A_THREAD
    behind, v = dk.load(u, (max(first - 1, 0), i, j), 4), dk.load(u, (first, i, j), 4)
    for step in dk.unroll(PLANES_A_THREAD):
        k = first + step
        ahead = dk.load(u, (min(k + 1, u.shape[0] - 1), i, j), 4)
        up = dk.load(u, (k, max(i - 1, 0), j), 4)
        down = dk.load(u, (k, min(i + 1, u.shape[1] - 1), j), 4)
        row = dk.concat(u[k, i, max(j - 1, 0)], v, u[k, i, min(j + 4, u.shape[2] - 1)])
        dk.store(out, (k, i, j), behind + ahead + up + down + row[:4] + row[2:] - 6 * v)
        behind, v = v, ahead


@cuda.jit(fastmath=True)
def plain_2d(u, out):
    (j, i), (rows, columns) = cuda.grid(2), u.shape
    total = u[max(i - 1, 0), j] + u[min(i + 1, rows - 1), j]
    out[i, j] = total + u[i, max(j - 1, 0)] + u[i, min(j + 1, columns - 1)] - FOUR * u[i, j]


@cuda.jit(fastmath=True)
def plain_3d(u, out):
    (j, i, k), (planes, rows, columns) = cuda.grid(3), u.shape
    total = u[max(k - 1, 0), i, j] + u[min(k + 1, planes - 1), i, j]
    total += u[k, max(i - 1, 0), j] + u[k, min(i + 1, rows - 1), j]
    total += u[k, i, max(j - 1, 0)] + u[k, i, min(j + 1, columns - 1)]
    out[k, i, j] = total - SIX * u[k, i, j]


def laplacian(u):
    import torch

    total = -2 * u.ndim * u
    for axis, extent in enumerate(u.shape):
        for step in (-1, 1):
            places = torch.arange(step, extent + step, device=u.device).clamp(0, extent - 1)
            total += u.index_select(axis, places)
    return total


def against_a_copy(shape, kernels):
    """Time each of `kernels(u, out)`. The ratio is of devkit's fastest."""
    import torch

    u = torch.randn(shape, device="cuda" if dk.uses_gpu() else "cpu")
    out, expected = torch.empty_like(u), laplacian(u)
    calls = {name: lambda kernel=kernel: kernel(u, out) for name, kernel in kernels.items()}
    for call in calls.values():
        out.fill_(float("nan"))
        call()
        torch.testing.assert_close(out, expected, rtol=0, atol=2e-5)
    seconds = median_seconds({**calls, "device copy": lambda: out.copy_(u)}, rounds=15)
    ours = min(time for name, time in seconds.items() if name.startswith("devkit"))
    return Measurement.of_seconds(seconds["device copy"] / ours, "bandwidth over a copy's", seconds)


@benchmark
def stencil_2d(side=SIDE_2D):
    grid = side // 32, side // 8
    kernels = {
        "devkit": lambda u, out: dk.apply(u, five_points(u), out=out),
        "plain Numba": lambda u, out: dk.launch(plain_2d, grid, (32, 8), u, out),
    }
    return against_a_copy((side, side), kernels)


@benchmark
def stencil_3d(side=SIDE_3D):
    grid, plain_grid = (
        (side // 64, side // 16, side // PLANES_A_THREAD),
        (side // 32, side // 4, side // 2),
    )
    kernels = {
        "devkit, as a stage": lambda u, out: dk.apply(u, seven_points(u), out=out),
        "devkit, marching": lambda u, out: dk.launch(marching, grid, (16, 16), u, out),
        "plain Numba": lambda u, out: dk.launch(plain_3d, plain_grid, (32, 4, 2), u, out),
    }
    return against_a_copy((side,) * 3, kernels)
