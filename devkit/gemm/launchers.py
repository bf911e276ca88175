"""Adds each kernel's launches to a job's plan."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format, format_of_dtype
from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ..memory.sizes import ceil_div
from ..mx.argument import Blocks
from ..runtime.arrays.array import Array, Layout
from ..runtime.launch.descriptors import obstacle
from ..runtime.operations.tiling import Use
from ..tile import TensorMap
from . import hopper, plain, skinny, warps
from .configs import Config, HopperConfig, PlainConfig, SkinnyConfig, WarpsConfig
from .job import Job, repacked_bytes
from .operands import Operand, sums_format, tensor_format
from .variant import Variant
from .writers import InPairs, InRuns


def _add_tiles(
    job: Job,
    config: SkinnyConfig | WarpsConfig | PlainConfig,
    kernel_for: Callable[[Variant], CUDADispatcher],
    format: Format,
    depth: int,
) -> None:
    """Add a kernel that has one block for each tile, and takes steps of `depth` along K."""
    is_skinny, steps = isinstance(config, SkinnyConfig), ceil_div(job.a.depth, depth)
    layout: Layout = "regular" if is_skinny else "A"

    def multiply(job: Job, is_split: bool) -> None:
        lanes = config.lanes if isinstance(config, PlainConfig) else job.lanes
        kernel = kernel_for(job.variant((format, format), is_split, lanes))
        operands = (operand.use(1).argument(layout) for operand in (job.a, job.b, job.sides[-1]))
        args = *operands, job.fitted_stages(lanes), job.result_argument(lanes), np.int64(steps)
        blocks = math.prod(job.tiles(config.rows, config.columns))
        job.plan.launch(kernel, blocks, config.threads, args, config.shared_bytes)

    blocks = job.multiprocessors * (1 if is_skinny else 2)
    tiles = math.prod(job.tiles(config.rows, config.columns))
    job.split_k(min(blocks // tiles, steps // config.fewest_steps), format.widened, multiply)


def _halves(job: Job) -> Format:
    format = tensor_format(job.a, job.b)
    assert format
    return format


def _add_plain(job: Job, config: PlainConfig) -> None:
    def kernel_for(variant: Variant) -> CUDADispatcher:
        return plain.kernel(variant, config)

    _add_tiles(job, config, kernel_for, sums_format(job.a, job.b), config.depth)


def _add_warps(job: Job, config: WarpsConfig) -> None:
    _add_tiles(job, config, warps.kernel, _halves(job), config.depth)


def _add_skinny(job: Job, config: SkinnyConfig) -> None:
    run, is_whole = job.b.chunk_lanes, job.b.lines * len(job.sides) % config.columns == 0
    _add_tiles(
        job, config, lambda v: skinny.kernel(v, config, run, is_whole), _halves(job), 4 * run
    )


def _use_of(operand: Operand) -> Use:
    """Return the use of an operand that is known not to be MX."""
    use = operand.use(1)
    assert isinstance(use, Use)
    return use


def _hopper_formats(job: Job) -> tuple[Format, Format]:
    a, b = job.a.format, job.b.format
    return (a, b) if a and b and a.bits == b.bits == 8 else (_halves(job), _halves(job))


def _to_repack(job: Job) -> list[tuple[Operand, Format, bool]]:
    """Return each operand as TMA should see it, its format there, and whether that takes a copy."""
    a_format, b_format = _hopper_formats(job)
    planned = []
    for format, group in ((a_format, [job.a]), (b_format, job.sides)):
        turned = [x if x.is_k_major or format.bits > 8 else x.turned() for x in group]
        is_copied = any(x.format is not format or obstacle(_use_of(x).array) for x in turned)
        planned += [(operand, format, is_copied) for operand in turned]
    return planned


def hopper_workspace(job: Job) -> int:
    """Return the bytes that the Hopper kernel needs for copies of operands that TMA cannot read."""
    return sum(repacked_bytes(x, format) for x, format, is_copied in _to_repack(job) if is_copied)


def _store_strategy(job: Job, variant: Variant, config: HopperConfig) -> InPairs | InRuns:
    out = job.out
    if isinstance(out, Array) and not obstacle(out):
        format, (rows, columns) = format_of_dtype(out.dtype), out.shape[-2:]
        is_pointwise = all(
            s.is_pointwise for chain in job.stages for s in chain._numba_type_.stages
        )
        suits_pairs = is_pointwise or (
            columns % 64 == 0 and all(chain.is_regular for chain in job.fitted_stages(2))
        )
        ends_on_a_unit = columns * out.dtype.itemsize % WIDEST_ACCESS == 0  # TMA writes whole ones.
        if format in (FLOAT16, BFLOAT16) and suits_pairs and ends_on_a_unit:
            is_ragged = rows % (config.rows * config.cluster) or columns % variant.result_columns(
                config.columns
            )
            in_pairs = replace(variant, lanes=2)
            return InPairs(in_pairs, config.columns, format, is_pointwise or not is_ragged)
    return InRuns(variant, config.columns)


def _add_hopper(job: Job, config: HopperConfig) -> None:
    formats = _hopper_formats(job)
    job.a, *sides = (job.repack(x, f) if is_copied else x for x, f, is_copied in _to_repack(job))
    job.sides, depth = tuple(sides), PANEL_BYTES // formats[0].dtype.itemsize
    steps, tile = ceil_div(job.a.depth, depth), (config.rows * config.cluster, config.columns)
    most_clusters = max(1, job.multiprocessors // config.cluster)

    def mapped(operand: Operand, lines: int) -> TensorMap:
        return TensorMap(_use_of(operand).argument("A"), lines if operand.is_k_major else depth)

    def multiply(job: Job, is_split: bool) -> None:
        way = _store_strategy(job, job.variant(formats, is_split, job.lanes), config)
        promotes = formats[0].bits == 8 and not job.settings.fast_accumulation
        # What is held back needs registers, and a step of the next tile to hide behind.
        most = 1 if isinstance(way, InRuns) or way.variant.is_gated else 2
        deferred = (
            0 if promotes or is_split or steps < 2 else min(config.deferred, most, way.chunks)
        )
        kernel = hopper.kernel(
            way.variant, replace(config, deferred=deferred, promotes=promotes), way
        )
        count, down, across = job.tiles(*tile)
        works = count * down * across
        clusters = ceil_div(works, ceil_div(works, most_clusters))  # More would save no round.
        maps = (
            mapped(job.a, config.rows),
            *(mapped(job.sides[i], config.columns // 2) for i in (0, -1)),
        )
        out: Array | Blocks | TensorMap = job.result_argument(job.lanes)
        if isinstance(way, InPairs):
            assert isinstance(out, Array)
            out = TensorMap(replace(out, layout="A"), 16)
        args = (
            *maps,
            job.fitted_stages(way.variant.lanes),
            out,
            tuple(map(np.int32, (works, down, across, steps))),
        )
        job.plan.launch(
            kernel, clusters * config.cluster, config.threads, args, config.shared_bytes
        )

    parts = min(most_clusters // math.prod(job.tiles(*tile)), steps // config.fewest_steps)
    job.split_k(parts, FLOAT32, multiply)


def add_product(job: Job, config: Config) -> None:
    """Add the launches that do the job with the config's kernel."""
    if isinstance(config, HopperConfig):
        _add_hopper(job, config)
    elif isinstance(config, SkinnyConfig):
        _add_skinny(job, config)
    elif isinstance(config, WarpsConfig):
        _add_warps(job, config)
    else:
        _add_plain(job, config)
