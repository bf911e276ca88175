"""Launching on the CPU emulator."""

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from ...emulator import launch as emulator
from ...emulator.errors import EmulatorError
from ..arrays import staging
from ..arrays.array import ALIGNMENT, Array
from .parameters import Values
from .steps import ForeignKernel, Launch


class EmulatorLauncher:
    """Work is done when its call returns, so there is nothing to keep or to wait for."""

    staged = staticmethod(staging.on_host)

    def load(self, launch: Launch) -> object:
        if isinstance(launch.kernel, ForeignKernel):
            raise EmulatorError(f"the CPU emulator cannot run the {launch.kernel!r}")
        return emulator.compiled(launch.kernel, launch.signature)

    def keep(self, result: Array) -> None:
        pass

    def workspace(self, size: int, like: Array) -> int:
        self._workspace = np.full(size + ALIGNMENT, emulator.UNWRITTEN, np.uint8)
        return self._workspace.ctypes.data + -self._workspace.ctypes.data % ALIGNMENT

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def zero(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def start(self, launch: Launch, loaded: Any, values: Values) -> None:
        specs = (access.array for access in launch.parameters.accesses)
        arrays = [replace(spec, address=values[spec.owner] + spec.address) for spec in specs]
        emulator.run(loaded, launch.parameters.bound(values), arrays, launch.geometry)

    def wait(self) -> None:
        pass
