"""The element formats and options of MX."""

import math

from typing_ext.formats import E4M3, E5M2, Format

BLOCK = 32
ELEMENTS = {"e4m3": E4M3, "e5m2": E5M2}
ROUNDINGS = ("rceil", "floor")
LAYOUTS = ("rows", "tiled")


def largest_exponent(element: Format) -> int:
    return math.floor(math.log2(element.limits.max))
