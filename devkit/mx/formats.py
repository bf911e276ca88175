"""The table of block-scaled formats, with their elements and options."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import ml_dtypes
import numpy as np

from typing_ext.core.formats import E4M3, FLOAT32, UINT8, Format, format_of_dtype

from ..runtime.arrays import checks
from ..runtime.arrays.tensors import is_tracing

BLOCK = 32
FormatName = Literal["e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "nvfp4"]
BlockShape = tuple[int, int]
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
class Scheme:
    """A block-scaled format. A block is `length` elements along the blocked axis, of `rows` rows.

    A `scale` of uint8 is MX's power of two. With `has_tensor_scale`, a float32 scales the scales.
    """

    format: str
    element: Element
    rows: int = 1
    length: int = BLOCK
    scale: Format = UINT8
    has_tensor_scale: bool = False

    @property
    def is_mx(self) -> bool:
        return self.scale is UINT8

    @property
    def block(self) -> BlockShape | None:
        """The `block=` that picks this scheme, unless its format's name is enough."""
        return (self.rows, self.length) if self.scale is FLOAT32 else None

    @property
    def held_scale(self) -> Format:
        """The format in which kernels get the scales."""
        return FLOAT32 if self.scale is FLOAT32 else UINT8

    def scale_in(self, kind: str) -> Format:
        """Return the format of the scales in an array of that kind."""
        return self.scale if kind in ("numpy", "torch") else self.held_scale

    def __str__(self) -> str:
        return self.format + f"_{self.rows}x{self.length}" * bool(self.block)


SCHEMES = [
    *(Scheme(name, element) for name, element in ELEMENTS.items()),
    Scheme("nvfp4", ELEMENTS["e2m1"], 1, 16, E4M3, has_tensor_scale=True),
    *(Scheme(f, ELEMENTS[f], rows, 128, FLOAT32) for f in ("e4m3", "e5m2") for rows in (1, 128)),
]


def block_shape(block: object) -> BlockShape | None:
    """Return `block` as a tuple of two Python integers, or None."""
    try:
        rows, length = (0, 0) if block is None else map(operator.index, block)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise ValueError(f"block must be two integers, such as (1, 128), not {block!r}") from None
    return None if block is None else (rows, length)


def scheme_of(format: str, block: BlockShape | None = None, layout: str = "rows") -> Scheme:
    """Return a row of the table, and check that its scales can have the layout."""
    checks.require_choice("format", format, get_args(FormatName))
    checks.require_choice("layout", layout, LAYOUTS)
    known = {(scheme.rows, scheme.length): scheme for scheme in SCHEMES if scheme.format == format}
    if (scheme := known.get(block or next(iter(known)))) is None:
        raise ValueError(f"block must be {' or '.join(map(str, known))} for {format}, not {block}")
    if layout == "tiled" and scheme.block:
        raise ValueError(f"blocks of {block} have float32 scales, whose layout is always 'rows'")
    return scheme


@dataclass(frozen=True)
class DType:
    """A `dtype=` that asks a row operation or a product for an `MXArray`.

    Args:
        format: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1" or "nvfp4".
        rounding: "rceil" or "floor", which say how MX finds a power of two.
        layout: "rows" or "tiled".
        block: (1, 128) or (128, 128) gives FP8 a float32 scale for each such block.

    Raises:
        ValueError: An option is unknown, or does not go with the others.

    Example:
        q = dk.rms_norm(x, dtype=dk.mx.DType("e4m3", layout="tiled"))
    """

    format: FormatName = "e4m3"
    rounding: RoundingName = "rceil"
    layout: LayoutName = "rows"
    block: BlockShape | None = None

    def __post_init__(self) -> None:
        if is_tracing():  # The compiled call makes the checks.
            return
        scheme = scheme_of(self.format, block_shape(self.block), self.layout)
        vars(self)["block"] = scheme.block
        checks.require_choice("rounding", self.rounding, ROUNDINGS)
        if not (scheme.is_mx or self.rounding == "rceil"):
            raise ValueError(f"rounding is {self.rounding!r}, which only the MX formats have")

    @property
    def _scheme(self) -> Scheme:
        return scheme_of(self.format, self.block)


class Fields(NamedTuple):
    """What an `MXArray` has beside its arrays. `axis` counts from the end."""

    format: FormatName
    layout: LayoutName
    axis: int
    length: int
    block: BlockShape | None = None
