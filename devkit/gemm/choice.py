"""The rule that chooses a product's kernel and config."""

import math

from typing_ext.core.formats import BFLOAT16

from ..memory.sizes import ceil_div
from ..runtime.device.architecture import most_shared_bytes
from .configs import Config, HopperConfig, PlainConfig, SkinnyConfig, WarpsConfig
from .job import Job
from .launchers import hopper_workspace
from .operands import sums_format, tensor_format

# This is what a tile costs for each element, beside the largest tile: smaller ones load more.
_HOPPER_COSTS = {(128, 256): 1.0, (128, 128): 1.2, (64, 256): 1.3, (64, 128): 1.7}
_SKINNY = [SkinnyConfig(warps) for warps in (12, 16, 8)]
# Tuning tries these. None stands for the rule's own choice.
CANDIDATES: list[Config | None] = [
    None,
    *(HopperConfig(*tile, cluster) for tile in _HOPPER_COSTS for cluster in (2, 1)),
    HopperConfig(128, 256, 2, deferred=0),
    *_SKINNY,
    WarpsConfig(),
]
_FEWEST_PRODUCTS_WORTH_A_COPY = 1 << 26
_TMA_EXTENT_LIMIT = 2**31 - 256  # Coordinates have 32 bits, and a tile may reach past the edge.


def can_run(job: Job, config: Config) -> bool:
    """Return whether the config's kernel can do this product on the job's target."""
    target, format = job.plan.target, tensor_format(job.a, job.b)
    if isinstance(config, PlainConfig):
        return True
    if not (format and job.a.depth) or (format is BFLOAT16 and target.capability < (8, 0)):
        return False
    if isinstance(config, HopperConfig):
        return (
            target.capability == (9, 0)
            and not (target.is_emulated and config.cluster > 1)
            and len(job.out.shape) <= 5
            and max(job.a.depth, *job.out.shape) < _TMA_EXTENT_LIMIT
            and hopper_workspace(job) <= job.room
        )
    if isinstance(config, SkinnyConfig):
        run = job.b.chunk_lanes
        return (
            config.shared_bytes <= most_shared_bytes(target.capability)
            and all(x.is_k_major and x.use(run).is_regular() for x in (job.a, *job.sides))
            and job.a.lines <= 2 * config.rows
            and job.a.depth % (4 * run) == 0
        )
    return True


def _best_for_hopper(job: Job) -> HopperConfig:
    multiprocessors = job.multiprocessors

    def rounds_of(tile: tuple[int, int]) -> int:
        return ceil_div(math.prod(job.tiles(*tile)), multiprocessors)

    tile = min(_HOPPER_COSTS, key=lambda t: rounds_of(t) * math.prod(t) * _HOPPER_COSTS[t])
    (count, down, across), rounds = job.tiles(*tile), rounds_of(tile)
    paired = count * (down + down % 2) * across
    # A cluster saves loads, and costs a small product more time to start than that.
    gains = rounds > 1 and down > 1 and multiprocessors > 1 and paired <= rounds * multiprocessors
    return HopperConfig(*tile, 2 if gains else 1)


def choose(job: Job, preferred: Config | None, forces_float32: bool) -> Config:
    """Return the fastest config by rule, or `preferred`, a tuning result, if it can run the job."""
    ranked: list[Config] = [
        *_SKINNY,
        WarpsConfig(),
        PlainConfig.for_sums(sums_format(job.a, job.b)),
    ]
    if forces_float32:
        return ranked[-1]
    if not job.plan.target.is_emulated and tensor_format(job.a, job.b):
        is_large = math.prod(job.out.shape) * job.a.depth >= _FEWEST_PRODUCTS_WORTH_A_COPY
        is_direct = not hopper_workspace(job)
        if is_large or is_direct:
            place = 0 if is_direct and job.a.lines > SkinnyConfig.rows else -2
            ranked.insert(place, _best_for_hopper(job))
    return next(config for config in (preferred, *ranked) if config and can_run(job, config))
