"""`Choice`: one of `dk.matmul`'s kernels with its split of K, and how a plan comes to use it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from typing_ext.core.formats import Format

from ..gemm import choice
from ..gemm.configs import Config, PlainConfig
from ..gemm.job import Job
from ..gemm.launchers import add_product
from ..gemm.operands import sums_format
from ..memory.sizes import ceil_div

CONFIGS: list[Config] = [*filter(None, choice.CANDIDATES), *map(PlainConfig, (128, 64, 32))]
CONFIGS_BY_NAME = {repr(config): config for config in CONFIGS}
_LONGEST_STEP = 128  # Only a decoder takes more of K at once. No part may be empty.


class Choice(NamedTuple):
    """A field that is None is left to devkit's rule. A plan's own choice has all of them."""

    config: Config | None = None
    split_k: int | None = None
    workspace_size: int = 0


@dataclass
class _SplitJob(Job):
    """A job that splits K into `wanted` parts, and notes in `made` how many there was room for."""

    wanted: int | None = None
    made: list[int] = field(default_factory=list)

    def fixed_parts(self) -> int | None:
        return self.wanted

    def split_k(self, parts: int, format: Format, multiply: Callable[[Job, bool], None]) -> None:
        def noting(job: Job, is_split: bool) -> None:
            self.made.append(job.out.shape[0] if is_split else 1)
            multiply(job, is_split)

        if self.wanted:
            step = self.decoder.depth if self.decoder else _LONGEST_STEP
            parts = min(self.wanted, ceil_div(self.a.depth, step))
        super().split_k(parts, format, noting)


def suitable_configs(job: Job) -> list[Config]:
    """Return the configs that can do the job. Wider sums need a tile of fewer rows."""
    most_rows = PlainConfig.for_sums(sums_format(job.a, job.b)).rows
    return [
        config
        for config in CONFIGS
        if (config.rows <= most_rows if isinstance(config, PlainConfig) else True)
        and choice.can_run(job, config)
    ]


def add_chosen(job: Job, wanted: Choice, forces_float32: bool) -> Choice:
    """Add the job's launches, and return what they use. That is `wanted` if it suits the job."""
    if wanted.config and wanted.config not in suitable_configs(job):
        wanted = Choice()
    config = choice.choose(job, wanted.config, forces_float32)
    split = _SplitJob(**vars(job), wanted=wanted.split_k)
    add_product(split, config)
    return Choice(config, split.made[0] if split.made else None, job.plan.workspace_bytes)
