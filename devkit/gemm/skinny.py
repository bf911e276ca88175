"""The kernel for a few rows, which is bound by reading B once.

Operands go from global memory straight into mma.sync. Which k a register stands for does not
matter if both operands agree, so a thread takes one run of each row. A block's warps take turns
along K, and their sums are added in a fixed order.
"""

import functools
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.access import load
from typing_ext.classes import vector
from typing_ext.define import inlined, specialised
from typing_ext.inline_ptx import ptx
from typing_ext.position import broadcast_index
from typing_ext.rearrange import concat
from typing_ext.shared_memory import element_address, load_shared, shared_address, store_shared
from typing_ext.unroll import unroll

from .. import tile
from ..mx.access import with_column
from ..mx.argument import MXType
from ..tile.blocks import follow_earlier_kernel
from .variant import Variant, step_finder, tile_of_block
from .writers import SCRATCH_BYTES, InRuns, scratch_writer

ROWS, COLUMNS = 16, 64
_SUMS = vector(np.float32, 4)
_fetch = ptx("prefetch.global.L2 [$0];", None, np.int64, portable=lambda address: None)


@inlined
def _at(operand: Any, index: Any, line: int, k: int, is_inside: bool) -> Any:
    """In 32 bits, which halves the loop. A line past the end reads the last instead."""
    safe = np.uint32(line) if is_inside else min(np.uint32(line), np.uint32(operand.shape[-2] - 1))
    return broadcast_index(operand.shape, index, safe, np.uint32(k))


@specialised
def _prefetch(operand: Any, index: Any) -> Any:
    if not isinstance(operand, MXType):
        return lambda operand, index: _fetch(element_address(operand, index))
    shift = operand.element.packing - 1
    return lambda operand, index: _fetch(
        element_address(operand.data, with_column(index, index[-1] >> shift))
    )


@functools.cache
def kernel(variant: Variant, run: int, warps: int, ahead: int, is_whole: bool) -> Any:
    """Operands are regular, and K is a multiple of a step: 4 runs.

    B is fetched into the L2 cache `ahead` turns early. `is_whole`: its columns fill the tiles.
    """
    dtype, columns = variant.formats[0].dtype, variant.result_columns(COLUMNS)
    beside, find_steps = COLUMNS // 2 * (not variant.is_gated), step_finder(variant.is_split)
    put = InRuns(variant, COLUMNS).putter()
    write = scratch_writer(variant.lanes, variant.is_gated, variant.trusts)
    held = vector(dtype, run)

    @cuda.jit(launch_bounds=(32 * warps, 1))
    def matmul_skinny(a: Any, b: Any, second: Any, stages: Any, out: Any, steps: int) -> None:
        index, warp = tile_of_block(out.shape, ROWS, columns), cuda.threadIdx.x >> 5
        (first, count), sums = find_steps(out.shape, index, steps), tile.accumulator(ROWS, COLUMNS)
        (line, pair), lines = tile.fragment_place(), cuda.local.array(10, held)
        follow_earlier_kernel()
        for turn in range((count - warp + warps - 1) // warps):
            step = first + warp + turn * warps
            k, early = np.uint32((4 * step + pair // 2) * run), step + ahead * warps
            if ahead and early < first + count:
                column = index[-1] + cuda.laneid
                _prefetch(b, _at(b, index, column, early * 4 * run, is_whole))
                _prefetch(second, _at(b, index, column + beside, early * 4 * run, is_whole))
            for j in unroll(8):
                at = _at(b, index, index[-1] + line + (j // 4 * beside + j % 4 * 8), k, is_whole)
                lines[j] = load(b if j < 4 else second, at, run).astype(dtype)
            for half in unroll(2):
                at = _at(a, index, index[-2] + 8 * half + line, k, False)
                lines[8 + half] = load(a, at, run).astype(dtype)
            top, bottom = lines[8].view(np.uint32), lines[9].view(np.uint32)
            for j in unroll(8):
                words = lines[j].view(np.uint32)
                for w in unroll(0, len(words), 2):
                    rows = concat(top[w], bottom[w], top[w + 1], bottom[w + 1]).view(dtype)
                    sums[0, j] = tile.mma(
                        rows, concat(words[w], words[w + 1]).view(dtype), sums[0, j]
                    )
        put(warp * SCRATCH_BYTES, sums, 0, 0)
        cuda.syncthreads()
        for byte in range(16 * cuda.threadIdx.x, SCRATCH_BYTES, 16 * 32 * warps):
            total = _SUMS(0)
            for other in unroll(warps):
                total += load_shared(shared_address(other * SCRATCH_BYTES + byte), _SUMS)
            store_shared(shared_address(byte), total)
        cuda.syncthreads()
        if warp == 0:
            write(0, out, index, stages)

    matmul_skinny.starts_early = True
    return matmul_skinny
