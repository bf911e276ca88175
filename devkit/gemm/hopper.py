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
from typing_ext.core.hints import Index, Shape
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import grid_index, moved_by
from typing_ext.tensor_cores.tiles import PANEL_BYTES
from typing_ext.threads.shuffles import shuffle

from .. import tile
from ..tile.early_start import follow_earlier_kernel
from ..tile.tensor_map import TensorMapType
from .configs import WARPGROUP, HopperConfig
from .hints import Accumulator, DeviceTensorMap, Matrix, Pipeline, Schedule, Stages, Tile
from .variant import Variant, corner_finder, orienter, step_finder, stored_shape
from .writers import SCRATCH_BYTES, InPairs, InRuns

_BAND_ROWS = 2048  # The tiles that run at one time cover about a square, which spares the L2.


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


def _locator(variant: Variant, config: HopperConfig) -> DeviceFunction:
    """Return a function that gives the index of a block's tile in a cluster's piece of work."""
    rows, cluster, columns = config.rows, config.cluster, variant.result_columns(config.columns)
    band = _BAND_ROWS // (rows * cluster)

    @inlined
    def locate(extents: Shape, plan: Schedule, work: int, rank: int) -> Index:
        down, across = plan[1], plan[2]
        matrix, within = divmod(np.uint32(work), np.uint32(down * across))
        first = np.uint32(within // np.uint32(band * across) * band)
        column, row = divmod(np.uint32(within - first * across), np.uint32(min(down - first, band)))  # type: ignore[arg-type]
        return grid_index(
            extents, matrix, (np.int64(first + row) * cluster + rank) * rows, column * columns
        )

    return locate


def _producer(
    variant: Variant, config: HopperConfig, tiles: DeviceFunction, locate: DeviceFunction
) -> DeviceFunction:
    """Return the loop of the one thread that fills the pipeline."""
    a_corner, b_corner = map(corner_finder, variant.is_k_major)
    find_steps, cluster = step_finder(variant.is_split), config.cluster
    depth, size = (
        PANEL_BYTES // variant.formats[0].dtype.itemsize,
        (config.rows + config.columns) * PANEL_BYTES,
    )
    b_axis, beside = int(not variant.is_k_major[1]), config.columns // 2 * (not variant.is_gated)

    @inlined
    def produce(
        ring: Pipeline,
        a: DeviceTensorMap,
        b: DeviceTensorMap,
        second: DeviceTensorMap,
        extents: Shape,
        plan: Schedule,
        rank: int,
    ) -> None:
        (a_tiles, b_tiles), step, work = tiles(), 0, cuda.blockIdx.x // cluster
        while work < plan[0]:
            index = locate(extents, plan, work, rank)
            first, steps = find_steps(extents, index, plan[3])
            for k in range(first * depth, (first + steps) * depth, depth):
                stage, full = tile.acquire(ring, step, size)
                tile.tma_load(a_tiles[stage], a, a_corner(a.array.shape, index, index[-2], k), full)
                if rank == 0:
                    corner = b_corner(b.array.shape, index, index[-1], k)
                    tile.tma_load(b_tiles[stage].part(0, 2, b_axis), b, corner, full, cluster)
                if rank == cluster - 1:
                    corner = b_corner(b.array.shape, index, index[-1] + beside, k)
                    tile.tma_load(b_tiles[stage].part(1, 2, b_axis), second, corner, full, cluster)
                step += 1
            work += cuda.gridDim.x // cluster
        tile.drain(ring, step)

    return produce


def _multiplier(
    variant: Variant, config: HopperConfig, tiles: DeviceFunction
) -> tuple[DeviceFunction, DeviceFunction]:
    """Return the functions for a warpgroup's step along K, and for what follows the last step."""
    as_a, as_b = orienter(not variant.is_k_major[0]), orienter(variant.is_k_major[1])
    groups, parts = config.rows // 64, config.columns // 128

    @inlined
    def operands(ring: Pipeline, step: int, group: int) -> tuple[Tile, Tile]:
        (a_tiles, b_tiles), stage = tiles(), tile.receive(ring, step)
        return as_a(a_tiles[stage]).part(group, groups), as_b(b_tiles[stage])

    @inlined
    def overlapped(
        ring: Pipeline, step: int, group: int, sums: Accumulator, is_first: bool
    ) -> None:
        a, b = operands(ring, step, group)
        tile.wgmma(sums, a, b, not is_first)
        tile.wgmma_wait(sums, 1)
        if not is_first:
            tile.release(ring, step - 1)

    @inlined
    def end_overlapped(ring: Pipeline, steps: int, sums: Accumulator) -> None:
        tile.wgmma_wait(sums)
        tile.release(ring, steps - 1)

    @inlined
    def promoted(ring: Pipeline, step: int, group: int, sums: Accumulator, is_first: bool) -> None:
        (a, b), partial = operands(ring, step, group), tile.accumulator(16, 128)
        for part in unroll(parts):
            tile.wgmma(partial, a, b.part(part, parts, 1), False)
            tile.wgmma_wait(partial)
            if part == parts - 1:
                tile.release(ring, step)
            for j in unroll(16):
                sums[0, 16 * part + j] += partial[0, j]

    if config.promotes:
        return promoted, inlined(lambda ring, steps, sums: None)
    return overlapped, end_overlapped


def _consumer(
    variant: Variant,
    config: HopperConfig,
    way: InRuns | InPairs,
    tiles: DeviceFunction,
    locate: DeviceFunction,
) -> DeviceFunction:
    """Return the loop of a warp that multiplies tiles and writes their rows."""
    multiply, end_products = _multiplier(variant, config, tiles)
    find_steps, cluster, columns = step_finder(variant.is_split), config.cluster, config.columns
    scratch_offset, deferred, promotes = config.scratch_offset, config.deferred, config.promotes
    at_once, fragments = way.chunks - deferred, columns // 8
    write_at_once = way.writer(0, at_once)
    # Numba cannot index a tuple of functions, so the two that may be deferred have names.
    write_next, write_last = (
        way.writer(min(n, way.chunks), min(n + 1, way.chunks)) for n in (at_once, at_once + 1)
    )

    @inlined
    def consume(
        ring: Pipeline,
        stages: Stages,
        out: Matrix | DeviceTensorMap,
        plan: Schedule,
        rank: int,
        warp: int,
    ) -> None:
        sums, held = tile.accumulator(16, columns), tile.accumulator(16, columns)
        extents, offset = _shape_of(out), scratch_offset + warp * SCRATCH_BYTES
        step, work, group = 0, cuda.blockIdx.x // cluster, warp >> 2
        place = locate(extents, plan, work, rank)
        while work < plan[0]:
            index, start = locate(extents, plan, work, rank), step
            end = start + find_steps(extents, index, plan[3])[1]
            if promotes:
                for j in unroll(fragments):
                    sums[0, j] = 0
            for turn in unroll(deferred):
                multiply(ring, step, group, sums, turn == 0)
                step += 1
                if start and turn == 0:
                    write_next(offset, held, 0, out, place, stages)
                elif start:
                    write_last(offset, held, 0, out, place, stages)
            while step < end:
                multiply(ring, step, group, sums, deferred == 0 and step == start)
                step += 1
            end_products(ring, step, sums)
            place = moved_by(index, 16 * warp, 0)
            write_at_once(offset, sums, 0, out, place, stages)
            for j in unroll(fragments):
                held[0, j] = sums[0, j]
            work += cuda.gridDim.x // cluster
        write_next(offset, held, 0, out, place, stages)
        write_last(offset, held, 0, out, place, stages)
        tile.tma_wait()

    return consume


@functools.cache
def kernel(variant: Variant, config: HopperConfig, way: InRuns | InPairs) -> CUDADispatcher:
    """Return the kernel, which writes its result with the store strategy `way`."""
    tiles, locate = _tile_maker(variant, config), _locator(variant, config)
    produce, consume = (
        _producer(variant, config, tiles, locate),
        _consumer(variant, config, way, tiles, locate),
    )
    cluster, warps, ring_offset, ring_stages = (
        config.cluster,
        config.warps,
        config.pipeline_offset,
        config.stages,
    )
    is_short_of_registers = config.threads > 2 * WARPGROUP

    @cuda.jit(launch_bounds=(config.threads, 1))
    def matmul_hopper(
        a: DeviceTensorMap,
        b: DeviceTensorMap,
        second: DeviceTensorMap,
        stages: Stages,
        out: Matrix | DeviceTensorMap,
        plan: Schedule,
    ) -> None:
        rank, ring = tile.cluster(cluster), tile.pipeline(ring_offset, ring_stages, warps, cluster)
        warp = shuffle(np.int32(cuda.threadIdx.x >> 5), 0)  # ptxas knows that this is uniform.
        follow_earlier_kernel()
        if warp >= warps:
            if is_short_of_registers:
                tile.set_registers(40, 168)
            if cuda.threadIdx.x == 32 * warps:
                produce(ring, a, b, second, _shape_of(out), plan, rank)
        else:
            if is_short_of_registers:
                tile.set_registers(232, 168)
            consume(ring, stages, out, plan, rank, warp)

    matmul_hopper.starts_early = True
    return matmul_hopper
