"""Covering an array with threads, each of which takes a run of lanes of one row."""

import functools
import itertools
import math
from typing import Any

from numba import cuda

from typing_ext.define import inlined

from .geometry import MAX_BLOCK, MAX_GRID, Dim3
from .launch import launch

THREADS = 128


def matrices_of(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """How many matrices an array holds, and their rows and columns."""
    *batch, rows, columns = 1, 1, *shape
    return math.prod(batch), rows, columns


@functools.lru_cache(maxsize=1024)
def _launches(threads: int, *extents: int) -> tuple[Dim3, list[tuple[Dim3, Dim3]]]:
    """The block, and each grid with its first row and matrix. A grid spans 65535 of either."""
    block, left = [], threads
    for extent, limit in zip(extents, MAX_BLOCK, strict=True):
        block.append(min(left, limit, 1 << (extent - 1).bit_length()))
        left //= block[-1]
    block[0] *= left  # Warps stay whole, for shuffles.
    across, down, deep = (-(-extent // size) for extent, size in zip(extents, block, strict=True))
    firsts = itertools.product(range(0, down, MAX_GRID[1]), range(0, deep, MAX_GRID[2]))
    return tuple(block), [
        (
            (across, min(down - y, MAX_GRID[1]), min(deep - z, MAX_GRID[2])),
            (y * block[1], z * block[2]),
        )
        for y, z in firsts
    ]


def cover(kernel: Any, matrices: tuple[int, int, int], lanes: int, *args: Any) -> None:
    """Launch `kernel(*args, origin)`, which finds its lanes with `locate`."""
    count, rows, columns = matrices
    if count and rows and columns:
        block, grids = _launches(THREADS, -(-columns // lanes), rows, count)
        for grid, origin in grids:
            launch(kernel, grid, block, *args, origin)


@inlined
def locate(origin: Any, lanes: int) -> tuple[int, int, int]:
    """This thread's matrix, row and first column. Any of them may be past the end."""
    x, y, z = cuda.grid(3)
    return origin[1] + z, origin[0] + y, x * lanes
