"""Which kernel does a job: a good guess, until a search has found better."""

import math
from collections.abc import Callable
from typing import Any

from numba import cuda

from typing_ext.compat.workarounds import ASSUMED_CAPABILITY
from typing_ext.core.formats import BFLOAT16

from ..runtime.device.architecture import most_shared_bytes
from ..runtime.device.switches import switch
from ..runtime.launch import uses_gpu
from . import launchers, skinny
from .hopper import Shape
from .job import Job
from .operands import tensor_format

Method = tuple[Any, ...]
GUESS: Method = ("guess",)
# What a tile costs for each element, beside the largest: smaller ones load more.
_HOPPER_COSTS = {(128, 256): 1.0, (128, 128): 1.2, (64, 256): 1.3, (64, 128): 1.7}
_SKINNY = (12, 2), (16, 2), (8, 2)  # warps and stages
METHODS: list[Method] = [
    GUESS,
    *(("hopper", *tile, cluster, 2) for tile in _HOPPER_COSTS for cluster in (2, 1)),
    ("hopper", 128, 256, 2, 0),
    *(("skinny", *options) for options in _SKINNY),
    ("warps",),
]
_EMULATED_MULTIPROCESSORS = 4
_FEWEST_PRODUCTS_WORTH_A_COPY = 1 << 26
forces_float32 = switch("DEVKIT_FORCE_FP32", default=False)


def _card(job: Job) -> tuple[tuple[int, int], int]:
    """Its capability, and the multiprocessors to use."""
    capability, count = ASSUMED_CAPABILITY, _EMULATED_MULTIPROCESSORS
    if uses_gpu():
        device = (
            cuda.get_current_device() if job.like.device is None else cuda.gpus[job.like.device]
        )
        capability, count = device.compute_capability, device.MULTIPROCESSOR_COUNT
    return capability, min(count, job.settings.sm_count or count)


def _allows(job: Job, method: Method, capability: tuple[int, int]) -> bool:
    name, format = method[0], tensor_format(job.a, job.b)
    if name == "plain":
        return True
    if (
        forces_float32()
        or not (format and job.a.depth)
        or (format is BFLOAT16 and capability < (8, 0))
    ):
        return False
    if name == "hopper":
        fits = len(job.out.shape) <= 5 and launchers.hopper_workspace(job) <= job.room
        return capability == (9, 0) and fits and (uses_gpu() or method[3] == 1)
    if name == "skinny":
        fits = math.prod(method[1:]) * skinny.TURN_BYTES <= most_shared_bytes(capability)
        return fits and launchers.suits_skinny(job)
    return True


def _hopper_guess(job: Job, multiprocessors: int) -> Method:
    def cost(tile: tuple[int, int]) -> float:
        rounds = math.ceil(math.prod(job.tiles(*tile)) / multiprocessors)
        return rounds * math.prod(tile) * _HOPPER_COSTS[tile]

    tile = min(_HOPPER_COSTS, key=cost)
    count, down, across = job.tiles(*tile)
    paired = count * (down + down % 2) * across
    rounds = -(-count * down * across // multiprocessors)
    # A cluster saves loads, and costs a small product more time to start than that.
    gains = rounds > 1 and down > 1 and multiprocessors > 1 and paired <= rounds * multiprocessors
    return "hopper", *tile, 2 if gains else 1, 2


def _guesses(job: Job, multiprocessors: int) -> list[Method]:
    guesses: list[Method] = [*(("skinny", *s) for s in _SKINNY), ("warps",), ("plain",)]
    if uses_gpu() and tensor_format(job.a, job.b):
        is_large = math.prod(job.out.shape) * job.a.depth >= _FEWEST_PRODUCTS_WORTH_A_COPY
        is_direct = not launchers.hopper_workspace(job)
        if is_large or is_direct:
            place = 0 if is_direct and job.a.lines > skinny.ROWS else -2
            guesses.insert(place, _hopper_guess(job, multiprocessors))
    return guesses


_RUNNERS: dict[str, Callable[..., None]] = {
    "hopper": lambda job, count, *shape: launchers.run_hopper(job, count, Shape(*shape)),
    "skinny": launchers.run_skinny,
    "warps": launchers.run_warps,
    "plain": launchers.run_plain,
}


def can_run(job: Job, method: Method) -> bool:
    return method == GUESS or _allows(job, method, _card(job)[0])


def run(job: Job, method: Method) -> None:
    """A method that was best for a similar job may not suit this one, which then gets a guess."""
    capability, multiprocessors = _card(job)
    methods = [method] * (method != GUESS) + _guesses(job, multiprocessors)
    name, *options = next(m for m in methods if _allows(job, m, capability))
    _RUNNERS[name](job, multiprocessors, *options)
