"""Where kernels run: the choice between a GPU and the emulator, and what a plan knows of it."""

import functools
import logging
from typing import NamedTuple

from numba import cuda

from typing_ext.compat.workarounds import ASSUMED_CAPABILITY, has_gpu

from ... import environment


class Target(NamedTuple):
    """The card that a plan is made for. `device` is its number, or None for the emulator."""

    name: str
    device: int | None
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def is_emulated(self) -> bool:
        return self.device is None


EMULATOR = Target("the emulator", None, ASSUMED_CAPABILITY, multiprocessors=4)


@functools.cache
def _announce_emulator() -> None:
    logging.getLogger("devkit").warning(
        "devkit: no GPU found, so kernels run on the CPU emulator (DEVKIT_DEVICE=cpu silences this)"
    )


def uses_gpu() -> bool:
    """Return whether kernels go to a GPU, rather than to the emulator.

    Raises ValueError if DEVKIT_DEVICE is neither "cpu" nor "cuda", and RuntimeError if it is
    "cuda" and there is no GPU.

        x = cuda.to_device(host) if dk.uses_gpu() else host
    """
    choice = environment.DEVICE.read()
    if choice == "cpu":
        return False
    if not has_gpu():
        if choice:
            raise RuntimeError("DEVKIT_DEVICE is 'cuda', but no CUDA driver or GPU was found")
        _announce_emulator()
    return has_gpu()


@functools.cache
def _card(device: int) -> Target:
    card = cuda.gpus[device]
    return Target(str(card.name), device, tuple(card.compute_capability), card.MULTIPROCESSOR_COUNT)


def target_of(device: int | None) -> Target:
    """Return the target for arrays on that GPU. Host arrays go to the current one."""
    if not uses_gpu():
        return EMULATOR
    return _card(cuda.get_current_device().id if device is None else device)
