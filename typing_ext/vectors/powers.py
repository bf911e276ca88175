"""Raising lanes to a power."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from ..codegen.fastmath import Precision, precision_of
from ..codegen.instructions import libdevice
from ..codegen.registers import Registers, each
from ..codegen.relaxed import approximates
from ..core.formats import BOOL
from .arithmetic import compute
from .formulas import Lanes, on_each_lane
from .real_formulas import signed_power

_MOST_PRODUCTS = 64  # With fastmath, a constant whole power up to this is written as products.


def by_squaring(times: Callable[..., Registers], base: Registers, exponent: int) -> Registers:
    """Raise to a positive constant power by repeated products."""
    result = base
    for bit in f"{exponent:b}"[1:]:
        result = times(result, result)
        result = times(result, base) if bit == "1" else result
    return result


def float_power(literal: int | None, x: Registers, y: Registers) -> Registers:
    """Return x ** y in float32 or float64. `literal` is y, if that is a constant integer."""
    if precision_of(x.builder) is Precision.FAST and literal and abs(literal) <= _MOST_PRODUCTS:
        raised = by_squaring(partial(compute, "mul"), x, abs(literal))
        return raised if literal > 0 else (1 / Lanes(raised)).registers
    if approximates(x.builder, x.format.llvm):
        return on_each_lane(signed_power, [x.format], x, y)[0]
    return each(libdevice("pow"), x, y)


def integer_power(x: Registers, y: Registers) -> Registers:
    """Raise to a power by squaring. The lanes wrap, and so does a negative exponent."""
    lane = x.format.llvm

    def emit(builder: ir.IRBuilder, base: ir.Value, exponent: ir.Value) -> ir.Value:
        result = lane(1)
        for bit in range(lane.width):
            is_set = builder.trunc(builder.lshr(exponent, lane(bit)), BOOL.llvm)
            result = builder.select(is_set, builder.mul(result, base), result)
            base = builder.mul(base, base)
        return result

    return each(emit, x, y)
