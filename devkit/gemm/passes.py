"""The passes around a product: repacking an operand before it, and adding K's parts after it."""

import functools
from dataclasses import replace

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, specialised
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.hints import DeviceArray, Index, Vector
from typing_ext.memory.access import load, store
from typing_ext.memory.position import grid_index
from typing_ext.memory.shifted import load_shifted

from ..epilogs.chain import Epilog
from ..mx.argument import Blocks
from ..mx.conversions import write_values
from ..runtime.arrays import Array
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use, cover, is_inside, locate, matrices_of, runs_of
from ..tile.early_start import follow_earlier_kernel
from .finish import run_writer
from .hints import Matrix, Stages

_TRANSPOSING_BLOCK = 2, 64, 1  # Neighbouring rows share the sectors that each reads a lane of.


@specialised
def _load_anywhere(array: types.Type, index: types.Type, lanes: types.Type) -> DeviceFunction:
    """Load a run at any alignment, with wide accesses if it is far enough from the edges."""

    def load_run(array: DeviceArray, index: Index, lanes: int) -> Vector:
        if (
            array.strides[-1] == array.itemsize
            and count <= index[-1] <= array.shape[-1] - 2 * count
        ):
            return load_shifted(array, index, count)
        return load(array, index, count)

    count = lanes.literal_value
    return load_run


@functools.cache
def _repacker(lanes: int) -> CUDADispatcher:
    @cuda.jit
    def repack(out: DeviceArray, source: DeviceArray, plan: Index) -> None:
        place = locate(out, plan, lanes)
        if is_inside(out, plan, *place):
            index = grid_index(out.shape, *place)
            store(out, index, _load_anywhere(source, index, lanes))

    return repack


def repack(plan: LaunchPlan, source: Array | Blocks, padded: Array) -> None:
    """Add a pass that copies or dequantises `source` into an array with longer, aligned rows."""
    if isinstance(source, Blocks):
        return write_values(plan, source, replace(padded, shape=source.shape))
    lanes = WIDEST_ACCESS // padded.dtype.itemsize
    args = Use(padded, lanes, is_written=True), replace(source, layout="A", writable=False)
    block = _TRANSPOSING_BLOCK if source.strides[-1] > WIDEST_ACCESS else 128
    cover(plan, _repacker(lanes), args, runs_of(matrices_of(padded.shape), lanes), block)


@functools.cache
def _adder(lanes: int) -> CUDADispatcher:
    write = run_writer(False)

    @cuda.jit
    def add_parts(out: Matrix, parts: DeviceArray, stages: Stages, plan: Index) -> None:
        follow_earlier_kernel()
        place = locate(parts, plan, lanes)
        if is_inside(parts, plan, *place):
            index = grid_index(out.shape, *place)
            total = load(parts, (0,) + index, lanes)  # noqa: RUF005
            for part in range(1, len(parts)):
                total += load(parts, (part,) + index, lanes)  # noqa: RUF005
            write(out, index, stages, total, total)

    add_parts.starts_early = True
    return add_parts


def add_parts(
    plan: LaunchPlan, parts: Array, stages: tuple[Epilog, ...], out: Array | Blocks, lanes: int
) -> None:
    """Add the parts in the order of K, and pass their sum through the epilog."""
    target = out if isinstance(out, Blocks) else Use(out, lanes, is_written=True)
    threads = runs_of(matrices_of(out.shape), lanes)
    cover(plan, _adder(lanes), (target, Use(parts, lanes), stages), threads)
