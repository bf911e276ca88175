"""`MXArray`: elements with their scales."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.access import load, store
from typing_ext.errors import DTypeError
from typing_ext.formats import FLOAT32
from typing_ext.position import grid_index

from ..runtime import arrays, checks
from ..runtime.tiling import Use, cover, is_inside, locate
from .addressing import SCALE_INDEX
from .formats import ELEMENTS, LAYOUTS
from .layout import scales_shape
from .scales import decode_scale

_LANES = 4  # one 128-bit store


@functools.cache
def _kernel(layout: str) -> Any:
    scale_index = SCALE_INDEX[layout]

    @cuda.jit
    def dequantize(data: Any, out: Any, scales: Any, plan: Any) -> None:
        place = locate(data, plan, _LANES)
        if is_inside(data, plan, *place):
            index = grid_index(data.shape, *place)
            scale = decode_scale(scales[scale_index(data, plan, index, place)])
            store(out, index, load(data, index, _LANES).astype(np.float32) * scale)

    return dequantize


@dataclass(frozen=True, eq=False)
class MXArray:
    """An array in an MX format, blocked along its last axis.

    `data` holds the elements, as FP8 or as their uint8 codes; `scales` holds a byte a block.
    """

    data: Any
    scales: Any
    format: str = "e4m3"
    layout: str = "rows"

    def __post_init__(self) -> None:
        checks.require_choice("format", self.format, ELEMENTS)
        checks.require_choice("layout", self.layout, LAYOUTS)
        self._checked_arrays()

    @classmethod
    def _of_checked(cls, **fields: Any) -> "MXArray":
        """Checking again would cost a repeated `quantize` half of its time on the host."""
        made = object.__new__(cls)
        vars(made).update(fields)
        return made

    def _checked_arrays(self) -> tuple[arrays.Array, arrays.Array]:
        data, scales = arrays.require("data", self.data), arrays.require("scales", self.scales)
        element = ELEMENTS[self.format].dtype
        if data.dtype not in (element, np.uint8):
            raise DTypeError(f"data has dtype {data.dtype}; {self.format} needs {element} or uint8")
        if scales.dtype != np.uint8:
            raise DTypeError(f"scales has dtype {scales.dtype}, and must be uint8")
        if not data.shape:
            raise ValueError("data must have at least one axis")
        if scales.shape != (expected := scales_shape(data.shape, self.layout)):
            raise ValueError(
                f"scales has shape {scales.shape}; for data of shape {data.shape}, "
                f"layout {self.layout!r} needs {expected}"
            )
        checks.require_usable_together([("data", data), ("scales", scales)])
        return replace(data, dtype=element), scales

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def dequantize(self) -> Any:
        """The values, as a float32 array of the same kind as `data`."""
        data, scales = self._checked_arrays()
        out = arrays.empty_beside(data, data.shape, FLOAT32)
        uses = Use(data, _LANES), Use(out, _LANES, is_written=True), Use(scales, 1)
        cover(_kernel(self.layout), uses)
        return out.owner
