"""The way into the emulator: compiling a kernel, and running it on the caller's own memory."""

import functools
from collections.abc import Iterable

import numpy as np

from typing_ext.compat import CUDADispatcher, types
from typing_ext.compat.kernel_code import KernelCode
from typing_ext.compat.temporary import compiler_lock

from ..environment import CHECK_RACES
from ..runtime.device.geometry import Geometry
from . import forks
from .fibers import REGION, Records, Use
from .grid import Grid
from .program import Program

Region = tuple[int, int, bool]  # an address, a number of bytes, and whether they may be written


@functools.lru_cache(maxsize=512)
def compiled(kernel: CUDADispatcher, signature: tuple[types.Type, ...]) -> Program:
    """Return the kernel's machine code for these parameter types."""
    with compiler_lock:
        return Program(KernelCode.of_dispatcher(kernel, signature))


def _table(regions: Iterable[Region]) -> Records:
    uses = Use.READ_ONLY, Use.WRITABLE
    return np.array([(start, size, uses[writable], 0) for start, size, writable in regions], REGION)


def run(
    program: Program,
    parameters: bytearray,
    geometry: Geometry,
    regions: Iterable[Region],
    other_regions: Iterable[Region] = (),
) -> None:
    """Run a kernel on its packed parameters.

    It may touch only the `regions`, and the `other_regions`, which are slower to check.
    """
    tables = _table(regions), _table(other_regions)
    with forks.launch_lock:
        Grid(program, geometry, parameters, *tables, CHECK_RACES.read()).run()
