"""The Hopper kernel. A block stays on its multiprocessor and takes tile after tile.

One thread feeds a pipeline through TMA. Each of the other warpgroups multiplies 64 rows of the
tile with wgmma, and writes them. Two blocks of a cluster lie one above the other, and each loads
half of their common B for both.
"""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.hints import DeviceArray, Shape
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import moved_by
from typing_ext.tensor_cores.tiles import PANEL_BYTES
from typing_ext.threads.shuffles import shuffle

from .. import tile
from ..tile.early_start import follow_earlier_kernel
from ..tile.tensor_map import TensorMapType, box_rows
from .block_scales import Scales, Scaling, sum_scaler
from .boxes import boxes_of
from .configs import WARPGROUP, HopperConfig
from .groups import narrowers
from .hints import Accumulator, DeviceTensorMap, Ends, Matrix, Pipeline, Stages, Tile
from .partials import settler
from .pieces import Piece, Schedule, finder
from .variant import Variant, corner_finder, orienter, stored_shape
from .writers import SCRATCH_BYTES, InPairs, InRuns


@specialised
def _shape_of(out: types.Type) -> DeviceFunction:
    return (
        (lambda out: out.array.shape) if isinstance(out, TensorMapType) else lambda out: out.shape
    )


def _tile_maker(variant: Variant, config: HopperConfig) -> DeviceFunction:
    """Return a function that gives the first stage's tiles of a and b, as they are stored."""
    a_dtype, b_dtype = (format.dtype for format in variant.formats)
    depth, b_offset = PANEL_BYTES // a_dtype.itemsize, config.stages * config.rows * PANEL_BYTES
    a_rows, a_columns = stored_shape(variant.is_k_major[0], config.rows, depth)
    b_rows, b_columns = stored_shape(variant.is_k_major[1], config.columns, depth)

    @inlined
    def tiles() -> tuple[Tile, Tile]:
        a_tiles = tile.shared(a_dtype, a_rows, a_columns)
        return a_tiles, tile.shared(b_dtype, b_rows, b_columns, b_offset)

    return tiles


def _producer(variant: Variant, config: HopperConfig, tiles: DeviceFunction) -> DeviceFunction:
    """Return the loop of the one thread that fills the pipeline."""
    a_corner, b_corner = map(corner_finder, variant.is_k_major)
    cluster, parts = config.cluster, config.parts_of_b(variant.is_gated)
    start, find = finder(variant, config.rows, config.columns, cluster)
    depth = PANEL_BYTES // variant.formats[0].dtype.itemsize
    b_index = narrowers(variant.is_grouped)[0]
    boxes_in, load_rows = boxes_of(config.rows, config.boxes)
    # An operand that lies along its lines has several panels in a box.
    a_pitch, b_pitch = (
        PANEL_BYTES if is_k_major else PANEL_BYTES * lines // depth
        for is_k_major, lines in zip(
            variant.is_k_major, (config.rows, config.columns // parts), strict=True
        )
    )
    b_axis, beside = int(not variant.is_k_major[1]), config.columns // 2 * (not variant.is_gated)

    @inlined
    def produce(
        ring: Pipeline,
        a: DeviceTensorMap,
        b: DeviceTensorMap,
        second: DeviceTensorMap,
        shape: Shape,
        ends: Ends,
        plan: Schedule,
        rank: int,
    ) -> None:
        (a_tiles, b_tiles), step, (piece, cursor) = tiles(), 0, find(shape, ends, plan, start())
        while piece.steps:
            index, batch = piece.corner, b_index(piece)
            boxes = boxes_in(piece)
            size = boxes * box_rows(a) * a_pitch + parts * box_rows(b) * b_pitch
            for k in range(piece.first * depth, (piece.first + piece.steps) * depth, depth):
                stage, full = tile.acquire(ring, step, size)
                corner = a_corner(a.array.shape, index, index[-2], k)
                load_rows(a_tiles[stage], a, corner, full, boxes)
                if rank == 0:
                    corner = b_corner(b.array.shape, batch, index[-1], k)
                    tile.tma_load(b_tiles[stage].part(0, parts, b_axis), b, corner, full, cluster)
                if parts == 2 and rank == cluster - 1:
                    corner = b_corner(b.array.shape, batch, index[-1] + beside, k)
                    tile.tma_load(
                        b_tiles[stage].part(1, parts, b_axis), second, corner, full, cluster
                    )
                step += 1
            piece, cursor = find(shape, ends, plan, cursor)
        tile.drain(ring, step)

    return produce


def _multiplier(
    variant: Variant, config: HopperConfig, tiles: DeviceFunction
) -> tuple[DeviceFunction, DeviceFunction]:
    """Return the functions for a warpgroup's step along K, and for what follows the last step."""
    as_a, as_b = orienter(not variant.is_k_major[0]), orienter(variant.is_k_major[1])
    groups, parts = config.rows // 64, 2 if config.columns > 128 else 1
    width, (_, advance, add) = config.columns // parts, sum_scaler(variant, config)

    @inlined
    def operands(ring: Pipeline, step: int, group: int) -> tuple[Tile, Tile]:
        (a_tiles, b_tiles), stage = tiles(), tile.receive(ring, step)
        return as_a(a_tiles[stage]).part(group, groups), as_b(b_tiles[stage])

    @inlined
    def overlapped(
        ring: Pipeline, step: int, group: int, sums: Accumulator, is_first: bool, scaling: Scaling
    ) -> Scaling:
        a, b = operands(ring, step, group)
        tile.wgmma(sums, a, b, not is_first)
        tile.wgmma_wait(sums, 1)
        if not is_first:
            tile.release(ring, step - 1)
        return scaling

    @inlined
    def end_overlapped(ring: Pipeline, steps: int, sums: Accumulator) -> None:
        tile.wgmma_wait(sums)
        tile.release(ring, steps - 1)

    @inlined
    def promoted(
        ring: Pipeline, step: int, group: int, sums: Accumulator, is_first: bool, scaling: Scaling
    ) -> Scaling:
        factors, scaling = advance(scaling)
        (a, b), partial = operands(ring, step, group), tile.accumulator(16, width)
        for part in unroll(parts):
            tile.wgmma(partial, a, b.part(part, parts, 1), False)
            tile.wgmma_wait(partial)
            if part == parts - 1:
                tile.release(ring, step)
            for j in unroll(width // 8):
                own = width // 8 * part + j
                sums[0, own] = add(sums[0, own], partial[0, j], factors, own)
        return scaling

    if config.promotes:
        return promoted, inlined(lambda ring, steps, sums: None)
    return overlapped, end_overlapped


def _consumer(
    variant: Variant, config: HopperConfig, way: InRuns | InPairs, tiles: DeviceFunction
) -> DeviceFunction:
    """Return the loop of a warp that multiplies tiles and writes their rows."""
    multiply, end_products = _multiplier(variant, config, tiles)
    columns, dtype = config.columns, variant.sums.dtype
    start, find = finder(variant, config.rows, columns, config.cluster)
    settle, is_balanced = settler(config.cluster, variant.is_balanced), variant.is_balanced
    scratch_offset, deferred, promotes = config.scratch_offset, config.deferred, config.promotes
    at_once, (_, own_out, own_stages) = way.chunks - deferred, narrowers(variant.is_grouped)

    begin_scaling = sum_scaler(variant, config).begin

    def writer(first: int, last: int) -> DeviceFunction:
        write_chunks = way.writer(min(first, way.chunks), min(last, way.chunks))

        @inlined
        def write(sums: Accumulator, out: Matrix, stages: Stages, piece: Piece, warp: int) -> None:
            offset = scratch_offset + warp * SCRATCH_BYTES
            index = moved_by(piece.corner, 16 * warp, 0)
            write_chunks(offset, sums, 0, own_out(piece, out), index, own_stages(piece, stages))

        return write

    # Numba cannot index a tuple of functions, so the two that may be deferred have names.
    write_at_once = writer(0, at_once)
    write_next, write_last = (writer(n, n + 1) for n in (at_once, at_once + 1))

    @inlined
    def consume(
        ring: Pipeline,
        scales: Scales,
        stages: Stages,
        out: Matrix | DeviceTensorMap,
        ends: Ends,
        partials: DeviceArray,
        plan: Schedule,
        warp: int,
    ) -> None:
        sums, held = tile.accumulator(16, columns, dtype), tile.accumulator(16, columns, dtype)
        piece, cursor = find(_shape_of(out), ends, plan, start())
        step, group, last, is_holding = 0, warp >> 2, piece, False
        while piece.steps:
            first, end = step, step + piece.steps
            scaling = begin_scaling(scales, piece, warp)
            if promotes:
                sums[:] = 0
            for turn in unroll(deferred):
                multiply(ring, step, group, sums, turn == 0, scaling)
                step += 1
                if is_holding and turn == 0:
                    write_next(held, out, stages, last, warp)
                elif is_holding:
                    write_last(held, out, stages, last, warp)
            while step < end:
                is_first = deferred == 0 and step == first
                scaling = multiply(ring, step, group, sums, is_first, scaling)
                step += 1
            end_products(ring, step, sums)
            last, is_holding = piece, True
            if is_balanced:
                has_rows = piece.corner[-2] + 16 * warp < piece.end
                is_holding = has_rows and settle(sums, partials, plan, piece, cursor, warp)
            if is_holding:
                write_at_once(sums, out, stages, last, warp)
            held[:] = sums
            piece, cursor = find(_shape_of(out), ends, plan, cursor)
        if is_holding:
            write_next(held, out, stages, last, warp)
            write_last(held, out, stages, last, warp)
        tile.tma_wait()

    return consume


@functools.cache
def kernel(variant: Variant, config: HopperConfig, way: InRuns | InPairs) -> CUDADispatcher:
    """Return the kernel, which writes its result with the store strategy `way`."""
    tiles = _tile_maker(variant, config)
    produce, consume = _producer(variant, config, tiles), _consumer(variant, config, way, tiles)
    cluster, warps = config.cluster, config.warps
    ring_offset, ring_stages = config.pipeline_offset, config.stages
    is_short_of_registers = config.threads > 2 * WARPGROUP

    @cuda.jit(launch_bounds=(config.threads, 1))
    def matmul_hopper(
        a: DeviceTensorMap,
        b: DeviceTensorMap,
        second: DeviceTensorMap,
        scales: Scales,
        stages: Stages,
        out: Matrix | DeviceTensorMap,
        ends: Ends,
        partials: DeviceArray,
        plan: Schedule,
    ) -> None:
        rank, ring = tile.cluster(cluster), tile.pipeline(ring_offset, ring_stages, warps, cluster)
        warp = shuffle(np.int32(cuda.threadIdx.x >> 5), 0)  # ptxas knows that this is uniform.
        follow_earlier_kernel()
        if warp >= warps:
            if is_short_of_registers:
                tile.set_registers(40, 168)
            if cuda.threadIdx.x == 32 * warps:
                produce(ring, a, b, second, _shape_of(out), ends, plan, rank)
        else:
            if is_short_of_registers:
                tile.set_registers(232, 168)
            consume(ring, scales, stages, out, ends, partials, plan, warp)

    matmul_hopper.starts_early = True
    return matmul_hopper
