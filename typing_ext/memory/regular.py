"""Arrays whose geometry the host has checked, so that kernels need not.

Checking alignment, stride and edge in 64 bits at each access costs a fused MX kernel a quarter
of its instructions. Only devkit's own kernels get these types.
"""

from collections.abc import Sequence
from typing import Literal

from llvmlite import ir

from ..codegen.define import DeviceFunction, Plan, Value, device_function, specialised
from ..codegen.softfloat import I64
from ..compat import models, register_model, types

LIMIT = 2**31
Fit = Literal["any", "ragged", "regular"]


class CheckedArray(types.Array):
    """The type of an array with a contiguous last axis, and extents and strides under LIMIT."""

    def __init__(self, dtype: types.Type, ndim: int, readonly: bool) -> None:
        super().__init__(dtype, ndim, "A", readonly)

    @property
    def mangling_args(self) -> tuple[str, list[int | types.Type]]:
        return type(self).__name__, [self.dtype, self.ndim, int(self.mutable)]


class RegularArray(CheckedArray):
    """Every run that the kernel loads or stores must be aligned and inside; nothing checks that."""


class RaggedArray(CheckedArray):
    """Its rows have any width and alignment, and accesses to them are realigned in registers."""


CHECKED_ARRAYS: dict[str, type[CheckedArray]] = {"regular": RegularArray, "ragged": RaggedArray}


@register_model(RaggedArray)
@register_model(RegularArray)
class CheckedArrayModel(models.ArrayModel):
    def from_argument(self, builder: ir.IRBuilder, value: Sequence[ir.Value]) -> ir.Value:
        *fields, shape, strides = value
        narrowed = [[builder.and_(n, I64(LIMIT - 1)) for n in group] for group in (shape, strides)]
        return super().from_argument(builder, [*fields, *narrowed])


def with_fit(array: Value, fit: Fit) -> Value:
    """Return an array under the plain type for a fit that the host has checked."""
    dtype, rank = array.type.dtype, array.type.ndim
    if fit == "any":
        return array.beside(types.Array(dtype, rank, "A"), array.llvm)
    model = array.context.data_model_manager[checked := CHECKED_ARRAYS[fit](dtype, rank, False)]
    fields = model.as_argument(array.builder, array.llvm)
    return array.beside(checked, model.from_argument(array.builder, fields))


@device_function
def as_regular(array: types.Array) -> Plan:
    """Return a kernel's own shared array as a regular one, so that accesses are unchecked."""
    return Plan(RegularArray(array.dtype, array.ndim, False), lambda array: array.llvm)


@device_function
def index_into(array: types.Array, index: types.Integer) -> Plan:
    """Return an integer as a uint32 for a checked array, and as an int64 for any other."""
    result = types.uint32 if isinstance(array, CheckedArray) else types.int64
    return Plan(result, lambda _, index: index.cast(result))


@specialised
def edges_of(array: types.Array) -> DeviceFunction:
    """Return the shape that an epilog must keep within, or None if no lane can be outside."""
    return (lambda array: None) if isinstance(array, RegularArray) else lambda array: array.shape
