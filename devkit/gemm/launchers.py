"""Adds the launches of each config's kernel. Those here have a block for each tile."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import UINT8, Format
from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ..epilogs.chain import identity
from ..memory.sizes import ceil_div
from ..mx.argument import Blocks
from ..mx.passes import add_quantizing
from ..runtime.arrays import Array
from ..runtime.operations.tiling import Use, is_small
from . import passes, persistent, plain, skinny, thin, warps
from .configs import (
    Config,
    DoublesConfig,
    HopperConfig,
    PlainConfig,
    SkinnyConfig,
    SwappedConfig,
    ThinConfig,
    WarpsConfig,
)
from .job import Job, repacked_bytes
from .operands import Operand
from .variant import Variant

_MOST_THIN_PARTS = 64


def _add_tiles(
    job: Job,
    config: SkinnyConfig | WarpsConfig | PlainConfig,
    kernel_for: Callable[[Variant], CUDADispatcher],
    format: Format,
    depth: int,
    operands: tuple[object, ...],
    shared: int,
) -> None:
    """Add a kernel that has one block for each tile, and takes steps of `depth` along K."""
    steps = ceil_div(job.a.depth, depth)

    def multiply(job: Job, is_split: bool) -> None:
        lanes = config.lanes if isinstance(config, PlainConfig) else job.lanes
        kernel = kernel_for(job.variant((format, format), is_split, lanes))
        schedule = job.schedule(config.rows, config.columns, steps)
        results = job.fitted_stages(lanes), job.result_argument(lanes), job.ends_argument
        args = *operands, *results, schedule.argument()
        job.plan.launch(kernel, schedule.whole, config.threads, args, shared)

    blocks = job.multiprocessors * (1 if isinstance(config, SkinnyConfig) else 2)
    tiles = math.prod(job.tiles(config.rows, config.columns))
    job.split_k(min(blocks // tiles, steps // config.fewest_steps), job.sums, multiply)


def _three(job: Job) -> tuple[Operand, Operand, Operand]:
    return job.a, job.b, job.sides[-1]


def _add_plain(job: Job, config: PlainConfig) -> None:
    operands = tuple(x.use(1).argument("A") for x in _three(job))
    _add_tiles(job, config, lambda v: plain.kernel(v, config), job.sums, config.depth, operands, 0)


def _add_skinny(job: Job, config: SkinnyConfig) -> None:
    run, is_whole = job.b.chunk_lanes, job.b.lines * len(job.sides) % config.columns == 0
    operands, format = tuple(x.use(1).argument("regular") for x in _three(job)), job.tensor_format
    assert format

    def kernel_for(variant: Variant) -> CUDADispatcher:
        return skinny.kernel(variant, config, run, is_whole)

    _add_tiles(job, config, kernel_for, format, 4 * run, operands, config.shared_bytes)


def _in_chunks(arrays: list[Array | Blocks], format: Format) -> list[Array | Blocks]:
    """Return arrays of one type, which is regular if all can be copied in chunks of the format."""
    lanes = max(1, WIDEST_ACCESS // format.dtype.itemsize)
    uses = [x if isinstance(x, Blocks) else Use(x, lanes) for x in arrays]
    is_regular = all(
        isinstance(use, Use) and use.array.dtype == format.dtype and use.is_regular()
        for use in uses
    )
    return [use.argument("regular" if is_regular else "A") for use in uses]


def _copied(job: Job, operands: list[Operand], format: Format, needs_k: bool) -> list[Operand]:
    """Return the operands as the mma.sync kernel takes them, in aligned copies where that pays."""
    turned = [x.turned() if needs_k and not x.is_k_major else x for x in operands]
    is_ready = _in_chunks([x.stored for x in turned], format)[0].layout == "regular"
    needed = sum(repacked_bytes(x, format) for x in turned)
    gains = job.is_worth_a_copy and is_small(turned[0].stored.shape)
    if is_ready or not gains or needed > job.room:
        return turned
    return [job.repack(x, format, pads=True) for x in turned]


def _add_warps(job: Job, config: WarpsConfig) -> None:
    is_doubles = isinstance(config, DoublesConfig)
    format, decoder = (job.sums, None) if is_doubles else (job.tensor_format, job.decoder)
    assert format
    depth, needs_k = PANEL_BYTES // format.dtype.itemsize, not is_doubles and format.bits != 16
    steps, sums = ceil_div(job.a.depth, depth), job.sums
    (a,) = _copied(job, [job.a], format, needs_k)
    if decoder:
        sides, depth = list(job.sides), decoder.depth
        codes = _in_chunks([job.b.codes, sides[-1].codes], UINT8)
        given: list[object] = [*zip(codes, persistent.scales_of(job), strict=True)]
    else:
        sides = _copied(job, list(job.sides), format, needs_k)
        given = [*_in_chunks([side.stored for side in sides], format)]
    operands = *_in_chunks([a.stored], format), given[0], given[-1]
    majors = a.is_k_major, sides[0].is_k_major

    def kernel_for(variant: Variant) -> CUDADispatcher:
        return warps.kernel(replace(variant, is_k_major=majors), config, decoder)

    shared = config.shared_bytes(steps, sums, decoder)
    _add_tiles(job, config, kernel_for, format, depth, operands, shared)


def _add_thin(job: Job, config: ThinConfig) -> None:
    is_b = job.a.lines <= job.b.lines
    vectors, matrix = (job.a, job.b) if is_b else (job.b, job.a)
    vectors = vectors if vectors.is_k_major else vectors.turned()
    way = (job.sums, matrix.is_k_major)
    steps = ceil_div(job.a.depth, thin.depth_a_step(*way))
    blocks = math.prod(job.out.shape[:-2]) * ceil_div(matrix.lines, thin.lines_a_block(*way))
    affordable = job.room / (math.prod(job.out.shape) * job.sums.dtype.itemsize)
    count = int(max(1, min(8 * job.multiprocessors // blocks, steps, _MOST_THIN_PARTS, affordable)))
    parts = job.plan.workspace((count, *job.out.shape), job.sums)
    written = Use(parts if is_b else parts.moveaxis(-1, -2), 1, is_written=True)
    lanes = thin.lanes_of(job.sums)
    uses = matrix.use(lanes), vectors.use(lanes)
    is_whole = not (
        job.a.depth % thin.depth_a_step(*way) or matrix.lines % thin.lines_a_block(*way)
    )
    is_regular = is_whole and vectors.lines == config.rows and all(u.is_regular() for u in uses)
    read = (
        u.argument("regular" if is_regular else "ragged" if u.is_ragged() else "A") for u in uses
    )
    args = *read, written.argument("A"), np.int64(steps)
    job.plan.launch(thin.kernel(*way, config.rows), count * blocks, thin.THREADS, args)
    passes.add_parts(job.plan, parts, job.fitted_stages(job.lanes), job.out, job.lanes)


_ADDERS: dict[type, Callable[..., None]] = {
    HopperConfig: persistent.add_hopper,
    SwappedConfig: persistent.add_swapped,
    SkinnyConfig: _add_skinny,
    WarpsConfig: _add_warps,
    DoublesConfig: _add_warps,
    ThinConfig: _add_thin,
    PlainConfig: _add_plain,
}


def add_product(job: Job, config: Config) -> None:
    """Add the launches that do the job with the config's kernel."""
    _ADDERS[type(config)](job, config)
    if job.quantized and isinstance(job.out, Array):
        add_quantizing(job.plan, job.out, identity, job.quantized)
