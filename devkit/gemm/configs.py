"""One config for each of the matmul kernels: its tile, and whatever else a caller may choose."""

from dataclasses import dataclass
from typing import ClassVar

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.formats import Format
from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ..runtime.device.geometry import MAX_SHARED_BYTES
from ..tile.pipelines import STAGE_BYTES
from .writers import SCRATCH_BYTES

WARPGROUP, _MOST_STAGES = 128, 8


@dataclass(frozen=True)
class HopperConfig:
    """The config of the kernel that uses TMA and wgmma.

    The last `deferred` chunks of a tile are written while the next tile is multiplied. With
    `promotes`, each step's FP8 products, which the tensor cores add in about 14 bits, go into
    float32 sums.
    """

    rows: int
    columns: int
    cluster: int
    deferred: int = 2
    promotes: bool = False
    fewest_steps: ClassVar[int] = 8  # No part of K is shorter than this.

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
    """The config of the mma.sync kernel, whose two stages take all of Turing's shared memory."""

    rows: ClassVar[int] = 128
    columns: ClassVar[int] = 128
    depth: ClassVar[int] = 64
    threads: ClassVar[int] = 128
    shared_bytes: ClassVar[int] = 2 * (rows + columns) * depth * 2
    fewest_steps: int = 8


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


Config = HopperConfig | SkinnyConfig | WarpsConfig | PlainConfig
