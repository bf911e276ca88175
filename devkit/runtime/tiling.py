"""Covering an array with threads, each of which takes a run of lanes of one row."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numba import cuda

from typing_ext.define import inlined
from typing_ext.models import WIDEST_ACCESS
from typing_ext.regular import LIMIT, index_into

from .arrays import Array
from .geometry import MAX_BLOCK, MAX_GRID, Dim3
from .gpu import Prepared
from .launch import start

THREADS = 128
Matrices = tuple[int, int, int]
Launches = list[tuple[Prepared | None, tuple[int, ...]]]  # each with its plan


@functools.lru_cache(maxsize=1024)
def matrices_of(shape: tuple[int, ...]) -> Matrices:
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


@dataclass(slots=True)
class Use:
    """An array that a kernel reads or writes, in runs of `lanes` that start at multiples of it."""

    array: Array
    lanes: int
    is_written: bool = False

    def is_regular(self) -> bool:
        array, itemsize = self.array, self.array.dtype.itemsize
        alignment = min(WIDEST_ACCESS, self.lanes * itemsize)
        return (
            array.strides[-1:] == (itemsize,)
            and array.dtype.isnative
            and not array.shape[-1] % self.lanes
            and not math.gcd(array.address, *array.strides[:-1]) % alignment
            and min(array.strides) >= 0
            and max(array.strides) < LIMIT
        )

    def argument(self, layout: str) -> Array:
        """The kernels take no 0-D array."""
        a = self.array
        shape, strides = a.shape or (1,), a.strides or (a.dtype.itemsize,)
        return Array(
            a.owner,
            a.kind,
            a.address,
            shape,
            strides,
            a.dtype,
            a.device,
            a.stream,
            self.is_written,
            layout,
        )


def cover(kernel: Any, uses: Sequence[Use], *rest: Any, padded: Matrices | None = None) -> Launches:
    """Launch `kernel(*arrays, *rest, plan)`, with a thread for each run of the first array.

    `padded` asks for threads past its edges. The kernel finds its own run with `locate`.
    """
    matrices = matrices_of(uses[0].array.shape)
    count, rows, columns = padded or matrices
    if not (count and rows and columns):
        return []
    # With this margin, the indices of threads past the end stay under the limit too.
    is_small = max(count, rows, columns, *uses[-1].array.shape) < LIMIT // 2
    layout = "regular" if is_small and all(map(Use.is_regular, uses)) else "A"
    args = [*(use.argument(layout) for use in uses), *rest]
    block, grids = _launches(THREADS, -(-columns // uses[0].lanes), rows, count)
    plans = [(grid, origin + matrices) for grid, origin in grids]
    return [(start(kernel, grid, block, [*args, plan]), plan) for grid, plan in plans]


@inlined
def locate(array: Any, plan: Any, lanes: int) -> Matrices:
    """This thread's matrix, row and first column. Any of them may be past the end."""
    x, y, z = cuda.grid(3)
    return (
        index_into(array, plan[1] + z),
        index_into(array, plan[0] + y),
        index_into(array, x * lanes),
    )


@inlined
def is_inside(array: Any, plan: Any, matrix: int, row: int, column: int) -> bool:
    count, rows = index_into(array, plan[2]), index_into(array, plan[3])
    return (
        (matrix < count) & (row < rows) & (index_into(array, column) < index_into(array, plan[4]))
    )
