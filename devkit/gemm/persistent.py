"""Adds the launches of the two Hopper kernels, whose blocks take tile after tile."""

from collections.abc import Callable
from dataclasses import replace

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format, format_of_dtype
from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ..memory.sizes import ceil_div
from ..mx.argument import Blocks
from ..runtime.arrays.array import Array, Layout
from ..runtime.launch.descriptors import obstacle
from ..runtime.operations.tiling import Use
from ..tile.tensor_map import TensorMap, map_class
from . import estimates, hopper, swapped
from .boxes import box_lines
from .configs import HopperConfig, SwappedConfig
from .job import Job, repacked_bytes
from .operands import Operand
from .partials import partials_shape
from .variant import Variant
from .writers import InPairs, InRuns

Persistent = HopperConfig | SwappedConfig


def _array_of(operand: Operand) -> Array:
    """Return the array of an operand that is known not to be MX."""
    assert isinstance(operand.stored, Array)
    return Use(operand.stored, 1).argument("A")


def raw_array(operand: Operand) -> Array:
    """Return the array of which the swapped kernel loads raw tiles."""
    return operand.codes if operand.element else _array_of(operand)


def scales_of(job: Job) -> tuple[Blocks | tuple[()], ...]:
    """Return the arguments from which a decoder reads the scales of b and `second`, if any."""
    sides = job.b.stored, job.sides[-1].stored
    is_regular = all(isinstance(x, Blocks) and x.is_ragged() for x in sides)
    layout: Layout = "regular" if is_regular else "A"
    return tuple(x.argument(layout) if isinstance(x, Blocks) else () for x in sides)


def _scales_of_sums(job: Job) -> tuple[Blocks, ...]:
    """Return the arguments from which the Hopper kernel reads block FP8's scales, if it does."""
    stored = [x.stored for x in (job.a, job.b, job.sides[-1]) if isinstance(x.stored, Blocks)]
    layout: Layout = "ragged" if all(x.is_ragged() for x in stored) else "A"
    return tuple(x.argument(layout) for x in stored) * job.scales_sums


def formats_of(job: Job, config: Persistent) -> tuple[Format, Format]:
    a, b, format = job.a.unscaled().format, job.b.unscaled().format, job.tensor_format
    assert format
    is_native = isinstance(config, HopperConfig) and job.is_fp8
    return (a, b) if a and b and is_native else (format, format)


def _to_repack(job: Job, config: Persistent) -> list[tuple[Operand, Format, bool]]:
    """Return each operand that TMA reads as numbers, its format, and whether that takes a copy."""
    (a_format, b_format), is_swapped = formats_of(job, config), isinstance(config, SwappedConfig)
    if job.scales_sums and not is_swapped:
        return [
            (x.unscaled(), a_format if x is job.a else b_format, False) for x in (job.a, *job.sides)
        ]
    planned = []
    for format, group in ((a_format, [job.a]), (b_format, [] if is_swapped else job.sides)):
        needs_k = format.bits != 16 or is_swapped
        turned = [x.turned() if needs_k and not x.is_k_major else x for x in group]
        is_copied = any(x.format is not format or obstacle(_array_of(x)) for x in turned)
        planned += [(operand, format, is_copied) for operand in turned]
    return planned


def workspace_of(job: Job, config: Persistent) -> int:
    """Return the bytes that the kernel needs for copies of operands that TMA cannot read."""
    copies = _to_repack(job, config)
    return sum(repacked_bytes(x, format) for x, format, is_copied in copies if is_copied)


def _repacked(job: Job, config: Persistent) -> list[Operand]:
    return [job.repack(x, f) if is_copied else x for x, f, is_copied in _to_repack(job, config)]


def _store_strategy(job: Job, variant: Variant, config: HopperConfig) -> InPairs | InRuns:
    out = job.out
    if isinstance(out, Array) and not obstacle(out):
        format, (rows, columns) = format_of_dtype(out.dtype), out.shape[-2:]
        is_pointwise = all(
            s.is_pointwise or s.takes_two for chain in job.stages for s in chain._numba_type_.stages
        )
        suits_pairs = is_pointwise or (
            columns % 64 == 0 and all(chain.is_regular for chain in job.fitted_stages(2))
        )
        ends_on_a_unit = columns * out.dtype.itemsize % WIDEST_ACCESS == 0  # TMA writes whole ones.
        if format in (FLOAT16, BFLOAT16) and suits_pairs and ends_on_a_unit:
            height, width = config.rows * config.cluster, variant.result_columns(config.columns)
            is_ragged = job.ends or rows % height or columns % width
            in_pairs = replace(variant, lanes=2)
            return InPairs(in_pairs, config.columns, format, is_pointwise or not is_ragged)
    return InRuns(variant, config.columns)


def _add(
    job: Job,
    config: Persistent,
    steps: int,
    start: Callable[[Job, Variant, int, tuple[object, ...]], None],
) -> None:
    """Share out the tiles, and call `start(job, variant, blocks, last_arguments)`."""
    formats, most = formats_of(job, config), max(1, job.multiprocessors // config.cluster)
    tile = config.rows * config.cluster, config.columns
    estimate = estimates.best_split(job, config)

    def multiply(job: Job, is_split: bool) -> None:
        variant, schedule = job.variant(formats, is_split, job.lanes), job.schedule(*tile, steps)
        rounds = ceil_div(schedule.whole, most)
        clusters = ceil_div(schedule.whole, rounds)  # More would save no round.
        partials: Array | tuple[()] = ()
        if estimate.is_balanced:
            cut, parts = schedule.whole % most, estimate.parts
            schedule = schedule.balanced(cut, parts)
            clusters = most if rounds > 1 else min(cut, most // parts) * parts
            variant = replace(variant, is_balanced=True)
            workspace = job.plan.workspace(partials_shape(cut, parts, config), job.sums)
            partials = Use(workspace, 4, True).argument("regular")
        last = job.ends_argument, partials, schedule.argument()
        start(job, variant, clusters * config.cluster, last)

    if estimate.is_balanced:
        return multiply(job, False)
    return job.split_k(estimate.parts, job.sums, multiply)


def add_hopper(job: Job, config: HopperConfig) -> None:
    formats, is_gated = formats_of(job, config), len(job.sides) > 1
    scales = _scales_of_sums(job)
    a, *sides = _repacked(job, config)
    if not scales:
        job.a, job.sides = a, tuple(sides)
    depth = PANEL_BYTES // formats[0].dtype.itemsize
    steps = ceil_div(job.a.depth, depth)
    lines = config.columns // config.parts_of_b(is_gated)
    a_lines = box_lines(job.a, config.rows)
    config = replace(
        config, promotes=job.promotes, is_scaled=bool(scales), boxes=config.rows // a_lines
    )

    def mapped(operand: Operand, lines: int) -> TensorMap:
        kind = map_class(formats[0] is FLOAT32, operand.is_k_major)
        return kind(_array_of(operand), lines if operand.is_k_major else depth)

    maps = mapped(a, a_lines), mapped(sides[0], lines), mapped(sides[-1], lines)

    def start(job: Job, variant: Variant, blocks: int, last: tuple[object, ...]) -> None:
        way = _store_strategy(job, variant, config)
        # What is held back needs registers, and a step of the next tile to hide behind.
        most = 1 if isinstance(way, InRuns) or is_gated else 2
        may_be_short = steps < 2 or variant.is_split or variant.has_depths
        holds = not (job.promotes or may_be_short)
        deferred = min(config.deferred, most, way.chunks) * holds
        kernel = hopper.kernel(way.variant, replace(config, deferred=deferred), way)
        out: Array | Blocks | TensorMap = job.result_argument(job.lanes)
        if isinstance(way, InPairs):
            assert isinstance(out, Array)
            out = TensorMap(replace(out, layout="A"), 16)
        args = *maps, scales, job.fitted_stages(way.variant.lanes), out, *last
        job.plan.launch(kernel, blocks, config.threads, args, config.shared_bytes)

    _add(job, config, steps, start)


def add_swapped(job: Job, config: SwappedConfig) -> None:
    decoder, sides = job.weights, (job.b, job.sides[-1])
    assert decoder
    (job.a,) = _repacked(job, config)
    lines = swapped.SIDE_LINES if len(job.sides) > 1 else config.columns
    clipped = map_class(rounds=False, is_clipped=True)
    maps = clipped(_array_of(job.a), config.rows), *(clipped(raw_array(x), lines) for x in sides)

    def start(job: Job, variant: Variant, blocks: int, last: tuple[object, ...]) -> None:
        results = job.fitted_stages(job.lanes), job.result_argument(job.lanes)
        args = *maps, scales_of(job), *results, *last
        kernel = swapped.kernel(variant, config, decoder)
        job.plan.launch(kernel, blocks, config.threads, args, config.memory(decoder).end)

    _add(job, config, ceil_div(job.a.depth, decoder.depth), start)
