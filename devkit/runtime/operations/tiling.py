"""Covering an array with threads, each of which takes a run of lanes of one row."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import DeviceArray, Index
from typing_ext.memory.regular import LIMIT, index_into

from ...memory.sizes import ceil_div, round_up
from ..arrays.array import Array, Layout, Shape
from ..device.geometry import MAX_BLOCK, MAX_GRID, Dim3
from .plan import LaunchPlan

THREADS, WARP = 128, 32
Matrices = tuple[int, int, int]


def matrices_of(shape: tuple[int, ...]) -> Matrices:
    """Return how many matrices an array holds, and their rows and columns."""
    *batch, rows, columns = 1, 1, *shape
    return math.prod(batch), rows, columns


def is_small(shape: tuple[int, ...]) -> bool:
    """With this margin, the indices of threads past the end stay under the limit too."""
    return max(matrices_of(shape)) < LIMIT // 2


def runs_of(matrices: Matrices, lanes: int) -> Matrices:
    count, rows, columns = matrices
    return count, rows, ceil_div(columns, lanes)


def _block_for(threads: int, extents: Dim3) -> Dim3:
    """Return a block of so many threads, with a power of two along each of x, y and z."""
    block, left = [], threads
    for extent, limit in zip(extents, MAX_BLOCK, strict=True):
        block.append(min(left, limit, 1 << (extent - 1).bit_length()))
        left //= block[-1]
    block[0] *= left  # Warps stay whole, for shuffles.
    return tuple(block)


def snug_block(threads: Matrices, most: int) -> Dim3:
    """Return a block of up to `most` threads that idles few, as its extents are any numbers."""
    count, rows, runs = (max(n, 1) for n in threads)
    across = runs if runs <= most else round_up(ceil_div(runs, ceil_div(runs, most)), WARP)
    down = ceil_div(rows, ceil_div(rows, most // across))
    return across, down, min(count, most // (across * down), MAX_BLOCK[2])


def block_for_stencil(threads: Matrices) -> Dim3:
    """Return a block that spans several rows and matrices, so that neighbours are in its L1."""
    count, rows, runs = threads
    across, down, size = (16, 4, 2 * THREADS) if count >= 4 else (32, 4, THREADS)
    return _block_for(
        size, (min(runs, across), min(rows, down * across // min(runs, across)), count)
    )


def _grids(block: int | Dim3, extents: Dim3) -> tuple[Dim3, list[tuple[Dim3, Dim3]]]:
    """Return the block, and each grid with its first row and matrix. A grid spans 65535 of each."""
    block = _block_for(block, extents) if isinstance(block, int) else block
    across, down, deep = map(ceil_div, extents, block)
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

    def is_ragged(self) -> bool:
        """Return whether the array can be a `RaggedArray`, as every regular one can."""
        array = self.array
        return (
            array.strides[-1:] == (array.dtype.itemsize,)
            and array.dtype.isnative
            and min(array.strides) >= 0
            and max(array.strides) < LIMIT
            and is_small(array.shape)
        )

    def is_regular(self) -> bool:
        array = self.array
        alignment = min(WIDEST_ACCESS, self.lanes * array.dtype.itemsize)
        return (
            self.is_ragged()
            and not array.shape[-1] % self.lanes
            and not math.gcd(array.address, *array.strides[:-1]) % alignment
        )

    def argument(self, layout: Layout) -> Array:
        """Return the array as a kernel takes it, which is never with no axes."""
        array = self.array if self.array.shape else self.array.with_axes_added([-1])
        return replace(array, writable=self.is_written, layout=layout)


@runtime_checkable
class Covered(Protocol):
    """A `Use`, or another argument with the same members, such as an MX array."""

    @property
    def shape(self) -> Shape: ...
    def is_ragged(self) -> bool: ...
    def is_regular(self) -> bool: ...
    def argument(self, layout: Layout) -> object: ...


def _uses_in(args: Sequence[object]) -> Iterator[Covered]:
    for arg in args:
        if isinstance(arg, tuple):
            yield from _uses_in(arg)
        elif isinstance(arg, Covered):
            yield arg


def cover(
    plan: LaunchPlan,
    kernel: CUDADispatcher,
    args: Sequence[object],
    threads: Matrices,
    block: int | Dim3 = THREADS,
    shared: int = 0,
) -> None:
    """Add launches of `kernel(*args, extents)` for so many matrices, rows and columns of threads.

    The kernel finds its place with `locate`, from the `extents` of the first `Covered` argument.
    `block` is a shape, or a number of threads to arrange. The arrays are regular only if all are.
    """
    if not all(threads):
        return
    uses = list(_uses_in(args))
    is_regular = all(use.is_regular() for use in uses)

    def argument(arg: object) -> object:
        if not isinstance(arg, Covered):
            return tuple(map(argument, arg)) if isinstance(arg, tuple) else arg
        return arg.argument("regular" if is_regular else "ragged" if arg.is_ragged() else "A")

    given = list(map(argument, args))
    block, grids = _grids(block, threads[::-1])
    for grid, origin in grids:
        plan.launch(kernel, grid, block, (*given, origin + matrices_of(uses[0].shape)), shared)


@inlined
def locate(array: DeviceArray, extents: Index, lanes: int) -> Matrices:
    """Return this thread's matrix, row and first column. Any of them may be past the end."""
    x, y, z = cuda.grid(3)
    return (
        index_into(array, extents[1] + z),
        index_into(array, extents[0] + y),
        index_into(array, x * lanes),
    )


@inlined
def is_inside(array: DeviceArray, extents: Index, matrix: int, row: int, column: int) -> bool:
    count, rows = index_into(array, extents[2]), index_into(array, extents[3])
    return (
        (matrix < count)
        & (row < rows)
        & (index_into(array, column) < index_into(array, extents[4]))
    )
