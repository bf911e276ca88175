"""The Hopper kernel for the transposed product, for quantised weights and for odd numbers of rows.

Each warpgroup multiplies 64 lines of B by all of a tile's rows of A. So B is wgmma's first operand,
the only one that can come from registers, where quantised weights are decoded. And a tile's rows
can be any multiple of 16. One thread feeds two pipelines, of raw tiles of B and of steps of A, and
two warps put the scales beside the raw tiles. Plain weights share one pipeline with A.
"""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import DeviceArray, DeviceMXArray, Shape, Vector
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import broadcast_index
from typing_ext.memory.shared_memory import shared_address
from typing_ext.tensor_cores.tiles import PANEL_BYTES
from typing_ext.threads.shuffles import shuffle
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from .. import tile
from ..tile.barriers import BARRIER_BYTES
from ..tile.early_start import follow_earlier_kernel
from ..tile.tensor_map import box_rows
from .configs import SwappedConfig
from .decoders import STEP, Decoder, PlainWeights, Weights
from .groups import narrowers
from .hints import Accumulator, DeviceTensorMap, Ends, Matrix, Pipeline, Stages, Tile
from .partials import settler
from .pieces import Schedule, finder, int32
from .swapped_writer import transposing_writer
from .variant import Variant

_HELPERS = 2
_AT_ONCE = 2  # A helper waits for memory once in so many raw tiles.
SIDE_LINES = 32  # With a gate, a warpgroup's lines are so many from each side.
Rings = tuple[Pipeline, Pipeline]  # of A, and of the raw tiles


@functools.cache
def _tile_maker(config: SwappedConfig, decoder: Weights) -> DeviceFunction:
    """Return the function that gives the first stage's tile of A, and its raw tile."""
    rows, lines, dtype = config.rows, config.columns, decoder.format.dtype
    offset, depth = config.memory(decoder).raw, config.span(decoder) * STEP
    raw = dtype if isinstance(decoder, PlainWeights) else np.dtype(np.uint8)
    width = PANEL_BYTES // raw.itemsize

    @inlined
    def tiles() -> tuple[Tile, Tile]:
        return tile.shared(dtype, rows, depth), tile.shared(raw, lines, width, offset)

    return tiles


def _producer(variant: Variant, config: SwappedConfig, decoder: Weights) -> DeviceFunction:
    start, find = finder(variant, config.rows, config.columns)
    tiles, b_index = _tile_maker(config, decoder), narrowers(variant.is_grouped)[0]
    spans, depth = decoder.steps // config.span(decoder), config.span(decoder) * STEP
    parts = config.columns // SIDE_LINES if variant.is_gated else 1
    is_plain, a_pitch = isinstance(decoder, PlainWeights), config.span(decoder) * PANEL_BYTES

    @inlined
    def produce(
        rings: Rings,
        a: DeviceTensorMap,
        b: DeviceTensorMap,
        second: DeviceTensorMap,
        shape: Shape,
        ends: Ends,
        plan: Schedule,
    ) -> None:
        (a_tiles, raw_tiles), count, (piece, cursor) = tiles(), 0, find(shape, ends, plan, start())
        a_size, raw_size = box_rows(a) * a_pitch, parts * box_rows(b) * PANEL_BYTES
        while piece.steps:
            index, batch = piece.corner, b_index(piece)
            for turn in range(piece.first, piece.first + piece.steps):
                stage, full = tile.acquire(rings[1], count, raw_size + is_plain * a_size)
                for part in unroll(parts):
                    line = index[-1] + part // 2 * SIDE_LINES
                    corner = broadcast_index(b.array.shape, batch, line, turn * raw_tiles.columns)
                    tile.tma_load(
                        raw_tiles[stage].part(part, parts), second if part & 1 else b, corner, full
                    )
                for span in unroll(spans):
                    if not is_plain:
                        stage, full = tile.acquire(rings[0], count * spans + span, a_size)
                    k = (turn * spans + span) * depth
                    corner = broadcast_index(a.array.shape, index, index[-2], k)
                    tile.tma_load(a_tiles[stage], a, corner, full)
                count += 1
            piece, cursor = find(shape, ends, plan, cursor)

    return produce


def _helper(variant: Variant, config: SwappedConfig, decoder: Weights) -> DeviceFunction:
    """Return the loop of a warp that brings the scales. The two warps are a gate's two sides."""
    if isinstance(decoder, PlainWeights) or not decoder.scheme:
        return inlined(lambda ring, b, shape, ends, plan, side: None)
    start, find = finder(variant, config.rows, config.columns)
    b_index = narrowers(variant.is_grouped)[0]
    (read, stash, _), depth, lines = decoder.functions, decoder.depth, config.columns
    offset, turns, is_gated = config.memory(decoder).factors, lines // 64, variant.is_gated
    scales, pitch = vector(decoder.scheme.held_scale.dtype, decoder.scales), decoder.factor_bytes

    @inlined
    def help_out(
        ring: Pipeline, b: DeviceMXArray, shape: Shape, ends: Ends, plan: Schedule, side: int
    ) -> None:
        count, (piece, cursor) = 0, find(shape, ends, plan, start())
        own, held = SIDE_LINES * side + cuda.laneid, cuda.local.array((_AT_ONCE, turns), scales)
        while piece.steps:
            end = piece.first + piece.steps
            for step in range(piece.first, end, _AT_ONCE):
                for ahead in unroll(_AT_ONCE):
                    for turn in unroll(turns):
                        line = SIDE_LINES * turn + cuda.laneid if is_gated else 64 * turn + own
                        line += piece.corner[-1]
                        held[ahead, turn] = read(b, b_index(piece), line, (step + ahead) * depth)
                for ahead in unroll(_AT_ONCE):
                    if step + ahead < end:
                        stage, full = tile.assist(ring, count)
                        for turn in unroll(turns):
                            line = stage * lines + 64 * turn + own
                            stash(shared_address(offset + line * pitch), held[ahead, turn])
                        cuda.syncwarp()
                        if cuda.laneid == 0:
                            tile.barrier_arrive(full)
                        count += 1
            piece, cursor = find(shape, ends, plan, cursor)

    return help_out


def _plain_multiplier(config: SwappedConfig, weights: PlainWeights) -> DeviceFunction:
    """Return the function by which a warp multiplies the steps from `first` to `end`."""
    tiles, groups = _tile_maker(config, weights), config.warps // 4

    @inlined
    def multiply(rings: Rings, sums: Accumulator, first: int, end: int, warp: int) -> None:
        (a_tiles, b_tiles), count = tiles(), first
        while count < end:
            stage = tile.receive(rings[1], count)
            b = b_tiles[stage].part(warp >> 2, groups)
            tile.wgmma(sums, b, a_tiles[stage].T, count > first)
            tile.wgmma_wait(sums, 1)
            if count > first:
                tile.release(rings[1], count - 1)
            count = int32(count + 1)
        tile.wgmma_wait(sums)
        tile.release(rings[1], count - 1)

    return multiply


def _decoding_multiplier(config: SwappedConfig, decoder: Decoder) -> DeviceFunction:
    """Return the function by which a warp multiplies the raw tiles from `first` to `end`."""
    tiles, span, steps = _tile_maker(config, decoder), config.span(decoder), decoder.steps
    spans, share, dtype = steps // span, decoder.functions.share, decoder.format.dtype
    lines, offset, pitch = config.columns, config.memory(decoder).factors, decoder.factor_bytes

    @inlined
    def operand(stage: int, warp: int, step: int) -> Vector:
        raw, line = tiles()[1][stage], 16 * warp + (cuda.laneid >> 2)
        factors = shared_address(offset + stage * lines * pitch)
        top = share(raw, factors, line, 0, step).view(np.uint32)
        bottom = share(raw, factors, line, 8, step).view(np.uint32)
        words = concat(top, bottom)
        for pair in unroll(8):
            words = words.replace(2 * pair, top[pair]).replace(2 * pair + 1, bottom[pair])
        return words.view(dtype)

    @inlined
    def multiply(rings: Rings, sums: Accumulator, first: int, end: int, warp: int) -> None:
        count = first
        while count < end:
            stage = tile.receive(rings[1], count)
            for step in unroll(steps):
                b, goes_on = operand(stage, warp, step), step > 0 or count > first
                # With no wait here, ptxas would sink the decoding and serialise the products.
                a = tiles()[0][tile.receive(rings[0], count * spans + step // span)]
                tile.wgmma(sums, b, a.part(step % span, span, 1).T, goes_on)
                if step == steps - 1:
                    tile.release(rings[1], count)
                tile.wgmma_wait(sums, 1)
                if goes_on and step % span == 0:
                    tile.release(rings[0], count * spans + step // span - 1)
            count = int32(count + 1)
        tile.wgmma_wait(sums)
        tile.release(rings[0], count * spans - 1)

    return multiply


def _consumer(variant: Variant, config: SwappedConfig, decoder: Weights) -> DeviceFunction:
    (start, find), rows = finder(variant, config.rows, config.columns), config.rows
    if isinstance(decoder, PlainWeights):
        multiply = _plain_multiplier(config, decoder)
    else:
        multiply = _decoding_multiplier(config, decoder)
    write, settle = (
        transposing_writer(variant, config, config.memory(decoder)),
        settler(1, variant.is_balanced),
    )
    _, own_out, own_stages = narrowers(variant.is_grouped)

    @inlined
    def consume(
        rings: Rings,
        stages: Stages,
        out: Matrix,
        ends: Ends,
        partials: DeviceArray,
        plan: Schedule,
        warp: int,
    ) -> None:
        sums, count = tile.accumulator(16, rows), int32(0)
        piece, cursor = find(out.shape, ends, plan, start())
        while piece.steps:
            first, count = count, int32(count + piece.steps)
            multiply(rings, sums, first, count, warp)
            if settle(sums, partials, plan, piece, cursor, warp):
                write(sums, own_out(piece, out), piece.corner, own_stages(piece, stages), warp)
            piece, cursor = find(out.shape, ends, plan, cursor)

    return consume


@functools.cache
def kernel(variant: Variant, config: SwappedConfig, decoder: Weights) -> CUDADispatcher:
    """Return the kernel. `scaled` has b and `second` as MX arrays, if they have scales."""
    produce, help_out, consume = (
        role(variant, config, decoder) for role in (_producer, _helper, _consumer)
    )
    memory, warps, helpers = config.memory(decoder), config.warps, _HELPERS * decoder.is_scaled
    a_ring, raw_ring, (a_stages, raw_stages) = memory.a_ring, memory.raw_ring, memory[:2]
    meetings, is_short_of_registers = memory.meetings, config.rows > 128

    @cuda.jit(launch_bounds=(config.threads, 1))
    def matmul_swapped(
        a: DeviceTensorMap,
        b: DeviceTensorMap,
        second: DeviceTensorMap,
        scaled: tuple[DeviceMXArray, DeviceMXArray],
        stages: Stages,
        out: Matrix,
        ends: Ends,
        partials: DeviceArray,
        plan: Schedule,
    ) -> None:
        for group in unroll(warps // 4):
            tile.barrier(meetings + group * BARRIER_BYTES, 4)
        rings = (
            tile.pipeline(a_ring, a_stages, warps),
            tile.pipeline(raw_ring, raw_stages, warps, 1, helpers),
        )
        warp = shuffle(np.int32(cuda.threadIdx.x >> 5), 0)  # ptxas knows that this is uniform.
        follow_earlier_kernel()
        if warp >= warps:
            if is_short_of_registers:
                tile.set_registers(56, 168)
            if warp < warps + helpers:
                side = warp - warps
                help_out(rings[1], scaled[1] if side else scaled[0], out.shape, ends, plan, side)
            elif cuda.threadIdx.x == 32 * (warps + helpers):
                produce(rings, a, b, second, out.shape, ends, plan)
        else:
            if is_short_of_registers:
                tile.set_registers(224, 168)
            consume(rings, stages, out, ends, partials, plan, warp)

    matmul_swapped.starts_early = True
    return matmul_swapped
