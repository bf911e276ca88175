"""FP8 with one scale for the whole array."""

import functools
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.codegen.define import specialised
from typing_ext.compat import types
from typing_ext.core.formats import FLOAT32
from typing_ext.memory.access import load, store
from typing_ext.memory.position import grid_index
from typing_ext.memory.regular import edges_of
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.rearrange import bitcast

from ..epilogs.apply import apply
from ..epilogs.chain import epilog, identity, optional_epilog
from ..epilogs.fusion import check_fusion
from ..reduce.block import block_reduce
from ..reduce.warp import thread_rank
from ..runtime import arrays, checks
from ..runtime.replay import Outcome, produce
from ..runtime.results import Allocation, empty_beside
from ..runtime.tiling import Use, cover, is_inside, locate, matrices_of, runs_of
from .formats import ELEMENTS
from .quantize import require_floats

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


@specialised
def _scale(given: Any, number: Any, amax: Any, largest: Any) -> Any:
    """The array's, or the number if that is not 0, or the one that maps amax to `largest`."""
    if isinstance(given, types.Array):
        return lambda given: given[0]

    def from_numbers(number: Any, amax: Any, largest: Any) -> Any:
        if number:
            return number
        top = bitcast(amax[0], np.float32)
        if not isfinite(top):
            return _NAN
        return max(top / largest, _SMALLEST) if top else np.float32(1)

    return from_numbers


@functools.cache
def _kernel(format: str, measures: bool, writes: bool) -> Any:
    largest = np.float32(ELEMENTS[format].limits.max)

    @cuda.jit
    def per_tensor(
        x: Any, given: Any, epilog: Any, number: Any, data: Any, scale: Any, amax: Any, plan: Any
    ) -> None:
        matrix, row, column = place = locate(x, plan, _LANES)
        index, v = grid_index(x.shape, *place), _VALUES(0)
        has_values = is_inside(x, plan, *place)
        if has_values:
            v = _VALUES(epilog(load(x, index, _LANES), index, edges_of(x)))
        if writes:
            divisor = _scale(given, number, amax, largest)
            if has_values:
                store(data, index, v / divisor)
            if matrix | row | column == 0:
                scale[0] = divisor
        if measures:  # Magnitudes order as their bits do, with NaN on top.
            bits = block_reduce(bitcast(abs(v).max(), np.int32), max)
            if thread_rank() == 0:
                cuda.atomic.max(amax, 0, bits)

    return per_tensor


def _quantize(x: Any, scale: Any, stages: Any, number: Any, format: str, is_given: bool) -> Outcome:
    element, source = ELEMENTS[format], arrays.require("x", x)
    read, given = {"x": source}, []
    if scale is not None:
        read["scale"] = array = arrays.require("scale", scale)
        if array.dtype != np.float32 or array.size != 1:
            raise ValueError(f"scale must hold one float32, not {array.size} of {array.dtype}")
        given = [Use(replace(array, shape=(1,), strides=(4,)), 1)]
    require_floats(check_fusion(stages, _LANES, read, {}))
    allocations = [
        Allocation(source.shape, element.stored_in(source.kind)),
        *[Allocation((1,), FLOAT32, is_zeroed=z) for z in (False, True)],
    ]
    data, divisor, amax = made = [empty_beside(source, allocation) for allocation in allocations]
    data.dtype, amax.dtype = element.dtype, np.dtype(np.int32)
    outputs = Use(data, _LANES, True), Use(divisor, 1, True), Use(amax, 1, True)
    args = Use(source, _LANES), given[0] if given else (), stages, number, *outputs
    count, rows, runs = runs_of(matrices_of(source.shape), _LANES)
    threads = (count, rows, runs) if source.size else (1, 1, 1)  # One must write the scale.
    launches = [] if is_given else cover(_kernel(format, True, False), args, threads)
    launches += cover(_kernel(format, is_given, True), args, threads)
    return Outcome(source, list(zip(made, allocations, strict=True)), launches)


def quantize_per_tensor(
    x: Any, format: str = "e4m3", scale: Any = None, epilog: Any = None
) -> FP8Array:
    """`x`, after `epilog`, divided by one scale and rounded to FP8, with the amax before that.

    `scale` is a number or an array of one float32, and takes one pass. Without it, a first pass
    finds the amax, and the scale maps that to the largest element.
    """
    checks.require_choice("format", format, _FORMATS)
    stages, number, is_given = optional_epilog(epilog), np.float32(0), scale is not None
    if isinstance(scale, numbers.Real):
        if not _SMALLEST <= float(scale) <= float(FLOAT32.limits.max):
            raise ValueError(f"scale must be a positive, normal float32, not {scale}")
        number, scale = np.float32(float(scale)), None
    elif not is_given and stages._stages:  # A stage may see each element only once.
        x, stages = apply(x, stages, dtype=np.float32), identity
    data, divisor, amax = produce(_quantize, (x, scale), stages, (number,), (), format, is_given)
    return FP8Array(data, divisor, amax, format)
