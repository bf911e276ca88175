"""Launching on the CPU emulator."""

import contextlib
import ctypes
from dataclasses import replace

import numpy as np

from ...emulator import launch as emulator
from ...emulator import memory
from ...emulator.errors import EmulatorError
from ...emulator.program import Program
from ..arrays import staging
from ..arrays.array import ALIGNMENT, Array
from .parameters import Values
from .steps import Arrays, ForeignKernel, Launch


class EmulatorLauncher:
    """Work is done when its call returns, so there is nothing to keep or to wait for."""

    def load(self, launch: Launch) -> object:
        if isinstance(launch.kernel, ForeignKernel):
            raise EmulatorError(f"the CPU emulator cannot run the {launch.kernel!r}")
        return emulator.compiled(launch.kernel, launch.signature)

    def staged(self, arrays: Arrays) -> contextlib.AbstractContextManager[Arrays]:
        """Copy the arrays of a real GPU to the host. Those of the pretend one are there already."""
        pretend = {
            buffer: replace(array, device=None)
            for buffer, array in arrays.items()
            if array.device is not None and memory.span_around(array.address)
        }
        return staging.on_host({**arrays, **pretend})

    def keep(self, result: Array) -> None:
        pass

    def workspace(self, size: int, like: Array) -> int:
        self._workspace = np.full(size + ALIGNMENT, memory.UNWRITTEN, np.uint8)
        return self._workspace.ctypes.data + -self._workspace.ctypes.data % ALIGNMENT

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def zero(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def start(self, launch: Launch, loaded: object, values: Values) -> None:
        assert isinstance(loaded, Program)
        regions = []
        for spec, _, _ in launch.parameters.accesses:
            start, end = spec.span()
            regions.append((values[spec.owner] + start, end - start, spec.writable))
        emulator.run(loaded, launch.parameters.bound(values), launch.geometry, regions)

    def wait(self) -> None:
        pass
