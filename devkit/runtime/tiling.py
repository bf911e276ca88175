"""Covering an array with threads, each of which takes a run of lanes of one row."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.memory.regular import LIMIT, index_into

from .arrays import Array
from .device.geometry import MAX_BLOCK, MAX_GRID, Dim3
from .gpu import Prepared
from .launch import start

THREADS = 128
Matrices = tuple[int, int, int]
Launches = list[tuple[Prepared | None, tuple[Any, ...]]]  # each with its arguments


@functools.lru_cache(maxsize=1024)
def matrices_of(shape: tuple[int, ...]) -> Matrices:
    """How many matrices an array holds, and their rows and columns."""
    *batch, rows, columns = 1, 1, *shape
    return math.prod(batch), rows, columns


def is_small(shape: tuple[int, ...]) -> bool:
    """With this margin, the indices of threads past the end stay under the limit too."""
    return max(matrices_of(shape)) < LIMIT // 2


def runs_of(matrices: Matrices, lanes: int) -> Matrices:
    count, rows, columns = matrices
    return count, rows, -(-columns // lanes)


def _block_for(threads: int, extents: Dim3) -> Dim3:
    block, left = [], threads
    for extent, limit in zip(extents, MAX_BLOCK, strict=True):
        block.append(min(left, limit, 1 << (extent - 1).bit_length()))
        left //= block[-1]
    block[0] *= left  # Warps stay whole, for shuffles.
    return tuple(block)


@functools.lru_cache(maxsize=1024)
def _launches(block: int | Dim3, extents: Dim3) -> tuple[Dim3, list[tuple[Dim3, Dim3]]]:
    """The block, and each grid with its first row and matrix. A grid spans 65535 of either."""
    block = _block_for(block, extents) if isinstance(block, int) else block
    across, down, deep = (-(-extent // size) for extent, size in zip(extents, block, strict=True))
    firsts = itertools.product(range(0, down, MAX_GRID[1]), range(0, deep, MAX_GRID[2]))
    return block, [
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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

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
            and is_small(array.shape)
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


def cover(
    kernel: Any, args: Sequence[Any], threads: Matrices, block: int | Dim3 = THREADS
) -> Launches:
    """Launch `kernel(*args, plan)` with that many matrices, rows and columns of threads.

    Arrays come as a `Use`, or in something with the same members. The plan holds the extents
    of the first, and the kernel finds its own place with `locate`. `block` is a shape, or a
    number of threads to arrange.
    """
    if not all(threads):
        return []
    uses = [arg for arg in args if hasattr(arg, "is_regular")]
    layout = "regular" if all(use.is_regular() for use in uses) else "A"
    given = [arg.argument(layout) if hasattr(arg, "is_regular") else arg for arg in args]
    block, grids = _launches(block, threads[::-1])
    calls = [(grid, (*given, origin + matrices_of(uses[0].shape))) for grid, origin in grids]
    return [(start(kernel, grid, block, call), call) for grid, call in calls]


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
