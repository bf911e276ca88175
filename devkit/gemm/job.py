"""One checked product, while its launches are being added to a plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from typing_ext.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format

from ..epilogs.chain import Epilog, identity
from ..epilogs.fusion import Fitted, fitted
from ..memory.sizes import ceil_div, round_up
from ..mx.argument import Blocks
from ..mx.formats import BLOCK
from ..runtime.arrays.array import ALIGNMENT, Array, Shape
from ..runtime.launch.descriptors import obstacle
from ..runtime.operations.plan import WORKSPACE_ALIGNMENT, Allocator, LaunchPlan
from ..runtime.operations.tiling import Matrices, Use, matrices_of
from . import passes
from .decoders import Decoder, PlainWeights, Weights
from .operands import Operand, sums_format, tensor_format
from .pieces import Schedule
from .variant import Variant

_FEWEST_PRODUCTS_WORTH_A_COPY = 1 << 26


class Settings(NamedTuple):
    """The options of `matmul` that steer its kernel and workspace."""

    fast_accumulation: bool = False
    memory_limit: int | None = None
    sm_count: int | None = None
    allocator: Allocator | None = None
    allows_tf32: bool = False


def _padded(shape: Shape, format: Format) -> Shape:
    return *shape[:-1], round_up(shape[-1], WORKSPACE_ALIGNMENT // format.dtype.itemsize)


def repacked_bytes(operand: Operand, format: Format) -> int:
    return math.prod(_padded(operand.stored.shape, format)) * format.dtype.itemsize


@dataclass
class Job:
    """A checked product, with the plan that its launches go into.

    `sides` holds b, or its two sides of a gate. `stages` are as `finish.finished` takes them.
    `ends` are those of the groups, if there are any. A result whose blocks no kernel here can write
    is `quantized` from `out` afterwards.
    """

    plan: LaunchPlan
    a: Operand
    sides: tuple[Operand, ...]
    stages: tuple[Epilog, ...]
    out: Array | Blocks
    settings: Settings
    ends: Array | None = None
    quantized: Blocks | None = None
    depths: Array | None = None

    @property
    def sums(self) -> Format:
        return sums_format(self.a, self.b)

    @property
    def tensor_format(self) -> Format | None:
        """The format in which the usual tensor cores multiply, where float32 stands for TF32."""
        is_tf32 = self.settings.allows_tf32 and self.a.format is self.b.format is FLOAT32
        return FLOAT32 if is_tf32 else tensor_format(self.a, self.b)

    @property
    def is_fp8(self) -> bool:
        """Say if Hopper's tensor cores take both operands as the 8-bit floats that they are."""
        are_bytes = (
            x.format and x.format.is_float and x.format.bits == 8 for x in (self.a, self.b)
        )
        return all(are_bytes) or self.scales_sums

    @property
    def scales_sums(self) -> bool:
        """Say if both are block FP8 along K, and a scale of b serves a whole step of a tile."""
        return all(
            x.scheme and x.scheme.block and x.is_k_major and not obstacle(x.codes)
            for x in (self.a, *self.sides)
        ) and bool(self.b.scheme and self.b.scheme.rows > 1)

    @property
    def promotes(self) -> bool:
        return self.scales_sums or (self.is_fp8 and not self.settings.fast_accumulation)

    @property
    def decoder(self) -> Decoder | None:
        if self.b.element and self.tensor_format:
            return Decoder(
                self.b.element,
                min(x.scale_lanes for x in self.sides),
                self.tensor_format,
                self.b.scheme,
            )
        return None

    @property
    def weights(self) -> Weights | None:
        """How the swapped kernel takes b, if it can."""
        is_plain = self.b.is_k_major and self.b.format in (FLOAT16, BFLOAT16)
        if is_plain and self.tensor_format and self.tensor_format is self.b.format:
            return PlainWeights(self.tensor_format)
        return self.decoder

    @property
    def group_rows(self) -> int:
        """The rows that share a matrix of b, on average."""
        return ceil_div(self.a.lines, self.ends.size or 1) if self.ends else self.a.lines

    @property
    def has_work(self) -> bool:
        return all(self.out.shape) and (self.ends is None or self.ends.size > 0)

    @property
    def may_split(self) -> bool:
        """Say if a second kernel can add parts of K, for which it would lack a side or a group."""
        return len(self.sides) == 1 and not (self.ends or self.depths)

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
        """Return the number of matrices, and of tiles down and across one, at most."""
        count, height, width = matrices_of(self.out.shape)
        down = min(height, ceil_div(height, rows) + (self.ends.size - 1 if self.ends else 0))
        return count, down, ceil_div(width * len(self.sides), columns)

    @property
    def is_worth_a_copy(self) -> bool:
        return math.prod(self.out.shape) * self.a.depth >= _FEWEST_PRODUCTS_WORTH_A_COPY

    def repack(self, operand: Operand, format: Format, pads: bool = False) -> Operand:
        """Add a pass that copies the operand into workspace, with aligned rows of that format.

        If it `pads`, the rows go on with zeros to a whole chunk of 16 bytes.
        """
        shape, lanes = operand.stored.shape, max(1, ALIGNMENT // format.dtype.itemsize)
        padded = self.plan.workspace(_padded(shape, format), format)
        if pads and shape[-1] % lanes:
            self.plan.zero(padded)
            shape = *shape[:-1], round_up(shape[-1], lanes)
        passes.repack(self.plan, operand.stored, padded)
        return replace(operand, stored=replace(padded, shape=shape))

    def fixed_parts(self) -> int | None:
        """Return the parts of K that the caller asked for, in place of a balanced split."""
        return None

    def split_k(self, parts: int, format: Format, multiply: Callable[["Job", bool], None]) -> None:
        """Call `multiply(job, is_split)` for up to so many parts of K, and then add their sums."""
        affordable = self.room / (math.prod(self.out.shape) * format.dtype.itemsize)
        parts = int(min(parts, affordable))
        if parts < 2 or not self.may_split:
            return multiply(self, False)
        sums = self.plan.workspace((parts, *self.out.shape), format)
        multiply(replace(self, stages=(identity,), out=sums), True)
        passes.add_parts(self.plan, sums, self.fitted_stages(self.lanes), self.out, self.lanes)

    def variant(self, formats: tuple[Format, Format], is_split: bool, lanes: int) -> Variant:
        majors = self.a.is_k_major, self.b.is_k_major
        return Variant(
            formats,
            majors,
            len(self.sides) > 1,
            is_split,
            lanes,
            self.sums,
            bool(self.ends),
            bool(self.depths),
        )

    def schedule(self, rows: int, columns: int, steps: int) -> Schedule:
        """Return the schedule in which no tile is cut."""
        count, down, across = self.tiles(rows, columns)
        return Schedule(count * down * across, down, across, steps)

    @property
    def ends_argument(self) -> Array | tuple[()]:
        ends = self.ends or self.depths
        return Use(ends, 1).argument("A") if ends else ()

    def fitted_stages(self, lanes: int) -> tuple[Fitted, ...]:
        return tuple(fitted(chain, self.out.shape, lanes) for chain in self.stages)

    def result_argument(self, lanes: int) -> Array | Blocks:
        """Return the result as a kernel's argument, with the regular layout if it can have that.

        With fewer lanes than an MX block it cannot, since threads that share one must all shuffle.
        """
        use = self.out if isinstance(self.out, Blocks) else Use(self.out, lanes, is_written=True)
        return use.argument("regular" if use.is_regular() and lanes >= self.lanes else "A")
