"""FP8 with one scale for the whole array."""

import functools
import numbers
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, specialised
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, Format, format_of_dtype
from typing_ext.core.hints import DeviceArray, DeviceEpilog, Index, Position, Vector
from typing_ext.language.widening import times
from typing_ext.memory.access import load, store
from typing_ext.memory.position import grid_index
from typing_ext.memory.regular import edges_of
from typing_ext.threads.combining import cast_like
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.rearrange import bitcast

from ..epilogs.apply import apply, plan_apply
from ..epilogs.chain import Epilog, EpilogLike, UnboundStage, builtin, identity, optional_epilog
from ..reduce.block import block_reduce
from ..reduce.warp import thread_rank
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, DTypeLike, checks
from ..runtime.arrays.array import Scalar
from ..runtime.arrays.results import Allocation
from ..runtime.arrays.trees import Composite
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use, cover, is_inside, locate, matrices_of, runs_of
from .formats import ELEMENTS, Element, LibraryArray
from .overflow import HALVES, finite_product
from .quantize import declare_floats

_FORMATS = [name for name, element in ELEMENTS.items() if not element.is_coded]
_LANES = 32
isfinite = FUNCTIONS["isfinite"]
_VALUES = vector(np.float32, _LANES)
_SMALLEST, _NAN = np.finfo(np.float32).smallest_normal, np.float32("nan")


@builtin
def _times_first(v: Vector, at: Position, scale: DeviceArray) -> Vector:
    return times(v, scale[0], at)


@functools.cache
def _times_first_into(half: Format, element: Element) -> UnboundStage:
    """Return `_times_first` for a float16 or bfloat16 result, whose largest values stay finite."""
    multiply = finite_product(half)
    risky_scale = np.float32(float(half.limits.max) / float(element.limits.max))

    @builtin
    def times_first(v: Vector, at: Position, scale: DeviceArray) -> Vector:
        factor = cast_like(scale[0], risky_scale)
        if abs(factor) < risky_scale:
            return v * factor
        return multiply(v, factor)

    return times_first


@dataclass(frozen=True, eq=False)
class FP8Array(Composite):
    """An FP8 array with one scale, as `quantize_per_tensor` returns it.

    The values are `data` times `scale`. `scale` and `amax` are arrays of one float32.
    """

    data: LibraryArray
    scale: LibraryArray
    amax: LibraryArray
    format: str

    def dequantize(self, dtype: DTypeLike = np.float32) -> LibraryArray:
        """Return the values as a new array of data's kind.

        Args:
            dtype: The result's dtype. float16 and bfloat16 give their largest finite value for
                magnitudes up to the first power of two that they lack.

        Example:
            y = dk.mx.quantize_per_tensor(x).dequantize(np.float16)
        """
        return run(_plan_dequantize, (self,), (dtype,))

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self.format, self.data, self.scale

    @classmethod
    def _of_parts(cls, format: str, data: Array, scale: Array) -> "FP8Array":
        return cls(data, scale, None, format)

    def _elements(self) -> Array:
        """Return the data as FP8, which Numba's and CuPy's arrays hold as bytes."""
        data, dtype = arrays.require("data", self.data), ELEMENTS[self.format].dtype
        if data.dtype not in (dtype, np.uint8):
            raise DTypeError(f"data has dtype {data.dtype}; {self.format} needs {dtype} or uint8")
        return replace(data, dtype=dtype)


def _plan_dequantize(target: Target, q: FP8Array, dtype: DTypeLike) -> LaunchPlan:
    format = None if dtype is None else format_of_dtype(arrays.numpy_dtype(dtype))
    stage = _times_first_into(format, ELEMENTS[q.format]) if format in HALVES else _times_first
    return plan_apply(target, q._elements(), stage(q.scale), None, dtype)


@specialised
def _scale(
    given: types.Type, number: types.Type, amax: types.Type, largest: types.Type
) -> DeviceFunction:
    """Return the array's scale, or a number that is not 0, or what maps amax to `largest`."""
    if isinstance(given, types.Array):
        return lambda given: given[0]

    def from_numbers(number: np.float32, amax: DeviceArray, largest: np.float32) -> np.float32:
        if number:
            return number
        top = bitcast(amax[0], np.float32)
        if not isfinite(top):
            return _NAN
        return max(top / largest, _SMALLEST) if top else np.float32(1)

    return from_numbers


@functools.cache
def _kernel(format: str, measures: bool, writes: bool) -> CUDADispatcher:
    largest = np.float32(ELEMENTS[format].limits.max)

    @cuda.jit
    def per_tensor(
        x: DeviceArray,
        given: DeviceArray | tuple[()],
        epilog: DeviceEpilog,
        number: np.float32,
        data: DeviceArray,
        scale: DeviceArray,
        amax: DeviceArray,
        extents: Index,
    ) -> None:
        matrix, row, column = place = locate(x, extents, _LANES)
        index, v = grid_index(x.shape, *place), _VALUES(0)
        has_values = is_inside(x, extents, *place)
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


def _plan_quantize(
    target: Target,
    x: Array,
    scale: Array | None,
    stages: Epilog,
    number: Scalar,
    format: str,
    is_given: bool,
) -> LaunchPlan:
    plan = LaunchPlan(target, finish=functools.partial(FP8Array, format=format))
    stages = declare_floats(plan, x, stages, _LANES)
    given: Use | tuple[()] = ()
    if scale is not None:
        if plan.declare("scale", scale).dtype != np.float32 or scale.size != 1:
            raise ValueError(f"scale must hold one float32, not {scale.size} of {scale.dtype}")
        given = Use(replace(scale, shape=(1,), strides=(4,)), 1)
    data = plan.result(Allocation(x.shape, ELEMENTS[format].stored_in(x.kind)))
    divisor, amax = (plan.result(Allocation((1,), FLOAT32)) for _ in range(2))
    plan.zero(amax)
    data, amax = (
        replace(data, dtype=ELEMENTS[format].dtype),
        replace(amax, dtype=np.dtype(np.int32)),
    )
    outputs = Use(data, _LANES, True), Use(divisor, 1, True), Use(amax, 1, True)
    args = Use(x, _LANES), given, stages, number, *outputs
    # An empty array still takes one thread, which writes the scale.
    threads = runs_of(matrices_of(x.shape), _LANES) if x.size else (1, 1, 1)
    if not is_given:
        cover(plan, _kernel(format, True, False), args, threads)
    cover(plan, _kernel(format, is_given, True), args, threads)
    return plan


def quantize_per_tensor(
    x: ArrayLike,
    format: Literal["e4m3", "e5m2"] = "e4m3",
    scale: float | ArrayLike | None = None,
    epilog: EpilogLike | None = None,
) -> FP8Array:
    """Divide an array by one scale, and round it to FP8.

    Args:
        x: An array of floats, or one that the epilog turns into floats.
        format: "e4m3" or "e5m2".
        scale: A number or an array of one float32, such as a 0-d one. With it the call takes one
            pass. Otherwise a first pass finds the amax, and maps it to the largest element.
        epilog: Stages that run first. The amax is taken after them, and before scaling.

    Returns:
        An `FP8Array` whose arrays are of x's kind.

    Raises:
        ValueError: The format is unknown, the scale is not one positive float32, or an operand of
            the epilog does not fit.
        TypeError: The values are not floats.

    Example:
        q = dk.mx.quantize_per_tensor(x, "e5m2", scale=previous.scale)
    """
    checks.require_choice("format", format, _FORMATS)
    stages, number, is_given = optional_epilog(epilog), np.float32(0), scale is not None
    if isinstance(scale, numbers.Real):
        if not _SMALLEST <= float(scale) <= float(FLOAT32.limits.max):
            raise ValueError(f"scale must be a positive, normal float32, not {scale}")
        number, scale = np.float32(float(scale)), None
    elif not is_given and stages._steps:  # A stage may see each element only once.
        x, stages = apply(x, stages, dtype=np.float32), identity
    return run(_plan_quantize, (x, scale, stages, number), (format, is_given))
