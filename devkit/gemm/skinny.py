"""The kernel for a few rows, which is bound by reading B once.

Which k a register stands for does not matter if both operands agree, so a thread takes one run
of each of its lines, with no ldmatrix. It copies B's runs some turns ahead into slots of its own
in shared memory, and so needs no barrier. A block's warps take turns along K, and their sums are
added in a fixed order. They are the transposed product's: as the first operand of mma.sync, B's
converted values need no move into place.
"""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.formats import BFLOAT16, FLOAT32, Format
from typing_ext.core.hints import DeviceArray, Index, Vector
from typing_ext.core.types import format_of, named_format
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load
from typing_ext.memory.position import broadcast_index
from typing_ext.memory.shared_memory import (
    copy_chunk,
    element_address,
    load_shared,
    shared_address,
    store_shared,
)
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import bitcast, concat

from .. import tile
from ..mx.access import scale_index, with_column
from ..mx.argument import MXType
from ..mx.elements import decoder
from ..mx.float_scales import decode_e4m3
from ..mx.scales import decode_scale
from ..tile.early_start import follow_earlier_kernel, prefetch
from .configs import SkinnyConfig
from .hints import Accumulator, Ends, Matrix, Stages
from .pieces import Schedule, finder
from .variant import Variant
from .writers import SCRATCH_BYTES, scratch_of, scratch_row, scratch_writer

ROWS, COLUMNS = SkinnyConfig.rows, SkinnyConfig.columns
_LINES, _FRAGMENTS = COLUMNS // 8, COLUMNS // 16  # a thread's lines of B, and their fragments
scratch_at = scratch_of(FLOAT32)
_SUMS, _WORDS = vector(np.float32, 4), vector(np.uint32, 4)


@inlined
def _at(operand: Matrix, index: Index, line: int, k: int, is_inside: bool) -> Index:
    """Return the operand's index for a line and k. A line past the end reads the last instead.

    The arithmetic has 32 bits, which halves the instructions of the main loop.
    """
    safe = np.uint32(line) if is_inside else min(np.uint32(line), np.uint32(operand.shape[-2] - 1))
    return broadcast_index(operand.shape, index, safe, np.uint32(k))


@specialised
def _in_storage(function: types.Type, b: types.Type, index: types.Type) -> DeviceFunction:
    """Call `function(array, index)` at the element's place in the array that holds it."""
    if not isinstance(b, MXType):
        return lambda function, b, index: function(b, index)
    shift = b.element.packing - 1
    return lambda function, b, index: function(b.data, with_column(index, index[-1] >> shift))


@specialised
def _prefetch_scale(b: types.Type, index: types.Type) -> DeviceFunction:
    if isinstance(b, MXType):
        return lambda b, index: prefetch(b.scales, scale_index(b, index))
    return lambda: None


@specialised
def _scale_bits(b: types.Type, index: types.Type) -> DeviceFunction:
    """Return a word with the scale of a run, or with its two scales."""
    if not isinstance(b, MXType):
        return lambda: np.uint8(0)
    if b.scheme.has_tensor_scale:
        return lambda b, index: load(b.scales, scale_index(b, index), 2).view(np.uint16)
    if b.scheme.is_mx:
        return lambda b, index: b.scales[scale_index(b, index)]
    return lambda b, index: bitcast(b.scales[scale_index(b, index)], np.uint32)


@specialised
def _decoded(
    b: types.Type, words: types.Type, bits: types.Type, dtype: types.Type
) -> DeviceFunction:
    """Return 16 bytes of B as lanes of `dtype`, times the scales that `_scale_bits` gave."""
    format: Format = named_format(dtype)
    wanted = format.dtype
    if not isinstance(b, MXType):
        stored = format_of(b.dtype).dtype  # type: ignore[union-attr]
        return lambda words: words.view(stored).astype(wanted)
    decode, stored = decoder(b.element), b.element.stored.dtype

    def of_nvfp4(words: Vector, bits: int) -> Vector:
        v = decode(words.view(stored)).astype(wanted)
        return concat(v[:16] * decode_e4m3(bits), v[16:] * decode_e4m3(bits >> 8)).astype(wanted)

    if b.scheme.has_tensor_scale:
        return of_nvfp4
    scale_of = decode_scale if b.scheme.is_mx else inlined(lambda bits: bitcast(bits, np.float32))
    if format is BFLOAT16 and b.scheme.is_mx:  # It holds every scale, and multiplies two at once.
        return lambda words, bits: decode(words.view(stored)).astype(wanted) * scale_of(bits)
    return lambda words, bits: (decode(words.view(stored)) * scale_of(bits)).astype(wanted)


@inlined
def _put_transposed(offset: int, sums: Accumulator) -> None:
    column, row = tile.fragment_place()
    for i in unroll(_FRAGMENTS):
        for n in unroll(8):
            place = scratch_row(row + (n & 1) + n // 4 * 8)
            scratch_at(offset).store(place, 16 * i + column + (n & 2) * 4, sums[i, n // 4][n & 3])


@functools.cache
def kernel(variant: Variant, config: SkinnyConfig, run: int, is_whole: bool) -> CUDADispatcher:
    """Return the kernel, for regular operands and a K that is a multiple of a step of 4 runs.

    A `run` of B's elements takes 16 bytes. `is_whole` says that B's columns fill the tiles.
    """
    warps, stages = config.warps, config.stages
    dtype = variant.formats[0].dtype
    beside, (begin, find) = COLUMNS // 2 * (not variant.is_gated), finder(variant, ROWS, COLUMNS)
    write = scratch_writer(variant.lanes, variant.is_gated, FLOAT32)

    @inlined
    def line_at(b: Matrix, index: Index, j: int, k: int) -> Index:
        column = index[-1] + (cuda.laneid >> 2) + (j // 4 * beside + j % 4 * 8)
        return _at(b, index, column, k, is_whole)

    @inlined
    def slot(turn: int, j: int) -> int:
        stage = np.uint32(turn) % np.uint32(stages)
        return shared_address(
            ((stage * _LINES + j) * 32 * warps + cuda.threadIdx.x) * WIDEST_ACCESS
        )

    @inlined
    def rows_at(a: Matrix, index: Index, k: int) -> tuple[Vector, Vector]:
        row = index[-2] + (cuda.laneid >> 2)
        return load(a, _at(a, index, row, k, False), run), load(
            a, _at(a, index, row + 8, k, False), run
        )

    @inlined
    def multiply(
        sums: Accumulator, rows: tuple[Vector, Vector], b: Matrix, turn: int, scales: DeviceArray
    ) -> None:
        top, bottom = rows[0].astype(dtype).view(np.uint32), rows[1].astype(dtype).view(np.uint32)
        tile.wait_copies(pending)
        for j in unroll(0, _LINES, 2):
            near = _decoded(b, load_shared(slot(turn, j), _WORDS), scales[j], dtype).view(np.uint32)
            far = _decoded(b, load_shared(slot(turn, j + 1), _WORDS), scales[j + 1], dtype).view(
                np.uint32
            )
            for w in unroll(0, len(near), 2):
                lines, i = concat(near[w], far[w], near[w + 1], far[w + 1]).view(dtype), j // 2
                sums[i, 0] = tile.mma(lines, concat(top[w], top[w + 1]).view(dtype), sums[i, 0])
                sums[i, 1] = tile.mma(
                    lines, concat(bottom[w], bottom[w + 1]).view(dtype), sums[i, 1]
                )

    pending, stride = stages - 1, 4 * run * warps

    @cuda.jit(launch_bounds=(32 * warps, 1))
    def matmul_skinny(
        a: Matrix,
        b: Matrix,
        second: Matrix,
        chains: Stages,
        out: Matrix,
        ends: Ends,
        plan: Schedule,
    ) -> None:
        index, first, count, _, _ = find(out.shape, ends, plan, begin())[0]
        warp, sums = cuda.threadIdx.x >> 5, tile.accumulator(COLUMNS, ROWS)
        start = (4 * (first + warp) + (cuda.laneid & 3)) * run
        turns = (count - warp + warps - 1) // warps
        scales = cuda.local.array(_LINES, np.uint32)
        next_scales = cuda.local.array(_LINES, np.uint32)
        if turns > 0:
            for j in unroll(_LINES):
                at = line_at(b, index, j, start)
                _in_storage(prefetch, b if j < 4 else second, at)
                _prefetch_scale(b if j < 4 else second, at)
        follow_earlier_kernel()
        zeros = rows_at(a, index, 0)[0].dtype(0)
        next_rows = zeros, zeros
        for turn in range(-pending, turns):
            # These loads queue behind the copies, so they too go out a turn before their use.
            rows = next_rows
            for j in unroll(_LINES):
                scales[j] = next_scales[j]
            if 0 <= turn + 1 < turns:
                k = start + (turn + 1) * stride
                next_rows = rows_at(a, index, k)
                for j in unroll(_LINES):
                    next_scales[j] = _scale_bits(b if j < 4 else second, line_at(b, index, j, k))
            if turn + pending < turns:
                for j in unroll(_LINES):
                    at = line_at(b, index, j, start + (turn + pending) * stride)
                    copy_chunk(
                        slot(turn + pending, j),
                        _in_storage(element_address, b if j < 4 else second, at),
                    )
            tile.commit_copies()
            if turn >= 0:
                multiply(sums, rows, b, turn, scales)
        cuda.syncthreads()
        _put_transposed(warp * SCRATCH_BYTES, sums)
        cuda.syncthreads()
        for byte in range(16 * cuda.threadIdx.x, SCRATCH_BYTES, 16 * 32 * warps):
            total = _SUMS(0)
            for other in unroll(warps):
                total += load_shared(shared_address(other * SCRATCH_BYTES + byte), _SUMS)
            store_shared(shared_address(byte), total)
        cuda.syncthreads()
        if warp == 0:
            write(0, out, index, chains)

    matmul_skinny.starts_early = True
    return matmul_skinny
