"""The passes around a product: repacking an operand before it, and adding K's parts after it."""

import functools
from dataclasses import replace

from numba import cuda

from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import DeviceArray, Index
from typing_ext.memory.access import load
from typing_ext.memory.position import grid_index

from ..epilogs.chain import identity
from ..epilogs.fusion import Fitted
from ..epilogs.passes import add_epilog_pass
from ..epilogs.reductions import flush_warp
from ..mx.argument import Blocks
from ..mx.conversions import write_values
from ..runtime.arrays import Array
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import WARP, Use, cover, is_inside, locate, matrices_of, runs_of
from ..tile.early_start import follow_earlier_kernel
from .finish import with_totals, write_run
from .hints import Matrix, Stages


def repack(plan: LaunchPlan, source: Array | Blocks, padded: Array) -> None:
    """Add a pass that copies or dequantises `source` into an array with longer, aligned rows."""
    out = replace(padded, shape=source.shape)
    if isinstance(source, Blocks):
        return write_values(plan, source, out)
    return add_epilog_pass(plan, source, identity, out)


@functools.cache
def _adder(lanes: int) -> CUDADispatcher:
    @cuda.jit
    def add_parts(out: Matrix, parts: DeviceArray, chains: Stages, plan: Index) -> None:
        follow_earlier_kernel()
        place, stages = locate(parts, plan, lanes), with_totals(chains, lanes, False)
        index = grid_index(out.shape, *place)
        if is_inside(parts, plan, *place):
            total = load(parts, (0,) + index, lanes)  # noqa: RUF005
            for part in range(1, len(parts)):
                total += load(parts, (part,) + index, lanes)  # noqa: RUF005
            write_run(out, index, stages, total, total)
        flush_warp(stages[-1], index, min(cuda.blockDim.x, WARP), 1, True)

    add_parts.starts_early = True
    return add_parts


def add_parts(
    plan: LaunchPlan, parts: Array, stages: tuple[Fitted, ...], out: Array | Blocks, lanes: int
) -> None:
    """Add the parts in the order of K, and pass their sum through the epilog."""
    target = out if isinstance(out, Blocks) else Use(out, lanes, is_written=True)
    threads = runs_of(matrices_of(out.shape), lanes)
    cover(plan, _adder(lanes), (target, Use(parts, lanes), stages), threads)
