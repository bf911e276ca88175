"""How long the Hopper kernels take with a tile and a split of K. Choosing is taking the least."""

import math
from typing import NamedTuple

from ..memory.sizes import ceil_div
from .configs import HopperConfig, SwappedConfig
from .job import Job
from .partials import partials_shape
from .pieces import UNIT

FORCED = None


class Estimate(NamedTuple):
    """A time in microseconds, with so many `sharers` of the last tiles or `parts` of every one."""

    time: float
    sharers: int = 0
    parts: int = 1


def best_split(job: Job, config: HopperConfig | SwappedConfig, steps: int) -> Estimate:
    most = max(1, job.multiprocessors // config.cluster)
    tiles = math.prod(job.tiles(config.rows * config.cluster, config.columns))
    rest, units = tiles % most, steps // UNIT
    if FORCED:
        return FORCED(tiles, rest, most, steps)
    if job.fixed_parts() or job.ends or not rest:
        return Estimate(0)
    sharers = min(most, rest * units // 4, rest * 8)
    size = 4 * math.prod(
        partials_shape(sharers * config.cluster, config.warps, config.rows * config.columns)
    )
    if tiles * 16 <= most and steps > 16 * config.fewest_steps:
        return Estimate(0, 0, min(most // tiles, steps // config.fewest_steps))
    return Estimate(
        0, sharers if sharers > 1.2 * rest and size <= job.room and ceil_div(tiles, most) < 4 else 0
    )
