"""Unchanged Numba programs on the CPU emulator.

With `pytest_plugins = ["devkit.testing"]` in conftest.py, tests can ask for `devkit_emulator`.
"""

import sys
from collections.abc import Iterator

from .stand_ins import emulated

__all__ = ["devkit_emulator", "emulated"]


def devkit_emulator() -> Iterator[None]:
    """Runs the test inside `emulated()`."""
    with emulated():
        yield


if "pytest" in sys.modules:
    devkit_emulator = sys.modules["pytest"].fixture(devkit_emulator)
