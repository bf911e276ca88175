"""For each kernel: whether it can do a job, and launching it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format, format_of_dtype
from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ..runtime.arrays import Array
from ..runtime.descriptors import obstacle
from ..tile import TensorMap
from . import hopper, plain, skinny, warps
from .job import Job, is_trustworthy, repacked_bytes
from .operands import Operand, sums_format, tensor_format
from .variant import Variant
from .writers import InPairs, InRuns

_MOST_SKINNY_ROWS = 2 * skinny.ROWS


def _arguments(job: Job, layout: str, lanes: int) -> tuple[Any, ...]:
    operands = (operand.use(1).argument(layout) for operand in (job.a, job.b, job.sides[-1]))
    return *operands, job.stages, job.result_argument(lanes)


def run_plain(job: Job, multiprocessors: int) -> None:
    format, steps = sums_format(job.a, job.b), -(-job.a.depth // plain.DEPTH)
    tile = plain.rows_of(format), plain.COLUMNS

    def multiply(job: Job, is_split: bool) -> None:
        variant = replace(job.variant((format, format), is_split, plain.LANES), trusts=False)
        args = *_arguments(job, "A", plain.LANES), np.int64(steps)
        job.launch(plain.kernel(variant), math.prod(job.tiles(*tile)), plain.THREADS, args)

    splits = job.splits(math.prod(job.tiles(*tile)), steps, 2 * multiprocessors, 16, format)
    job.in_parts(splits, format, multiply)


def _halves(job: Job) -> tuple[Format, Format]:
    format = tensor_format(job.a, job.b)
    assert format
    return format, format


def run_warps(job: Job, multiprocessors: int) -> None:
    steps, tile = -(-job.a.depth // warps.DEPTH), (warps.ROWS, warps.COLUMNS)

    def multiply(job: Job, is_split: bool) -> None:
        kernel = warps.kernel(job.variant(_halves(job), is_split, job.lanes))
        args = *_arguments(job, "A", job.lanes), np.int64(steps)
        job.launch(kernel, math.prod(job.tiles(*tile)), warps.THREADS, args, warps.SHARED_BYTES)

    splits = job.splits(math.prod(job.tiles(*tile)), steps, 2 * multiprocessors, 8, FLOAT32)
    job.in_parts(splits, FLOAT32, multiply)


def suits_skinny(job: Job) -> bool:
    run = job.b.chunk_lanes
    is_regular = all(x.is_k_major and x.use(run).is_regular() for x in (job.a, *job.sides))
    return is_regular and job.a.lines <= _MOST_SKINNY_ROWS and job.a.depth % (4 * run) == 0


def run_skinny(job: Job, multiprocessors: int, count: int, stages: int) -> None:
    """With `count` warps a block."""
    run, tile = job.b.chunk_lanes, (skinny.ROWS, skinny.COLUMNS)
    steps, is_whole = job.a.depth // (4 * run), job.b.lines * len(job.sides) % skinny.COLUMNS == 0

    def multiply(job: Job, is_split: bool) -> None:
        kernel = skinny.kernel(
            job.variant(_halves(job), is_split, job.lanes), run, count, stages, is_whole
        )
        args = *_arguments(job, "regular", job.lanes), np.int64(steps)
        job.launch(
            kernel,
            math.prod(job.tiles(*tile)),
            32 * count,
            args,
            count * stages * skinny.TURN_BYTES,
        )

    splits = job.splits(math.prod(job.tiles(*tile)), steps, multiprocessors, count, FLOAT32)
    job.in_parts(splits, FLOAT32, multiply)


def hopper_formats(job: Job) -> tuple[Format, Format]:
    a, b = job.a.format, job.b.format
    return (a, b) if a and b and a.bits == b.bits == 8 else _halves(job)


def _to_repack(job: Job) -> list[tuple[Operand, Format, bool]]:
    """Each operand as TMA should see it, its format there, and whether that takes a copy."""
    a_format, b_format = hopper_formats(job)
    planned = []
    for format, group in ((a_format, [job.a]), (b_format, job.sides)):
        turned = [x if x.is_k_major or format.bits > 8 else x.turned() for x in group]
        is_copied = any(x.format is not format or obstacle(x.use(1).array) for x in turned)
        planned += [(operand, format, is_copied) for operand in turned]
    return planned


def hopper_workspace(job: Job) -> int:
    return sum(repacked_bytes(x, format) for x, format, is_copied in _to_repack(job) if is_copied)


def _way_out(job: Job, variant: Variant, shape: hopper.Shape) -> InPairs | InRuns:
    out = job.out
    if isinstance(out, Array) and not obstacle(out):
        format, (rows, columns) = format_of_dtype(out.dtype), out.shape[-2:]
        is_pointwise = all(stage.is_pointwise for chain in job.stages for stage in chain._stages)
        suits_pairs = is_pointwise or (
            columns % 64 == 0 and is_trustworthy(job.stages, out.shape, 2)
        )
        ends_on_a_unit = columns * out.dtype.itemsize % WIDEST_ACCESS == 0  # TMA writes whole ones.
        if format in (FLOAT16, BFLOAT16) and suits_pairs and ends_on_a_unit:
            is_whole = not (
                rows % (shape.rows * shape.cluster)
                or columns % variant.result_columns(shape.columns)
            )
            return InPairs(
                replace(variant, lanes=2, trusts=True),
                shape.columns,
                format,
                is_whole or is_pointwise,
            )
    return InRuns(variant, shape.columns)


def run_hopper(job: Job, multiprocessors: int, shape: hopper.Shape) -> None:
    formats = hopper_formats(job)
    job.a, *sides = (job.repack(x, f) if is_copied else x for x, f, is_copied in _to_repack(job))
    job.sides, depth = tuple(sides), PANEL_BYTES // formats[0].dtype.itemsize
    steps, tile = -(-job.a.depth // depth), (shape.rows * shape.cluster, shape.columns)
    most_clusters = max(1, multiprocessors // shape.cluster)

    def mapped(operand: Operand, lines: int) -> TensorMap:
        return TensorMap(operand.use(1).argument("A"), lines if operand.is_k_major else depth)

    def multiply(job: Job, is_split: bool) -> None:
        way = _way_out(job, job.variant(formats, is_split, job.lanes), shape)
        promotes = formats[0].bits == 8 and not job.settings.fast_accumulation
        # What is held back needs registers, and a step of the next tile to hide behind.
        most = 1 if isinstance(way, InRuns) or way.variant.is_gated else 2
        deferred = 0 if promotes or is_split or steps < 2 else min(shape.deferred, most, way.chunks)
        kernel = hopper.kernel(
            way.variant, replace(shape, deferred=deferred, promotes=promotes), way
        )
        count, down, across = job.tiles(*tile)
        works = count * down * across
        clusters = -(-works // -(-works // most_clusters))  # the fewest that need no more rounds
        maps = (
            mapped(job.a, shape.rows),
            *(mapped(job.sides[i], shape.columns // 2) for i in (0, -1)),
        )
        out = job.result_argument(job.lanes)
        out = TensorMap(replace(out, layout="A"), 16) if isinstance(way, InPairs) else out
        args = *maps, job.stages, out, tuple(map(np.int32, (works, down, across, steps)))
        job.launch(kernel, clusters * shape.cluster, shape.threads, args, shape.shared_bytes)

    splits = job.splits(math.prod(job.tiles(*tile)), steps, most_clusters, 8, FLOAT32)
    job.in_parts(splits, FLOAT32, multiply)
