"""Arrays whose geometry the host has checked, so that kernels need not.

Checking alignment, stride and edge in 64 bits at each access costs a fused MX kernel a quarter
of its instructions. Only devkit's own kernels get this type.
"""

from typing import Any

from llvmlite import ir

from ..codegen.define import Plan, device_function, specialised
from ..codegen.softfloat import I64
from ..compat import models, register_model, types

LIMIT = 2**31


class RegularArray(types.Array):
    """Extents and strides are under LIMIT, and the last axis is contiguous.

    Every run that the kernel loads or stores is aligned and inside; nothing checks that.
    """

    def __init__(self, dtype: Any, ndim: int, readonly: bool) -> None:
        super().__init__(dtype, ndim, "A", readonly)

    @property
    def mangling_args(self) -> tuple[str, list[Any]]:
        return "RegularArray", [self.dtype, self.ndim, int(self.mutable)]


@register_model(RegularArray)
class RegularArrayModel(models.ArrayModel):
    def from_argument(self, builder: ir.IRBuilder, value: Any) -> ir.Value:
        *fields, shape, strides = value
        narrowed = [[builder.and_(n, I64(LIMIT - 1)) for n in group] for group in (shape, strides)]
        return super().from_argument(builder, [*fields, *narrowed])


@device_function
def as_regular(array: Any) -> Plan:
    """For a kernel's own shared array."""
    return Plan(RegularArray(array.dtype, array.ndim, False), lambda array: array.llvm)


@device_function
def index_into(array: Any, index: Any) -> Plan:
    """An integer as a uint32 for a regular array, and as an int64 for any other."""
    result = types.uint32 if isinstance(array, RegularArray) else types.int64
    return Plan(result, lambda _, index: index.cast(result))


@specialised
def edges_of(array: Any) -> Any:
    """The shape that an epilog must keep within, or None if no lane can be outside."""
    return (lambda array: None) if isinstance(array, RegularArray) else lambda array: array.shape
