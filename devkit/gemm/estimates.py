import math
from typing import NamedTuple

FORCED = None


class Estimate(NamedTuple):
    time: float
    parts: int = 1
    is_balanced: bool = False


def best_split(job, config, steps):
    most = max(1, job.multiprocessors // config.cluster)
    tiles = math.prod(job.tiles(config.rows * config.cluster, config.columns))
    rest = tiles % most
    if FORCED:
        return FORCED(tiles, rest, most, steps)
    if job.fixed_parts() or job.ends or not rest:
        return Estimate(0)
    parts = min(most // rest, steps // 4, 8)
    return Estimate(0, parts, parts > 1)
