"""Putting the pretend driver and the emulator under Numba, and under devkit's own host code."""

import contextlib
import functools
import os
from collections.abc import Iterator

from typing_ext.compat import notes, pretend_kernels
from typing_ext.compat.pretend_device import PretendDevice
from typing_ext.compat.temporary import SharedContext, replaced

from ..runtime.arrays import results
from ..runtime.device import driver
from .driver import PretendBindings, PretendDriver
from .launches import Argument, EmulatedKernel

_pretend_driver = PretendDriver()


@functools.cache
def _device() -> PretendDevice:
    """Return the process's one pretend device, so that an array serves in a later block too."""
    return PretendDevice(_pretend_driver, emulation)


@contextlib.contextmanager
def _choosing_the_emulator() -> Iterator[None]:
    before, os.environ["DEVKIT_DEVICE"] = os.environ.get("DEVKIT_DEVICE"), "cpu"
    try:
        yield
    finally:
        os.environ.pop("DEVKIT_DEVICE", None)
        if before is not None:
            os.environ["DEVKIT_DEVICE"] = before


@SharedContext
def emulation() -> Iterator[None]:
    """Put the stand-ins in place, as `emulated()` does."""
    bindings = PretendBindings(_pretend_driver)
    with (
        _choosing_the_emulator(),
        _device().in_place(),
        pretend_kernels.loading_with(EmulatedKernel, Argument),
        notes.taking_notes,
        # These two call the driver for device arrays. The allocator keeps the real one.
        replaced(driver, "api", bindings),
        replaced(results, "api", bindings),
    ):
        yield
