"""One checked product, and the workspace and launches that it has taken so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numba import cuda

from typing_ext.core.formats import UINT8, Format
from typing_ext.memory.operands import Slot

from ..epilogs.chain import Epilog, identity
from ..memory.sizes import round_up
from ..mx.argument import Blocks
from ..mx.formats import BLOCK
from ..runtime.arrays import Array, row_major_strides
from ..runtime.device import driver, graphs
from ..runtime.launch import start
from ..runtime.replay import Results
from ..runtime.results import Allocation, empty_beside
from ..runtime.tiling import Launches, Use, matrices_of
from . import passes
from .operands import Operand
from .variant import Variant

_ROW_BYTES = 128  # a repacked row's alignment: one line of the L2


class Settings(NamedTuple):
    """`allocate(size, like)` gives workspace as an address and its owner."""

    fast_accumulation: bool = False
    memory_limit: int | None = None
    sm_count: int | None = None
    allocate: Callable[[int, Array], tuple[int, Any]] | None = None


def _padded(shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    return *shape[:-1], round_up(shape[-1], _ROW_BYTES // format.dtype.itemsize)


def repacked_bytes(operand: Operand, format: Format) -> int:
    return math.prod(_padded(operand.stored.shape, format)) * format.dtype.itemsize


def is_trustworthy(stages: tuple[Epilog, ...], shape: tuple[int, ...], lanes: int) -> bool:
    """Whether each run that the stages load at a position is whole and aligned, and none writes."""

    def is_regular(slot: Slot, array: Array) -> bool:
        uses = slot.uses
        if slot.is_written:
            return False
        if "read" in uses and array.shape[-1:] != shape[-1:]:
            return False
        is_one_at_a_time = uses == {"along"} and array.shape != shape[-1:]
        return not uses or Use(array, 1 if is_one_at_a_time else lanes).is_regular()

    return all(is_regular(slot, array) for chain in stages for slot, array in chain._arrays())


@dataclass
class Job:
    """`sides` is b, or its two sides of a gate. `stages` are as `finish.finished` takes them."""

    a: Operand
    sides: tuple[Operand, ...]
    stages: tuple[Epilog, ...]
    out: Array | Blocks
    settings: Settings
    workspace: Results = field(default_factory=list)
    launches: Launches = field(default_factory=list)
    used_bytes: int = 0

    @property
    def b(self) -> Operand:
        return self.sides[0]

    @property
    def like(self) -> Array:
        return self.out.data if isinstance(self.out, Blocks) else self.out

    @property
    def room(self) -> float:
        limit = self.settings.memory_limit
        return math.inf if limit is None else limit - self.used_bytes

    def tiles(self, rows: int, columns: int) -> tuple[int, int, int]:
        """How many matrices, and tiles down and across one."""
        count, height, width = matrices_of(self.out.shape)
        return count, -(-height // rows), -(-width * len(self.sides) // columns)

    def allocate(self, shape: tuple[int, ...], format: Format) -> Array:
        """As bytes, which every kind of array can hold."""
        allocation = Allocation((math.prod(shape) * format.dtype.itemsize,), UINT8)
        if self.settings.allocate and self.like.device is not None:
            address, owner = self.settings.allocate(allocation.shape[0], self.like)
            made = replace(self.like, owner=owner, address=address, writable=True)
        elif self.like.stream and driver.is_capturing(self.like.stream):
            with driver.on_device(self.like.device), graphs.capturing(self.like.stream) as capture:
                capture.owners.append(memory := cuda.current_context().memalloc(*allocation.shape))
            made = replace(self.like, address=int(memory.device_pointer), writable=True)
        else:
            made = empty_beside(self.like, allocation)
        self.workspace.append((made, allocation))
        self.used_bytes += allocation.shape[0]
        strides = row_major_strides(shape, format.dtype.itemsize)
        return replace(made, shape=shape, strides=strides, dtype=format.dtype)

    def repack(self, operand: Operand, format: Format) -> Operand:
        padded = self.allocate(_padded(operand.stored.shape, format), format)
        self.launches += passes.repack(operand.stored, padded)
        return replace(operand, stored=replace(padded, shape=operand.stored.shape))

    def splits(self, tiles: int, steps: int, blocks: int, fewest_steps: int, format: Format) -> int:
        """Into how many parts to cut K, so that about `blocks` have work."""
        affordable = self.room / (math.prod(self.out.shape) * format.dtype.itemsize)
        return (
            1
            if len(self.sides) > 1
            else max(1, int(min(blocks // tiles, steps // fewest_steps, affordable)))
        )

    def in_parts(
        self, splits: int, format: Format, multiply: Callable[["Job", bool], None]
    ) -> None:
        """`multiply(job, is_split)` launches the product."""
        if splits == 1:
            return multiply(self, False)
        parts = self.allocate((splits, *self.out.shape), format)
        multiply(replace(self, stages=(identity,), out=parts), True)
        self.launches += passes.add_parts(parts, self.stages, self.out, self.lanes)

    @property
    def lanes(self) -> int:
        """Enough for one 128-bit store, or for an MX block."""
        return BLOCK if isinstance(self.out, Blocks) else max(8, 16 // self.out.dtype.itemsize)

    def variant(self, formats: tuple[Format, Format], is_split: bool, lanes: int) -> Variant:
        trusts = is_trustworthy(self.stages, self.out.shape, lanes)
        majors = self.a.is_k_major, self.b.is_k_major
        return Variant(formats, majors, len(self.sides) > 1, is_split, lanes, trusts)

    def result_argument(self, lanes: int) -> Any:
        """Regular if it can be. Threads that share an MX block must all get to its shuffles."""
        use = self.out if isinstance(self.out, Blocks) else Use(self.out, lanes, is_written=True)
        is_regular = use.is_regular() and lanes >= self.lanes
        return use.argument("regular" if is_regular else "A")

    def launch(
        self, kernel: Any, blocks: int, threads: int, args: tuple[Any, ...], shared: int = 0
    ) -> None:
        self.launches.append((start(kernel, blocks, threads, args, None, shared), args))
