"""FP8 with one scale for the whole array."""

import functools
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.access import load, store
from typing_ext.classes import vector
from typing_ext.errors import DTypeError
from typing_ext.formats import FLOAT32, UINT8
from typing_ext.functions import FUNCTIONS
from typing_ext.masks import where
from typing_ext.position import grid_index
from typing_ext.rearrange import bitcast
from typing_ext.regular import edges_of

from ..epilogs.apply import apply
from ..epilogs.chain import epilog, identity, optional_epilog
from ..epilogs.fusion import check_fusion
from ..reduce.block import block_reduce
from ..reduce.warp import thread_rank
from ..runtime import arrays, checks
from ..runtime.results import Allocation, empty_beside, fill_bytes
from ..runtime.tiling import Use, cover, is_inside, locate, matrices_of, runs_of
from .formats import ELEMENTS

_FORMATS = [name for name, element in ELEMENTS.items() if not element.is_coded]
_LANES = 32
isfinite = FUNCTIONS["isfinite"]
_VALUES = vector(np.float32, _LANES)
_SMALLEST, _NAN = np.finfo(np.float32).smallest_normal, np.float32("nan")


@epilog
def _times_first(v: Any, at: Any, scale: Any) -> Any:
    return v * scale[0]


@dataclass(frozen=True, eq=False)
class FP8Array:
    """The values are `data` times `scale`. It and `amax` are arrays of one float32."""

    data: Any
    scale: Any
    amax: Any
    format: str

    def dequantize(self, dtype: Any = np.float32) -> Any:
        data = replace(arrays.require("data", self.data), dtype=ELEMENTS[self.format].dtype)
        return apply(data, _times_first(self.scale), dtype=dtype)


@functools.cache
def _kernel(measures: bool, writes: bool) -> Any:
    @cuda.jit
    def per_tensor(x: Any, epilog: Any, data: Any, scale: Any, amax: Any, plan: Any) -> None:
        place, v = locate(x, plan, _LANES), _VALUES(0)
        if is_inside(x, plan, *place):
            index = grid_index(x.shape, *place)
            v = _VALUES(epilog(load(x, index, _LANES), index, edges_of(x)))
            if writes:
                store(data, index, v / scale[0])
        if measures:  # Magnitudes order as their bits do, with NaN on top.
            bits = block_reduce(bitcast(abs(v).max(), np.int32), max)
            if thread_rank() == 0:
                cuda.atomic.max(amax, 0, bits)

    return per_tensor


@epilog
def _scale_for(v: Any, at: Any, largest: Any) -> Any:
    return where(isfinite(v), where(v == 0, 1.0, max(v / largest, _SMALLEST)), _NAN)


@epilog
def _filled(v: Any, at: Any, value: Any) -> Any:
    return v.dtype(value)


def quantize_per_tensor(
    x: Any, format: str = "e4m3", scale: Any = None, epilog: Any = None
) -> FP8Array:
    """`x`, after `epilog`, divided by one scale and rounded to FP8, with the amax before that.

    `scale` is a number or an array of one float32, and takes one pass. Without it, a first pass
    finds the amax, and the scale maps that to the largest element.
    """
    checks.require_choice("format", format, _FORMATS)
    element, stages, source = ELEMENTS[format], optional_epilog(epilog), arrays.require("x", x)
    read = {"x": source}
    if isinstance(scale, numbers.Real):
        if not _SMALLEST <= float(scale) <= float(FLOAT32.limits.max):
            raise ValueError(f"scale must be a positive, normal float32, not {scale}")
    elif scale is not None:
        read["scale"] = given = arrays.require("scale", scale)
        if given.dtype != np.float32 or given.size != 1:
            raise ValueError(f"scale must hold one float32, not {given.size} of {given.dtype}")
    if not (computed := check_fusion(stages, _LANES, read, {})).is_float:
        raise DTypeError(f"x must hold floats, and its values are {computed}")

    stored = element.stored if source.kind in ("numpy", "torch") else UINT8
    data = replace(empty_beside(source, Allocation(source.shape, stored)), dtype=element.dtype)
    amax = empty_beside(source, Allocation((1,), FLOAT32))
    fill_bytes(amax, 0)
    if scale is None and stages._stages:  # A stage may see each element only once.
        source, stages = arrays.require("", apply(x, stages, dtype=np.float32)), identity

    def run(factor: Any, measures: bool, writes: bool) -> None:
        outputs = Use(data, _LANES, is_written=writes), Use(arrays.require("", factor), 1)
        bits = Use(replace(amax, dtype=np.dtype(np.int32)), 1, is_written=True)
        threads = runs_of(matrices_of(source.shape), _LANES)
        cover(_kernel(measures, writes), (Use(source, _LANES), stages, *outputs, bits), threads)

    if scale is None:
        run(amax, measures=True, writes=False)
        factor = apply(amax, _scale_for(float(element.limits.max)))
    elif "scale" in read:  # A copy, since the caller's will change with the next step.
        factor = apply(replace(read["scale"], shape=(1,), strides=(4,)), identity)
    else:
        factor = apply(amax, _filled(float(scale)))
    run(factor, measures=scale is not None, writes=True)
    return FP8Array(data.owner, factor, amax.owner, format)
