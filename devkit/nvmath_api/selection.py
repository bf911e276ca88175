"""Finding the algorithms that can do a product, and ranking them by their times."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

from ..emulator.errors import EmulatorError
from ..runtime.device.target import uses_gpu
from ..tools.benchmark import benchmark
from . import execution, tuned
from .algorithms import FAMILIES, Algorithm
from .enums import MatmulReductionScheme
from .kernels import Choice
from .operands import Operands
from .options import MatmulPlanPreferences
from .problem import Recipe


def _choices(operands: Operands, recipe: Recipe, may_split: bool, mask: int) -> Iterator[Choice]:
    """Yield the default choice, and then each config with the rule's split of K and with none."""
    default = execution.plan_of(operands, recipe, Choice())
    configs = dict.fromkeys([default.choice.config, *default.suitable])
    for config in (c for c in configs if FAMILIES[type(c)].operation & mask):
        if config == default.choice.config and (may_split or default.choice.split_k == 1):
            yield default.choice
        for split_k in (None, 1) if may_split else (1,):
            yield execution.plan_of(operands, recipe, Choice(config, split_k)).choice


def find_algorithms(
    operands: Operands, recipe: Recipe, preferences: MatmulPlanPreferences, logger: logging.Logger
) -> tuple[Algorithm, ...]:
    """Return the algorithms that meet the preferences, the most promising first."""
    suitable = execution.plan_of(operands, recipe, Choice()).suitable
    if not suitable:  # The result is empty.
        return (Algorithm(),)
    may_split = bool((preferences.reduction_scheme_mask or 0) & MatmulReductionScheme.COMPUTE_TYPE)
    mask = int(preferences.numerical_impl_mask or 0)
    if not any(FAMILIES[type(config)].operation & mask for config in suitable):
        logger.warning("numerical_impl_mask is ignored, since it leaves no kernel for this product")
        mask = -1
    found: dict[Choice, None] = {}
    for choice in _choices(operands, recipe, may_split, mask):
        found[choice] = None
        if len(found) >= (preferences.limit or 1):
            break
    return tuple(Algorithm._of(choice, suitable) for choice in found)


def warn_of_unsuitable(
    operands: Operands, recipe: Recipe, algorithms: Sequence[Algorithm], logger: logging.Logger
) -> None:
    suitable = [None, *execution.plan_of(operands, recipe, Choice()).suitable]
    for algorithm in itertools.filterfalse(lambda a: a.algorithm.config in suitable, algorithms):
        logger.warning("%s cannot do this product, so devkit's own choice replaces it", algorithm)


def fastest_first(
    operands: Operands,
    recipe: Recipe,
    algorithms: Sequence[Algorithm],
    iterations: int,
    stream: int,
    logger: logging.Logger,
) -> tuple[Algorithm, ...]:
    """Time the algorithms, and keep the winner for similar products. This writes to no operand."""
    trial, seconds = recipe._replace(is_inplace=False), list[float]()
    repeats = max(iterations, 1) if uses_gpu() else 1
    for algorithm in algorithms:
        call = functools.partial(execution.run, operands, trial, algorithm.algorithm)
        try:
            timing = benchmark(call, repeats=repeats, warmup=1, stream=stream)
        except EmulatorError:
            raise
        except Exception as error:
            if algorithm is algorithms[-1] and min(seconds, default=math.inf) == math.inf:
                raise
            logger.warning("%s failed, and is ranked last: %s", algorithm, error)
            seconds.append(math.inf)
        else:
            logger.info("%s took %s", algorithm, timing)
            seconds.append(timing.median)
    ranked = tuple(algorithms[i] for i in sorted(range(len(seconds)), key=seconds.__getitem__))
    plan = execution.plan_of(operands, recipe, ranked[0].algorithm)
    if plan.tuning_key:
        tuned.remember(plan.tuning_key, plan.target, plan.choice)
    return ranked
