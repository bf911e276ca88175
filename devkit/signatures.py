"""This package's device functions as their callers see them, for `called_as`."""

from typing import Literal, SupportsIndex

from numpy.typing import DTypeLike

from typing_ext.core.hints import Combiner, DeviceArray, DeviceMXArray, Index, Position, Vector
from typing_ext.core.signatures import Lanes, Mask, Mode, Number, Place, Result

Operation = Combiner[Result]


def warp_reduce(value: object, operation: Operation, width: int = 32) -> Result: ...
def warp_scan(
    value: object, operation: Operation, initial: object = None, width: int = 32
) -> Result: ...
def block_scan(value: object, operation: Operation, initial: object = None) -> Result: ...
def grid_reduce(value: object, operation: Operation, workspace: DeviceArray) -> Result: ...
def grid_scan(
    value: object,
    operation: Operation,
    workspace: DeviceArray,
    initial: object = None,
    block: int | None = None,
) -> Result: ...
def block_sort(
    keys: Lanes,
    size: int,
    values: Lanes | tuple[Lanes, ...] | None = None,
    descending: bool = False,
) -> Result: ...
def block_fft(
    v: Vector,
    size: int,
    inverse: bool = False,
    transforms: int = 1,
    layout: Literal["blocked", "striped"] = "blocked",
) -> Result: ...
def welford(x: Lanes, mask: Mask = True) -> Result: ...
def convert(
    v: Lanes,
    dtype: DTypeLike,
    rounding: Literal["nearest", "zero", "stochastic"] = "nearest",
    saturate: bool | None = None,
    seed: SupportsIndex | None = None,
    index: Place | None = None,
) -> Result: ...
def cross(a: Vector, b: Vector) -> Result: ...
def norm(v: Vector) -> Result: ...
def load_tile(
    tile: DeviceArray,
    array: DeviceArray,
    corner: int | Index,
    halo: int | Index = 0,
    mode: Mode | None = None,
    fill: Number = 0,
) -> None: ...
def reduce_into(
    array: DeviceArray,
    at: Position,
    v: Vector,
    operation: Literal["sum", "max", "min"] = "sum",
    axis: int | None = None,
) -> None: ...
def block_amax(v: Vector, spacing: int = 1) -> Result: ...
def encode_scale(amax: Number, format: str = "e4m3", rounding: str = "rceil") -> Result: ...
def quantize_block(
    v: Vector,
    format: str = "e4m3",
    rounding: str = "rceil",
    spacing: int = 1,
    seed: SupportsIndex | None = None,
    index: Place | None = None,
) -> Result: ...
def dequantize_block(
    elements: Vector, byte: Lanes, format: str | None = None, dtype: DTypeLike | None = None
) -> Result: ...
def mx_load(
    q: DeviceMXArray, index: Place, lanes: int, dtype: DTypeLike | None = None
) -> Result: ...
def mx_store(
    q: DeviceMXArray,
    index: Place,
    v: Vector,
    rounding: str | None = None,
    spacing: int = 1,
    seed: SupportsIndex | None = None,
) -> None: ...
