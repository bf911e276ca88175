"""How long the Hopper kernels take with a tile and a split of K. Choosing is taking the least.

The figures are microseconds, fitted to timings on an H200. Those of a tile are for 128 x 256.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ..memory.sizes import ceil_div
from .configs import HopperConfig, SwappedConfig
from .job import Job
from .partials import MOST_PARTS, partials_shape

_MULTIPLY = 0.616  # A tile's products of one step along K take this long.
_STEP = 0.041  # Any step adds this, whatever its tile.
_QUICKEST_STEP = 0.15  # The producer cannot start the loads of a step any sooner.
_PROMOTE = 0.123  # A warpgroup adds 128 columns of FP8 products to its float32 sums.
_PROMOTE_IN_STEP = 0.05  # A cluster holds narrow tiles in step, so that they overlap less.
_ALONE = 1.12  # One warpgroup leaves the tensor cores idle between its steps.
_DECODE = {64: 0.192, 128: 0.286}  # Decoding a step of so many columns takes this long.
_UNHIDDEN = 0.26  # So much of a tile's products does not overlap with that decoding.
_NEXT_TILE, _CLUSTER = 0.6, 0.65  # These start each tile, and a launch in clusters.
_WRITE, _WRITE_SWAPPED = 1.73, 4.56  # The Hopper and the swapped kernel write a tile.
_JOIN, _SECOND_KERNEL = 2.05, 2.74  # Parts of K meet in the same launch, or in another.
_JOIN_PART, _JOIN_TILE = 0.08, 1.5  # Each part adds a wait, and the reading of its tile.
_L2_BYTES, _MEMORY_BYTES, _PARTS_BYTES = 13.7e6, 3.64e6, 1.25e6  # in a microsecond
_BLOCKS_FOR_BANDWIDTH = 104  # Fewer leave the memory partly idle.
_MOST_LAPS, _MOST_PARTIALS_BYTES = 3, 18 << 20  # These limit the rounds of cut tiles.
_FEWEST_STEPS = {HopperConfig: 2, SwappedConfig: 1}  # of a part


class Estimate(NamedTuple):
    """A time, with K in so many `parts`. A second kernel adds them, unless it `is_balanced`."""

    time: float
    parts: int = 1
    is_balanced: bool = False


def _slower(one: float, other: float, sharpness: int) -> float:
    """Return about the greater of two times that overlap, and more where they are close."""
    return float((one**sharpness + other**sharpness) ** (1 / sharpness))


def _step(job: Job, config: HopperConfig | SwappedConfig) -> tuple[int, float, float]:
    """Return the depth of a step, the time to multiply it, and the time of one block's loads."""
    area, lines = config.rows * config.columns / 2**15, config.columns / config.cluster
    if isinstance(config, SwappedConfig) and job.decoder:
        depth, inner = job.decoder.depth, job.decoder.steps
        time = inner * max(_MULTIPLY * area, _DECODE[config.columns] + _UNHIDDEN * area)
    else:
        assert job.tensor_format
        depth, inner = PANEL_BYTES // (1 if job.is_fp8 else job.tensor_format.dtype.itemsize), 1
        time = _MULTIPLY * area * (_ALONE if config.warps == 4 else 1) + _STEP
        time = max(time, _QUICKEST_STEP)
        if job.promotes:  # With two warpgroups, one multiplies while the other adds.
            time += _PROMOTE * config.columns / (128 if config.rows == 64 else 1024)
            time += _PROMOTE_IN_STEP * (config.cluster > 1) * (config.columns < 256)
    return depth, time, PANEL_BYTES * (min(config.rows, job.a.lines) * inner + lines) / _L2_BYTES


def splits(job: Job, config: HopperConfig | SwappedConfig) -> Iterator[Estimate]:
    """Yield the ways to share the product among the multiprocessors."""
    (depth, multiply, load), cluster = _step(job, config), config.cluster
    most, steps = max(1, job.multiprocessors // cluster), ceil_div(job.a.depth, depth)
    count, down, across = job.tiles(config.rows * cluster, config.columns)
    if job.ends:  # A group's last tile is half empty, on average.
        down = max(min(job.ends.size, job.a.lines), down - job.ends.size // 2)
    tiles, area = count * down * across, config.rows * config.columns / 2**15
    size = math.prod(job.out.shape) * job.sums.dtype.itemsize
    lines = job.a.lines + job.b.lines * len(job.sides)
    memory = (count * lines * steps * PANEL_BYTES + size / 2) / _MEMORY_BYTES
    is_swapped = isinstance(config, SwappedConfig)
    each, once = (_WRITE_SWAPPED * area, 0.0) if is_swapped else (_NEXT_TILE, _WRITE * area)

    def round_of(blocks: float, steps: int) -> float:
        return steps * _slower(multiply, load * blocks * cluster, 4) + each

    def time(parts: int) -> float:
        cut = tiles % most if parts > 1 else 0
        rounds = ceil_div(tiles - cut, most)
        total = rounds * round_of((tiles - cut) / max(rounds, 1), steps)
        if cut:
            laps = ceil_div(cut, most // parts)
            total += laps * round_of(cut * parts / laps, ceil_div(steps, parts))
        blocks = tiles * parts if cut else tiles / rounds
        idle = max(1, _BLOCKS_FOR_BANDWIDTH / (blocks * cluster)) ** 0.5
        return _slower(total, memory * idle, 6) + once + _CLUSTER * (cluster > 1)

    yield Estimate(time(1))
    if not (cut := tiles % most) or job.fixed_parts() or job.ends or job.depths:
        return
    for parts in range(2, min(steps // _FEWEST_STEPS[type(config)], MOST_PARTS, most) + 1):
        laps = ceil_div(cut, most // parts)
        # A tile's parts must run in the same round, so that no block waits for a later one.
        is_in_step = laps == 1 or (laps <= _MOST_LAPS and (tiles == cut or most % parts == 0))
        workspace = 4 * math.prod(partials_shape(cut, parts, config))
        if is_in_step and workspace <= min(job.room, _MOST_PARTIALS_BYTES):
            join = _JOIN + parts * (_JOIN_PART + _JOIN_TILE * area)
            yield Estimate(time(parts) + laps * join, parts, True)
        if laps == 1 and tiles == cut and job.may_split and parts * size <= job.room:
            join = _SECOND_KERNEL + parts * (_JOIN_PART + size / _PARTS_BYTES)
            yield Estimate(time(parts) + join, parts)


def best_split(job: Job, config: HopperConfig | SwappedConfig) -> Estimate:
    return min(splits(job, config))
