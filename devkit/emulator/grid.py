"""Running a grid: one block after another, or all at once if they synchronise with each other."""

import ctypes
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..runtime.device.geometry import Dim3, Geometry
from .block import Block
from .fibers import REGION, Records, Threads, Use, fibers
from .heap import HEAP_BYTES, Heap
from .memory import UNWRITTEN
from .program import Program
from .races import CELL_BYTES

# An H100 holds this many at once. A kernel's registers and shared memory may allow fewer.
_MOST_RESIDENT_BLOCKS, _MOST_RESIDENT_THREADS = 132 * 32, 132 * 2048
_STEPS_A_TURN = 16


class Grid:
    """One launch. Its threads may touch the `regions`, and the program's own variables.

    The regions are searched in order, and the `other_regions` after the variables.
    """

    def __init__(
        self,
        program: Program,
        geometry: Geometry,
        parameters: bytearray,
        regions: Records,
        other_regions: Records,
        checks_races: bool,
    ) -> None:
        self._program, self._geometry, self._checks_races = program, geometry, checks_races
        self._parameters = np.frombuffer(parameters, np.uint8)
        self._heap = Heap() if program.allocates else None
        heap = [(self._heap.start, HEAP_BYTES, Use.WRITABLE, 0)] if self._heap else []
        own = [program.regions(geometry.shared), np.array(heap, REGION)]
        self._regions = np.concatenate([regions, *own, other_regions])
        self._is_shared = (self._regions["use"] == Use.SHARED) & (self._regions["size"] > 0)
        self._shared: list[tuple[int, int]] = self._regions[self._is_shared][
            ["start", "size"]
        ].tolist()
        self._launch = fibers().launch

    def run(self) -> None:
        launch, geometry = self._launch, self._geometry
        launch[["threads_x", "threads_y", "threads_z"]] = geometry.block
        launch[["blocks_x", "blocks_y", "blocks_z"]] = geometry.grid
        launch[["shared", "entry"]] = geometry.shared, self._program.entry
        launch[["regions", "region_count"]] = self._regions.ctypes.data, len(self._regions)
        # The order of accesses is kept in 32 bits, so each launch starts its clock again.
        launch[["parameters", "clock"]] = self._parameters.ctypes.data, 0
        if self._program.is_cooperative:
            self._run_together(list(self._indices()))
        elif geometry.team:
            for _, team in itertools.groupby(self._indices(), lambda index: index[1:]):
                self._run_together(list(team))
        else:
            self._run_in_turn()

    def _indices(self) -> Iterator[Dim3]:
        width, height, depth = self._geometry.grid
        return ((x, y, z) for z in range(depth) for y in range(height) for x in range(width))

    def _new_block(self, threads: Threads) -> tuple[Block, object]:
        """Return a block, and the owner of the cells in which its races are looked for."""
        sizes = [size * CELL_BYTES for _, size in self._shared if self._checks_races]
        cells = [np.zeros(size, np.uint8) for size in sizes]
        self._regions["cells"][self._is_shared] = [array.ctypes.data for array in cells] or 0
        return Block(threads, self._program, self._geometry.block, bool(cells), self._heap), cells

    def _start(self, block: Block, index: Dim3) -> None:
        self._launch[["block_x", "block_y", "block_z"]] = index
        for start, size in self._shared:
            ctypes.memset(start, UNWRITTEN, size)
        block.start()

    def _run_in_turn(self) -> None:
        block, _cells = self._new_block(fibers().threads)
        for index in self._indices():
            self._start(block, index)
            while block.step():
                pass

    def _give_way(self) -> Iterator[None]:
        """Yield once, and keep the running block's state and shared memory meanwhile."""
        launch, cells = self._launch.copy(), self._regions["cells"][self._is_shared]
        contents = [ctypes.string_at(start, size) for start, size in self._shared]
        yield
        launch["clock"] = self._launch["clock"]
        self._launch[:], self._regions["cells"][self._is_shared] = launch, cells
        for (start, size), content in zip(self._shared, contents, strict=True):
            ctypes.memmove(start, content, size)

    def _turns(self, index: Dim3, waiting: set[Dim3], ended: list[Dim3]) -> Iterator[None]:
        """Run one block. Give way at a grid-wide barrier, and now and then in case it spins."""
        block, _cells = self._new_block(Threads(math.prod(self._geometry.block)))
        self._start(block, index)
        steps = 0
        while block.step():
            steps += 1
            if block.waits_for_grid:
                waiting.add(index)
                while index in waiting:
                    if ended:
                        raise block.stranded(ended[0])
                    yield from self._give_way()
                block.pass_barrier()
            elif steps % _STEPS_A_TURN == 0:
                yield from self._give_way()
        ended.append(index)

    def _run_together(self, indices: list[Dim3]) -> None:
        count, threads = len(indices), math.prod(self._geometry.block)
        most = min(_MOST_RESIDENT_BLOCKS, _MOST_RESIDENT_THREADS // (threads + -threads % 32))
        if count > most:
            raise ValueError(
                f"{self._program.name} is a cooperative kernel, so all its {count} blocks must be "
                f"resident at once, and a GPU holds at most {most} blocks of {threads} threads"
            )
        waiting: set[Dim3] = set()
        ended: list[Dim3] = []
        blocks = [self._turns(index, waiting, ended) for index in indices]
        while len(ended) < count:
            for turns in blocks:
                next(turns, None)
            if len(waiting) == count:
                waiting.clear()
