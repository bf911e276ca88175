"""Plain launches on the emulator: Numba has marshalled the arguments, and this runs the kernel."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from numba import cuda

from typing_ext.compat import ArgHint, kernels, pretend_kernels
from typing_ext.compat.kernel_code import KernelCode
from typing_ext.compat.temporary import compiler_lock

from ..emulator import launch as emulator
from ..emulator import memory
from ..emulator.program import Program
from ..runtime.arrays.array import Array
from ..runtime.arrays.hints import ArrayHint, Cleanups
from ..runtime.arrays.reading import require
from ..runtime.device.driver import StreamLike
from ..runtime.device.geometry import Geometry
from . import real_memory


def _as_bytes(value: object) -> bytes:
    """Return a marshalled value, which is a ctypes object, an integer or None, as bytes."""
    if isinstance(value, (int, np.integer, np.bool_)):
        return (int(value) % 2**64).to_bytes(8, "little")
    return b"" if value is None else bytes(value)  # type: ignore[call-overload]


class EmulatedKernel:
    """A kernel that Numba has compiled. It is compiled for the host at its first launch."""

    def __init__(self, code: KernelCode) -> None:
        self._code, self._most_threads = code, code.launch_bound()
        self._program: Program | None = None
        self._variables: dict[str, memory.Stretch] = {}

    def _compiled(self) -> Program:
        if self._program is None:
            with compiler_lock:
                self._program = self._program or Program(self._code)
        return self._program

    def address_of(self, variable: str) -> int:
        """Return the address of a 32-bit variable, which the pretend driver may then copy."""
        if variable not in self._variables:
            address = self._compiled().address_of(variable)
            self._variables[variable] = memory.Stretch(address, 4, self._program)
        return self._variables[variable].address

    def _geometry(self, grid: Sequence[int], block: Sequence[int], shared: int) -> Geometry:
        try:
            geometry = Geometry.checked(grid, block, shared)
            if self._most_threads and math.prod(block) > self._most_threads:
                raise ValueError(f"block {block} exceeds launch_bounds={self._most_threads}")
        except ValueError as error:
            raise pretend_kernels.InvalidLaunch(f"CUDA_ERROR_INVALID_VALUE: {error}") from None
        return geometry

    def launch(
        self, grid: Sequence[int], block: Sequence[int], shared: int, values: Sequence[object]
    ) -> None:
        geometry = self._geometry(grid, block, shared)
        program, parameters = self._compiled(), list(map(_as_bytes, values))
        words = (int.from_bytes(parameter, "little") for parameter in parameters)
        given = dict.fromkeys(filter(None, map(memory.span_around, words)))
        # A kernel also reaches device arrays that are its globals, and pointers that it reads.
        regions = ([(*span, True) for span in spans] for spans in (given, memory.spans()))
        emulator.run(program, program.packed(parameters), geometry, *regions)


def _is_for_numba(value: object) -> bool:
    """Return whether Numba's own `to_device` takes the value, and can copy it back."""
    if isinstance(value, np.ndarray) and not isinstance(value, kernels.DeviceArray):
        return value.flags.forc and value.flags.writeable
    return not hasattr(value, "__dlpack__") or isinstance(value, kernels.DeviceArray)


class Argument(ArgHint):
    """Wraps the hint of an array argument, and puts the array in the pretend device's memory.

    Numba's own hints do that through cuda.core, which needs a real driver.
    """

    def to_device(self, retr: Cleanups, stream: StreamLike = 0) -> SimpleNamespace:
        array = self._placed(self.value, retr, stream)
        is_pretend = not array.size or memory.span_around(array.address)
        if not is_pretend and (device := real_memory.device_of(array.address)) is not None:
            array = _fetched(array, device, retr)
        return kernels.plain_launch_array(
            array.address, array.shape, array.strides, array.dtype, array.size
        )

    @staticmethod
    def _placed(hint: ArgHint, cleanups: Cleanups, stream: StreamLike) -> Array:
        value, kind = hint.value, type(hint)
        is_numbas = kind in (cuda.In, cuda.Out, cuda.InOut)
        if is_numbas and _is_for_numba(value):
            placed, is_new = pretend_kernels.to_device(value, stream, copy=kind is not cuda.Out)
            is_returned = is_new and kind is not cuda.In and placed.size
            cleanups.append(lambda: pretend_kernels.copy_back(placed, value) if is_returned else 0)
            geometry = kernels.address_of(placed), placed.shape, placed.strides, placed.dtype
            return Array(placed, "numba", *geometry)
        if is_numbas:
            array = require("an argument", value)
            hint = ArrayHint(replace(array, writable=False) if kind is cuda.In else array)
        return Array(None, "numba", *pretend_kernels.geometry_of(hint.to_device(cleanups, stream)))


def _fetched(array: Array, device: int, cleanups: Cleanups) -> Array:
    """Copy an array from a real GPU, and back after the launch if the kernel has changed it."""
    start, end = array.span()
    stretch = memory.allocate(end - start + start % memory.ALIGNMENT)
    address, size = stretch.address + start % memory.ALIGNMENT, end - start
    real_memory.copy(address, start, size, device)
    before = ctypes.string_at(address, size)

    def write_back(_owner: object = stretch) -> None:
        if ctypes.string_at(address, size) != before:
            real_memory.copy(start, address, size, device)

    cleanups.append(write_back)
    return replace(array, address=array.address - start + address)
