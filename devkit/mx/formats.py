"""The element formats and options of MX."""

import math
from collections.abc import Collection
from typing import Any

from typing_ext.errors import refuse
from typing_ext.formats import E4M3, E5M2, Format
from typing_ext.types import constant

from ..runtime.checks import require_choice

BLOCK = 32
ELEMENTS = {"e4m3": E4M3, "e5m2": E5M2}
ROUNDINGS = ("rceil", "floor")
LAYOUTS = ("rows", "tiled")


def largest_exponent(element: Format) -> int:
    return math.floor(math.log2(element.limits.max))


def option(name: str, numba_type: Any, choices: Collection[str]) -> str:
    """The value of a device function's string argument."""
    value = constant(name, numba_type)
    try:
        require_choice(name, value, choices)
    except ValueError as error:
        raise refuse(str(error)) from None
    return str(value)
