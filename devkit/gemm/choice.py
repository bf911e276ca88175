"""The rule that chooses a product's kernel and config."""

import math
from collections.abc import Callable, Iterator, Sequence

from typing_ext.core.formats import BFLOAT16, FLOAT32

from ..runtime.arrays import Array
from ..runtime.device.architecture import most_shared_bytes
from ..runtime.launch.descriptors import obstacle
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
from .decoders import PlainWeights
from .estimates import best_split
from .job import Job
from .persistent import formats_of, raw_array, workspace_of

_HOPPER = [HopperConfig(rows, columns, 1) for rows in (128, 64) for columns in (256, 192, 128, 64)]
_HOPPER += [HopperConfig(128, columns, 2) for columns in (256, 192, 128)]
_LOW_PAIRS = [HopperConfig(64, columns, 2) for columns in (192, 128)]
_SWAPPED = [SwappedConfig(rows, columns) for rows in (16, 32, 64, 128) for columns in (128, 64)]
_TALL = [SwappedConfig(rows) for rows in (160, 192, 224)]  # Plain weights gain by these heights.
_SWAPPED += [*map(SwappedConfig, (256, 48, 96)), SwappedConfig(96, 64), *_TALL]
_SKINNY = [SkinnyConfig(warps) for warps in (12, 16, 8)]
_SMALL, _LOW = WarpsConfig(32, 64, 32, 2), WarpsConfig(64, 128, 32)
_WARPS = [WarpsConfig(), WarpsConfig(stages=2), WarpsConfig(64, 128, 32, 2)]
_DOUBLES = [DoublesConfig(128, 64, 32), DoublesConfig(64, 64, 16)]
_THIN = [ThinConfig(1), ThinConfig(4)]
# Tuning tries these. None stands for the rule's own choice.
CANDIDATES: list[Config | None] = [
    None,
    *_HOPPER,
    *_LOW_PAIRS,
    HopperConfig(128, 256, 2, deferred=0),
    *_SWAPPED,
    *_SKINNY,
    _SMALL,
    _LOW,
    *_WARPS,
    *_DOUBLES,
    *_THIN,
]
_TMA_EXTENT_LIMIT = 2**31 - 256  # Coordinates have 32 bits, and a tile may reach past the edge.
_MOST_ROWS_IN_PAIRS = 384  # With more, a cluster of low tiles loses to the others.
_MOST_ROWS_DECODED = 2048  # With more, decoding B once is quicker than decoding it for each tile.


def _has_tensor_cores(job: Job) -> bool:
    is_turing = job.plan.target.capability < (8, 0)
    return bool(job.tensor_format) and not (is_turing and job.tensor_format in (BFLOAT16, FLOAT32))


def _fits_shared_memory(job: Job, size: int) -> bool:
    return size <= most_shared_bytes(job.plan.target.capability)


def _suits_tma(job: Job, config: HopperConfig | SwappedConfig) -> bool:
    return (
        job.plan.target.capability == (9, 0)
        and _has_tensor_cores(job)
        and len(job.out.shape) <= 5
        and max(job.a.depth, *job.out.shape) < _TMA_EXTENT_LIMIT
        and (isinstance(config, HopperConfig) or job.a.is_k_major or bool(job.a.format))
        and workspace_of(job, config) <= job.room
    )


def _suits_hopper(job: Job, config: HopperConfig) -> bool:
    if not _suits_tma(job, config) or (job.plan.target.is_emulated and config.cluster > 1):
        return False
    # Each side of a gate, and each load of a B that lies along N, has whole panels.
    is_gated = len(job.sides) > 1
    if job.scales_sums and config.columns == 192:  # Its halves would not end where blocks do.
        return False
    is_along_n = formats_of(job, config)[1].bits == 16 and not job.b.is_k_major
    return not (is_gated or is_along_n) or config.columns // config.parts_of_b(is_gated) % 64 == 0


def _suits_swapped(job: Job, config: SwappedConfig) -> bool:
    return (
        bool(job.weights)
        and not job.depths
        and not any(obstacle(raw_array(x)) for x in job.sides)
        and _suits_tma(job, config)
    )


def _suits_skinny(job: Job, config: SkinnyConfig) -> bool:
    run = job.b.chunk_lanes
    return (
        _has_tensor_cores(job)
        and job.tensor_format is not None
        and job.tensor_format.bits == 16
        and not (job.ends or job.depths)
        and all(x.scale_lanes > 1 for x in job.sides if x.scheme and x.scheme.length < run)
        and _fits_shared_memory(job, config.shared_bytes)
        and all(x.is_k_major and x.use(run).is_regular() for x in (job.a, *job.sides))
        and job.a.lines <= 2 * config.rows
        and job.a.depth % (4 * run) == 0
    )


def _suits_warps(job: Job, config: WarpsConfig) -> bool:
    """A tile that lies along its lines needs at least 64 of them."""
    return (
        _has_tensor_cores(job)
        and _fits_shared_memory(job, config.shared_bytes(config.stages, job.sums, job.decoder))
        and (job.a.is_k_major or config.rows >= 64)
        and (job.b.is_k_major or config.columns // len(job.sides) >= 64)
    )


def _is_wide(job: Job) -> bool:
    return not job.tensor_format and all(isinstance(x.stored, Array) for x in (job.a, job.b))


def _suits_doubles(job: Job, config: DoublesConfig) -> bool:
    """Consumer cards, and the later ones that are built for narrow types, are slow at float64."""
    is_fast = job.plan.target.capability in ((8, 0), (9, 0), (10, 0))
    return is_fast and _is_wide(job) and (config.warp_rows == 16 or not job.sums.part)


def _suits_thin(job: Job, config: ThinConfig) -> bool:
    return (
        job.sums.real.is_float
        and job.tensor_format in (None, FLOAT32)
        and all(isinstance(x.stored, Array) for x in (job.a, job.b))
        and job.may_split
        and min(job.a.lines, job.b.lines) <= config.rows
        and math.prod(job.out.shape) * job.sums.dtype.itemsize <= job.room
    )


_SUITS: dict[type, Callable[..., bool]] = {
    HopperConfig: _suits_hopper,
    SwappedConfig: _suits_swapped,
    SkinnyConfig: _suits_skinny,
    WarpsConfig: _suits_warps,
    DoublesConfig: _suits_doubles,
    ThinConfig: _suits_thin,
}


def can_run(job: Job, config: Config) -> bool:
    """Return whether the config's kernel can do this product on the job's target."""
    return isinstance(config, PlainConfig) or (
        job.a.depth > 0 and _SUITS[type(config)](job, config)
    )


def _by_estimate(job: Job, configs: Sequence[HopperConfig | SwappedConfig]) -> list[Config]:
    usable = (c for c in configs if c.rows * c.cluster <= 2 * max(job.a.lines, 32))
    return [*sorted(usable, key=lambda config: best_split(job, config).time)]


def _for_hopper(job: Job) -> Iterator[Config]:
    """Yield Hopper's configs. The kernel for few rows wins on 8-bit weights in a single round."""
    rows, is_decoded = job.group_rows, job.decoder and not job.is_fp8
    is_one_round = (
        math.prod(job.tiles(SkinnyConfig.rows, SkinnyConfig.columns)) <= job.multiprocessors
    )
    if rows <= SkinnyConfig.rows and job.b.chunk_lanes == 16 and is_one_round:
        yield from _SKINNY
    if is_decoded and rows <= _MOST_ROWS_DECODED:
        yield from _by_estimate(job, _SWAPPED)
    is_direct = not workspace_of(job, _HOPPER[0])
    if not is_direct:
        yield from _SKINNY
    if is_direct or job.is_worth_a_copy:
        has_pairs = 64 < job.a.lines <= _MOST_ROWS_IN_PAIRS and not (job.is_fp8 or job.ends)
        # The swapped kernel would first copy a transposed a, which the estimates do not count.
        has_tall = isinstance(job.weights, PlainWeights) and job.a.is_k_major
        yield from _by_estimate(job, _HOPPER + _LOW_PAIRS * has_pairs + _TALL * has_tall)
    if is_decoded:
        yield from _by_estimate(job, _SWAPPED)


def _ranked(job: Job) -> Iterator[Config]:
    """Yield configs, the fastest first. The emulator keeps to those that it runs quickly."""
    rows, columns, is_on_gpu = job.group_rows, job.b.lines, not job.plan.target.is_emulated
    if job.a.depth >= 256:
        yield from _THIN
    if rows <= 32 and columns <= 64 and job.a.depth <= 128:
        yield _SMALL
    if is_on_gpu and job.tensor_format and job.a.depth and job.plan.target.capability == (9, 0):
        yield from _for_hopper(job)
    yield from _SKINNY
    if rows <= 64:
        yield _LOW
    yield from _WARPS
    if is_on_gpu:
        yield from _DOUBLES[rows <= 64 :]


def choose(job: Job, preferred: Config | None, forces_float32: bool) -> Config:
    """Return the fastest config by rule, or `preferred`, a tuning result, if it can run the job."""
    plain = PlainConfig.for_sums(job.sums)
    if forces_float32:
        return plain
    if preferred and can_run(job, preferred):
        return preferred
    return next((config for config in _ranked(job) if can_run(job, config)), plain)
