"""One checked product, while its launches are being added to a plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from typing_ext.core.formats import Format

from ..epilogs.chain import Epilog, identity
from ..epilogs.fusion import Fitted, fitted
from ..memory.sizes import ceil_div, round_up
from ..mx.argument import Blocks
from ..mx.formats import BLOCK
from ..runtime.arrays.array import ALIGNMENT, Array, Shape
from ..runtime.operations.plan import WORKSPACE_ALIGNMENT, Allocator, LaunchPlan
from ..runtime.operations.tiling import Matrices, Use, matrices_of
from . import passes
from .operands import Operand
from .variant import Variant


class Settings(NamedTuple):
    """The options of `matmul` that steer its kernel and workspace."""

    fast_accumulation: bool = False
    memory_limit: int | None = None
    sm_count: int | None = None
    allocator: Allocator | None = None


def _padded(shape: Shape, format: Format) -> Shape:
    return *shape[:-1], round_up(shape[-1], WORKSPACE_ALIGNMENT // format.dtype.itemsize)


def repacked_bytes(operand: Operand, format: Format) -> int:
    return math.prod(_padded(operand.stored.shape, format)) * format.dtype.itemsize


@dataclass
class Job:
    """A checked product, with the plan that its launches go into.

    `sides` holds b, or its two sides of a gate. `stages` are as `finish.finished` takes them.
    """

    plan: LaunchPlan
    a: Operand
    sides: tuple[Operand, ...]
    stages: tuple[Epilog, ...]
    out: Array | Blocks
    settings: Settings

    @property
    def b(self) -> Operand:
        return self.sides[0]

    @property
    def multiprocessors(self) -> int:
        count = self.plan.target.multiprocessors
        return min(count, self.settings.sm_count or count)

    @property
    def room(self) -> float:
        """The bytes of workspace that the product may still take."""
        limit = self.settings.memory_limit
        used = round_up(self.plan.workspace_bytes, WORKSPACE_ALIGNMENT)
        return math.inf if limit is None else max(limit - limit % ALIGNMENT - used, 0)

    @property
    def lanes(self) -> int:
        """The lanes that go through the epilog at once: enough for a 128-bit store or MX block."""
        return BLOCK if isinstance(self.out, Blocks) else max(8, 16 // self.out.dtype.itemsize)

    def tiles(self, rows: int, columns: int) -> Matrices:
        """Return the number of matrices, and of tiles down and across one."""
        count, height, width = matrices_of(self.out.shape)
        return count, ceil_div(height, rows), ceil_div(width * len(self.sides), columns)

    def repack(self, operand: Operand, format: Format) -> Operand:
        """Add a pass that copies the operand into workspace, with aligned rows of that format."""
        padded = self.plan.workspace(_padded(operand.stored.shape, format), format)
        passes.repack(self.plan, operand.stored, padded)
        return replace(operand, stored=replace(padded, shape=operand.stored.shape))

    def split_k(self, parts: int, format: Format, multiply: Callable[["Job", bool], None]) -> None:
        """Call `multiply(job, is_split)` for up to so many parts of K, and then add their sums."""
        affordable = self.room / (math.prod(self.out.shape) * format.dtype.itemsize)
        parts = int(min(parts, affordable))
        if parts < 2 or len(self.sides) > 1:
            return multiply(self, False)
        sums = self.plan.workspace((parts, *self.out.shape), format)
        multiply(replace(self, stages=(identity,), out=sums), True)
        passes.add_parts(self.plan, sums, self.fitted_stages(self.lanes), self.out, self.lanes)

    def variant(self, formats: tuple[Format, Format], is_split: bool, lanes: int) -> Variant:
        majors = self.a.is_k_major, self.b.is_k_major
        return Variant(formats, majors, len(self.sides) > 1, is_split, lanes)

    def fitted_stages(self, lanes: int) -> tuple[Fitted, ...]:
        return tuple(fitted(chain, self.out.shape, lanes) for chain in self.stages)

    def result_argument(self, lanes: int) -> Array | Blocks:
        """Return the result as a kernel's argument, with the regular layout if it can have that.

        With fewer lanes than an MX block it cannot, since threads that share one must all shuffle.
        """
        use = self.out if isinstance(self.out, Blocks) else Use(self.out, lanes, is_written=True)
        return use.argument("regular" if use.is_regular() and lanes >= self.lanes else "A")
