"""One config for each of the matmul kernels: its tile, and whatever else a caller may choose."""

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.formats import Format
from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ..runtime.device.geometry import MAX_SHARED_BYTES
from ..tile.barriers import BARRIER_BYTES
from ..tile.pipelines import STAGE_BYTES
from .decoders import Decoder, PlainWeights, Weights
from .writers import SCRATCH_BYTES, scratch_bytes

WARPGROUP, _MOST_STAGES, _LINES_A_STAGE = 128, 8, 256


@dataclass(frozen=True)
class HopperConfig:
    """The config of the kernel that uses TMA and wgmma.

    The last `deferred` chunks of a tile are written while the next tile is multiplied. With
    `promotes`, each step's FP8 products, which the tensor cores add in about 14 bits, go into
    float32 sums, times block FP8's scales if it `is_scaled`.
    A's tile comes in so many `boxes`.
    """

    rows: int
    columns: int
    cluster: int
    deferred: int = 2
    promotes: bool = False
    is_scaled: bool = False
    boxes: int = 1

    @property
    def warps(self) -> int:
        return self.rows // 16

    @property
    def threads(self) -> int:
        return 32 * self.warps + WARPGROUP

    @property
    def stages(self) -> int:
        room = MAX_SHARED_BYTES - self.warps * SCRATCH_BYTES - _MOST_STAGES * STAGE_BYTES
        return min(_MOST_STAGES, room // ((self.rows + self.columns) * PANEL_BYTES))

    @property
    def scratch_offset(self) -> int:
        return self.stages * (self.rows + self.columns) * PANEL_BYTES

    @property
    def pipeline_offset(self) -> int:
        return self.scratch_offset + self.warps * SCRATCH_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.pipeline_offset + self.stages * STAGE_BYTES

    def parts_of_b(self, is_gated: bool) -> int:
        """Return in how many loads B's tile comes: one for each side, or for each block."""
        return 2 if is_gated else self.cluster


class SwappedMemory(NamedTuple):
    """The stages of the swapped kernel's pipelines, and where all after the tiles of A lies."""

    a_stages: int
    raw_stages: int
    raw: int
    factors: int
    scratch: int
    a_ring: int
    raw_ring: int
    meetings: int
    end: int


@dataclass(frozen=True)
class SwappedConfig:
    """The config of the kernel for the transposed product. A warpgroup takes 64 `columns`."""

    rows: int
    columns: int = 128
    cluster: ClassVar[int] = 1

    @property
    def warps(self) -> int:
        return self.columns // 16

    @property
    def threads(self) -> int:
        return 32 * self.warps + WARPGROUP

    def span(self, decoder: Weights) -> int:
        """Return the steps that a stage of A holds. With few rows, waiting for each would tell."""
        spans = (n for n in (4, 2) if n <= decoder.steps and n * self.rows <= _LINES_A_STAGE)
        return next(spans, 1)

    @functools.cache  # noqa: B019  (Configs are few, and live as long as their kernels.)
    def memory(self, decoder: Weights) -> SwappedMemory:
        """Return the layout in which the two pipelines reach furthest along K."""

        def layout(a_stages: int, raw_stages: int) -> SwappedMemory:
            sizes = (
                a_stages * self.span(decoder) * self.rows * PANEL_BYTES,
                raw_stages * self.columns * PANEL_BYTES,
                raw_stages * self.columns * decoder.factor_bytes,
                self.warps // 4 * min(self.rows // 16, 4) * SCRATCH_BYTES,
                a_stages * STAGE_BYTES,
                raw_stages * STAGE_BYTES,
                self.warps // 4 * BARRIER_BYTES,
            )
            return SwappedMemory(a_stages, raw_stages, *itertools.accumulate(sizes))

        layouts = (
            layout(a_stages, raw_stages)
            for raw_stages in range(2, _MOST_STAGES * 128 // self.columns + 1)
            for a_stages in range(2, raw_stages * decoder.steps // self.span(decoder) + 1)
            if a_stages == raw_stages or not isinstance(decoder, PlainWeights)
        )
        return max((m for m in layouts if m.end <= MAX_SHARED_BYTES), key=lambda m: m[:2])


@dataclass(frozen=True)
class SkinnyConfig:
    """The config of the kernel for a few rows.

    A block's `warps` take turns along K, and each copies B `stages` turns ahead.
    """

    warps: int
    stages: int = 2
    rows: ClassVar[int] = 16
    columns: ClassVar[int] = 64

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def fewest_steps(self) -> int:
        return self.warps

    @property
    def shared_bytes(self) -> int:
        return self.threads * self.stages * self.columns // 8 * WIDEST_ACCESS


@dataclass(frozen=True)
class WarpsConfig:
    """The config of the mma.sync kernel. A warp sums `warp_rows` of 64 columns."""

    rows: int = 128
    columns: int = 128
    warp_rows: int = 64
    stages: int = 3
    fewest_steps: ClassVar[int] = 8  # No part of K is shorter than this.

    @property
    def copies_last(self) -> bool:
        """Say if there are stages enough to start a step's copies amid its last products."""
        return self.stages > 2

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // 64)

    @property
    def resident(self) -> int:
        """The blocks that a multiprocessor's registers must hold."""
        return (256 if self.warp_rows > 32 else 512) // self.threads

    def shared_bytes(self, steps: int, sums: Format, decoder: Decoder | None) -> int:
        count = self.stages if self.copies_last else min(self.stages, steps)
        stages = count * (self.rows + self.columns) * PANEL_BYTES
        if decoder:
            stages = self.stages * self.rows * PANEL_BYTES
            stages += 2 * self.columns * (PANEL_BYTES + decoder.factor_bytes)
        return max(stages, self.threads // 32 * scratch_bytes(sums))


@dataclass(frozen=True)
class DoublesConfig(WarpsConfig):
    """The config of the same kernel on the float64 tensor cores, which float32 takes too."""

    @property
    def resident(self) -> int:
        return 256 // self.threads


@dataclass(frozen=True)
class ThinConfig:
    """The config of the kernel for a wide type's matrix by at most `rows` vectors."""

    rows: int
    columns: ClassVar[int] = 128


@dataclass(frozen=True)
class PlainConfig:
    """The config of the kernel that uses fused multiply-adds and no tensor cores."""

    rows: int
    columns: ClassVar[int] = 128
    depth: ClassVar[int] = 8
    threads: ClassVar[int] = 256
    lanes: ClassVar[int] = 4
    shared_bytes: ClassVar[int] = 0
    fewest_steps: int = 16

    @classmethod
    def for_sums(cls, format: Format) -> "PlainConfig":
        """Return the config in which a thread's sums take 64 registers."""
        return cls(512 // format.dtype.itemsize)


Config = HopperConfig | SwappedConfig | SkinnyConfig | WarpsConfig | ThinConfig | PlainConfig
