"""A launch on the emulator: blocks one after another, on the caller's own memory."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..runtime import staging
from ..runtime.arguments import Call, flatten
from ..runtime.device.geometry import Geometry
from ..runtime.device.switches import switch
from .block import Block
from .fibers import REGION, fibers
from .program import Program
from .races import CELL_BYTES

_program = functools.lru_cache(maxsize=512)(Program)
_one_launch_at_a_time = threading.Lock()
_UNWRITTEN = 0xFF  # NaN in every float format, so that reading unwritten shared memory shows
_checks_races = switch("DEVKIT_CHECK_RACES", default=True)


def _run(program: Program, call: Call, geometry: Geometry) -> None:
    variables, is_shared = program.regions(geometry.shared)
    shared = variables[is_shared][["start", "size"]].tolist()
    cells = [np.zeros(size * CELL_BYTES, np.uint8) for _, size in shared if _checks_races()]
    variables["cells"][is_shared] = [array.ctypes.data for array in cells] or 0
    spans = [(*array.span(), array.writable) for array in call.arrays]
    arguments = np.array(
        [(start, end - start, writable, 0) for start, end, writable in spans], REGION
    )
    regions, parameters = (
        np.concatenate([arguments, variables]),
        np.frombuffer(call.packed(), np.uint8),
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
                ctypes.memset(start, _UNWRITTEN, size)
            block.run()


def emulate(
    kernel: Any, parameters: tuple[Any, ...], args: Sequence[Any], geometry: Geometry
) -> None:
    call = flatten(kernel, parameters, args)
    with _one_launch_at_a_time:
        program = _program(kernel, parameters)
        call.check_operands()
        with staging.native(call.arrays) as swapped:
            readable = call.moved(swapped)
            with staging.on_host(readable.arrays) as copied:
                _run(program, readable.moved(copied), geometry)
    for cleanup in call.cleanups:
        cleanup()
