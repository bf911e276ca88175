"""The kernel with no tensor cores: each product is a fused multiply-add in the operands' type."""

import functools

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import DeviceArray, Index
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.position import moved_by
from typing_ext.memory.regular import as_regular
from typing_ext.vectors.classes import vector
from typing_ext.vectors.complex_math import multiply_add
from typing_ext.vectors.rearrange import concat

from ..epilogs.reductions import flush_warp
from ..runtime.arrays import DTypeLike
from .configs import PlainConfig
from .finish import with_totals, write_run
from .groups import narrowers
from .hints import Ends, Matrix, Stages
from .pieces import Schedule, finder
from .variant import Variant, corner_finder

COLUMNS, DEPTH, LANES = PlainConfig.columns, PlainConfig.depth, PlainConfig.lanes
_SIDE, _PADDING = 16, 4


def _filler(is_k_major: bool, lines: int, dtype: DTypeLike) -> DeviceFunction:
    """Return `fill(tile, start, operand, index, line, k)`. A tile has a row for each k."""
    corner, runs = corner_finder(is_k_major), (DEPTH if is_k_major else lines) // LANES

    @inlined
    def fill(
        tile: DeviceArray, start: int, operand: Matrix, index: Index, line: int, k: int
    ) -> None:
        if cuda.threadIdx.x < lines * DEPTH // LANES:
            row, column = cuda.threadIdx.x // runs, cuda.threadIdx.x % runs * LANES
            at = moved_by(corner(operand.shape, index, line, k), row, column)
            v = load(operand, at, LANES).astype(dtype)
            if is_k_major:
                for lane in unroll(LANES):
                    tile[column + lane, start + row] = v[lane]
            else:
                store(tile, (row, start + column), v)

    return fill


@functools.cache
def kernel(variant: Variant, config: PlainConfig) -> CUDADispatcher:
    """Return the kernel, in which each thread sums a few rows of two runs of columns."""
    dtype, rows = variant.formats[0].dtype, config.rows
    own, is_gated = rows // _SIDE, variant.is_gated
    fill_a, fill_b = (
        _filler(*pair, dtype) for pair in zip(variant.is_k_major, (rows, COLUMNS // 2), strict=True)
    )
    half, row_of_sums = COLUMNS // 2, vector(dtype, 2 * LANES)
    beside, a_width, b_width = half * (not is_gated), rows + _PADDING, COLUMNS + _PADDING
    start, find = finder(variant, rows, COLUMNS)
    b_index, own_out, own_stages = narrowers(variant.is_grouped)

    @cuda.jit(launch_bounds=(config.threads, 2))
    def matmul_plain(
        a: Matrix,
        b: Matrix,
        second: Matrix,
        chains: Stages,
        whole: Matrix,
        ends: Ends,
        plan: Schedule,
    ) -> None:
        a_tile = as_regular(cuda.shared.array((DEPTH, a_width), dtype))
        b_tile = as_regular(cuda.shared.array((DEPTH, b_width), dtype))
        piece, sums = find(whole.shape, ends, plan, start())[0], cuda.local.array(own, row_of_sums)
        if piece.corner[-2] >= piece.end:  # The groups need fewer blocks than they might have.
            return
        index, first, count = piece.corner, piece.first, piece.steps
        row, column = cuda.threadIdx.x // _SIDE * own, cuda.threadIdx.x % _SIDE * LANES
        for i in unroll(own):
            sums[i] = row_of_sums(0)
        for step in range(first, first + count):
            fill_a(a_tile, 0, a, index, index[-2], step * DEPTH)
            fill_b(b_tile, 0, b, b_index(piece), index[-1], step * DEPTH)
            fill_b(b_tile, half, second, b_index(piece), index[-1] + beside, step * DEPTH)
            cuda.syncthreads()
            for k in unroll(DEPTH):
                x = load(a_tile, (k, row), own)
                y = concat(
                    load(b_tile, (k, column), LANES), load(b_tile, (k, half + column), LANES)
                )
                for i in unroll(own):
                    sums[i] = multiply_add(row_of_sums(x[i]), y, sums[i])
            cuda.syncthreads()
        out, stages = own_out(piece, whole), with_totals(own_stages(piece, chains), LANES)
        for turn in range(own if is_gated else 2 * own):  # One copy of the epilog serves them all.
            both = sums[0]
            for i in unroll(1, own):
                both = sums[i] if i == turn % own else both
            v = both[:LANES] if turn < own else both[LANES:]
            at = moved_by(index, row + turn % own, column + turn // own * half)
            write_run(out, at, stages, v, both[LANES:])
            flush_warp(stages[-1], at, _SIDE, 2, turn % own == own - 1)

    return matmul_plain
