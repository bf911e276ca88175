"""The public device functions as their callers see them, for editors and `help`.

A device function is defined by a rule, whose own annotations are those of Numba's types.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar, cast

from .hints import DeviceArray, DeviceMXArray, Position, Vector

Function = TypeVar("Function", bound=Callable[..., object])
Number = complex | SupportsFloat | SupportsIndex
Lanes = Vector | Number  # A scalar counts for every lane.
Place = SupportsIndex | Vector | Position | tuple[SupportsIndex | Vector, ...]
Mask = Vector | bool
Mode = Literal["constant", "edge", "wrap", "reflect", "symmetric"]
Memory = DeviceArray | DeviceMXArray
Result = Any  # The type of a result follows from those of the arguments when a kernel compiles.


def called_as(signature: Function) -> Callable[[Callable[..., object]], Function]:
    """Decorate a device function, so that it shows this signature and keeps its docstring."""

    def decorate(function: Callable[..., object]) -> Function:
        vars(function)["__signature__"] = inspect.signature(signature)
        return cast(Function, function)

    return decorate


def load(
    array: Memory,
    index: Place,
    lanes: int | None = None,
    fill: Number = 0,
    mode: Mode | None = None,
    mask: Mask | None = None,
) -> Result: ...
def store(array: Memory, index: Place, v: Lanes, mask: Mask | None = None) -> None: ...
def atomic_add(array: DeviceArray, index: Place, v: Lanes, mask: Mask | None = None) -> Result: ...
def bitcast(x: Lanes, dtype: object) -> Result: ...
def concat(*pieces: Lanes) -> Result: ...
def map_lanes(function: Callable[..., object], *operands: object) -> Result: ...
def fma(a: Lanes, b: Lanes, c: Lanes) -> Result: ...
def where(mask: Mask, a: Lanes, b: Lanes) -> Result: ...
def shuffle(value: object, lane: SupportsIndex, mask: int = 0xFFFFFFFF) -> Result: ...
def unroll(*bounds: int) -> Result: ...
def pointwise(x: Lanes) -> Result: ...
def random(seed: SupportsIndex, index: Place, lanes: int | None = None) -> Result: ...
def philox(counter: Vector, key: Vector) -> Result: ...
