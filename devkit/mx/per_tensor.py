"""FP8 with one scale for the whole array."""

import functools
import numbers
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, specialised
from typing_ext.compat import types
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, Format, format_of_dtype
from typing_ext.core.hints import DeviceArray, Position, Vector
from typing_ext.language.widening import times
from typing_ext.threads.combining import cast_like
from typing_ext.vectors.functions import FUNCTIONS

from ..cache.compiled import result_format
from ..epilogs.apply import apply, plan_apply
from ..epilogs.chain import Epilog, EpilogLike, UnboundStage, builtin, identity, optional_epilog
from ..epilogs.passes import add_epilog_pass, usual_lanes
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, DTypeLike, checks
from ..runtime.arrays.array import Scalar
from ..runtime.arrays.results import Allocation
from ..runtime.arrays.trees import Composite
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use
from .float_scales import divided
from .formats import ELEMENTS, Element, LibraryArray
from .overflow import HALVES, finite_product
from .passes import largest_into
from .quantize import declare_floats

_FORMATS = [name for name, element in ELEMENTS.items() if not element.is_coded]
isfinite = FUNCTIONS["isfinite"]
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

    __array_ufunc__ = None  # This makes `x @ q` a TypeError, as it is for an `MXArray`.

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
        if not isfinite(amax[0]):
            return _NAN
        return max(amax[0] / largest, _SMALLEST) if amax[0] else np.float32(1)

    return from_numbers


@cuda.jit
def settle_scale(
    given: DeviceArray | tuple[()],
    number: np.float32,
    amax: DeviceArray,
    largest: np.float32,
    scale: DeviceArray,
) -> None:
    scale[0] = _scale(given, number, amax, largest)


@builtin
def _divided(v: Vector, at: Position, scale: DeviceArray) -> Vector:
    x = v.astype(np.float32)
    return divided(x, scale[0], abs(x).max())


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
    stages = declare_floats(plan, x, stages, usual_lanes(x))
    given: Array | tuple[()] = ()
    if scale is not None:
        if plan.declare("scale", scale).dtype != np.float32 or scale.size != 1:
            raise ValueError(f"scale must hold one float32, not {scale.size} of {scale.dtype}")
        given = Use(replace(scale, shape=(1,), strides=(4,)), 1).argument("A")
    element = ELEMENTS[format]
    data = replace(plan.result(Allocation(x.shape, element.stored_in(x.kind))), dtype=element.dtype)
    divisor, amax = (plan.result(Allocation((1,), FLOAT32)) for _ in range(2))
    measure, divide = largest_into(amax), _divided(divisor)
    for chain in measure, divide:
        result_format(chain._numba_type_, FLOAT32, 2, 1)  # This finds how each uses its array.
    plan.zero(amax)
    if not is_given:
        add_epilog_pass(plan, x, measure, None)
    plan.launch(settle_scale, 1, 1, (given, number, amax, np.float32(element.limits.max), divisor))
    add_epilog_pass(plan, x, stages | measure | divide if is_given else divide, data)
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
