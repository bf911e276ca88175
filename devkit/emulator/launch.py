"""A launch on the emulator: blocks one after another, on the caller's own memory."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Sequence

import numpy as np

from typing_ext.compat import CUDADispatcher, types

from ..runtime.arrays import Array
from ..runtime.device.geometry import Geometry
from ..runtime.device.switches import switch
from .block import Block
from .fibers import REGION, fibers
from .program import Program
from .races import CELL_BYTES

_program = functools.lru_cache(maxsize=512)(Program)
_one_launch_at_a_time = threading.Lock()
UNWRITTEN = 0xFF  # This is NaN in every float format, so reading unwritten memory shows.
_checks_races = switch("DEVKIT_CHECK_RACES", default=True)


def _run(program: Program, packed: bytearray, arrays: Sequence[Array], geometry: Geometry) -> None:
    variables, is_shared = program.regions(geometry.shared)
    shared = variables[is_shared][["start", "size"]].tolist()
    cells = [np.zeros(size * CELL_BYTES, np.uint8) for _, size in shared if _checks_races()]
    variables["cells"][is_shared] = [array.ctypes.data for array in cells] or 0
    spans = [(*array.span(), array.writable) for array in arrays]
    arguments = np.array(
        [(start, end - start, writable, 0) for start, end, writable in spans], REGION
    )
    regions, parameters = (
        np.concatenate([arguments, variables]),
        np.frombuffer(packed, np.uint8),
    )

    launch = fibers().launch
    launch[["threads_x", "threads_y", "threads_z"]] = geometry.block
    launch[["blocks_x", "blocks_y", "blocks_z"]] = geometry.grid
    launch[["shared", "entry", "parameters"]] = (
        geometry.shared,
        program.entry,
        parameters.ctypes.data,
    )
    launch[["regions", "region_count"]] = regions.ctypes.data, len(regions)
    block, block_index = (
        Block(fibers(), program, geometry.block, bool(cells)),
        launch[["block_z", "block_y", "block_x"]],
    )
    for z, y in itertools.product(range(geometry.grid[2]), range(geometry.grid[1])):
        for x in range(geometry.grid[0]):
            block_index[0] = z, y, x
            for start, size in shared:
                ctypes.memset(start, UNWRITTEN, size)
            block.run()


def compiled(kernel: CUDADispatcher, signature: tuple[types.Type, ...]) -> Program:
    with _one_launch_at_a_time:
        return _program(kernel, signature)


def run(program: Program, packed: bytearray, arrays: Sequence[Array], geometry: Geometry) -> None:
    """Run a kernel on its packed parameters. It may touch only the `arrays` among them."""
    with _one_launch_at_a_time:
        _run(program, packed, arrays, geometry)
