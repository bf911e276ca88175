"""The element formats and options of MX."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import ml_dtypes
import numpy as np

from typing_ext.core.formats import UINT8, Format, format_of_dtype

from ..runtime.arrays import checks

BLOCK = 32
FormatName = Literal["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]
RoundingName = Literal["rceil", "floor", "stochastic"]
LayoutName = Literal["rows", "tiled"]
ROUNDINGS, LAYOUTS = get_args(RoundingName), get_args(LayoutName)
SCALE_DTYPE = np.dtype(ml_dtypes.float8_e8m0fnu)
# An array that devkit hands back. It is NumPy's, Numba's, CuPy's or torch's, as the input was.
LibraryArray: TypeAlias = Any


@dataclass(frozen=True)
class Element:
    """An element format. Those under 8 bits are no lane types, and travel as codes in bytes."""

    name: str
    dtype: np.dtype[Any]

    @cached_property
    def limits(self) -> "np.finfo[np.floating]":
        return ml_dtypes.finfo(self.dtype)

    @cached_property
    def is_coded(self) -> bool:
        return bool(self.limits.bits < 8)

    @cached_property
    def stored(self) -> Format:
        return UINT8 if self.is_coded else format_of_dtype(self.dtype)

    def stored_in(self, kind: str) -> Format:
        """Return the format in an array of that kind. Numba's and CuPy's hold FP8 as codes too."""
        return self.stored if kind in ("numpy", "torch") else UINT8

    @cached_property
    def packing(self) -> int:
        """The number of elements in one item of `stored`, which has the first in its low bits."""
        return 2 if self.limits.bits == 4 else 1

    @cached_property
    def largest_exponent(self) -> int:
        return math.floor(math.log2(self.limits.max))


_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
ELEMENTS = {name: Element(name, np.dtype(dtype)) for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class DType:
    """A `dtype=` that asks a row operation or a product for an `MXArray`.

    Args:
        format: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1".
        rounding: "rceil" or "floor".
        layout: "rows" or "tiled".

    Raises:
        ValueError: An option is unknown.

    Example:
        q = dk.rms_norm(x, dtype=dk.mx.DType("e4m3", layout="tiled"))
    """

    format: FormatName = "e4m3"
    rounding: RoundingName = "rceil"
    layout: LayoutName = "rows"

    def __post_init__(self) -> None:
        checks.require_choice("format", self.format, ELEMENTS)
        checks.require_choice("rounding", self.rounding, ROUNDINGS)
        checks.require_choice("layout", self.layout, LAYOUTS)


class Fields(NamedTuple):
    """What an `MXArray` has beside its two arrays. `axis` counts from the end."""

    format: FormatName
    layout: LayoutName
    axis: int
    length: int
