"""Rounding in integer IR, for conversions that a card or the CPU has no instruction for."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from ..compat import cgutils
from ..core.formats import Format

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
_INFINITY, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a libdevice function."""
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def as_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(value, {F32: I32, F64: I64}.get(value.type, value.type))


def resize(builder: ir.IRBuilder, value: ir.Value, to: ir.IntType, signed: bool) -> ir.Value:
    if value.type.width > to.width:
        return builder.trunc(value, to)
    return (builder.sext if signed else builder.zext)(value, to)


def _code(format: Format, value: float) -> int:
    return int(np.array(value, format.dtype).view(f"u{format.dtype.itemsize}"))


def _bias(format: Format) -> int:
    return int(1 - format.limits.minexp)


def _unsigned_min(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_unsigned("<", a, b), a, b)


def encode(builder: ir.IRBuilder, value: ir.Value, format: Format) -> ir.Value:
    """Round float32 to a narrow float, to nearest even. FP8 saturates; 16-bit formats overflow."""
    bits = as_bits(builder, value)
    magnitude = builder.and_(bits, I32(_MAGNITUDE))
    exponent = builder.lshr(magnitude, I32(23))
    exponent = builder.select(builder.icmp_unsigned("==", exponent, I32(0)), I32(1), exponent)
    # Take off the difference of the biases, or for a subnormal result all of the exponent but
    # the implicit bit. What is left is the code, followed by the bits to round away.
    lowest_normal = 128 - _bias(format)
    floor = _unsigned_min(builder, exponent, I32(lowest_normal))
    rebased = builder.sub(magnitude, builder.shl(builder.sub(floor, I32(1)), I32(23)))
    dropped = builder.sub(I32(23 - format.limits.nmant + lowest_normal), floor)
    dropped = _unsigned_min(builder, dropped, I32(31))
    under_half = builder.sub(builder.shl(I32(1), builder.sub(dropped, I32(1))), I32(1))
    is_odd = builder.and_(builder.lshr(rebased, dropped), I32(1))
    code = builder.lshr(builder.add(rebased, builder.add(under_half, is_odd)), dropped)

    ceiling = _code(format, format.limits.max if format.bits == 8 else np.inf)
    sign_bit = 1 << format.bits - 1
    sign = builder.and_(builder.lshr(bits, I32(32 - format.bits)), I32(sign_bit))
    code = builder.or_(_unsigned_min(builder, code, I32(ceiling)), sign)
    is_nan = builder.icmp_unsigned(">", magnitude, I32(_INFINITY))
    return builder.trunc(builder.select(is_nan, I32(sign_bit - 1), code), format.llvm)


def decode(builder: ir.IRBuilder, code: ir.Value, format: Format) -> ir.Value:
    """Convert float16 or FP8 to float32, exactly."""
    mantissa_bits, bias = int(format.limits.nmant), _bias(format)
    code = builder.zext(code, I32)
    magnitude = builder.and_(code, I32((1 << format.bits - 1) - 1))
    normal = builder.add(builder.shl(magnitude, I32(23 - mantissa_bits)), I32(127 - bias << 23))
    step = F32(2.0 ** (1 - bias - mantissa_bits))
    subnormal = as_bits(builder, builder.fmul(builder.uitofp(magnitude, F32), step))
    is_subnormal = builder.icmp_unsigned("<", magnitude, I32(1 << mantissa_bits))
    bits = builder.select(is_subnormal, subnormal, normal)

    last_number = I32(_code(format, np.inf if format.has_infinity else format.limits.max))
    if format.has_infinity:
        is_infinite = builder.icmp_unsigned("==", magnitude, last_number)
        bits = builder.select(is_infinite, I32(_INFINITY), bits)
    bits = builder.or_(bits, builder.shl(builder.lshr(code, I32(format.bits - 1)), I32(31)))
    is_nan = builder.icmp_unsigned(">", magnitude, last_number)
    return builder.bitcast(builder.select(is_nan, I32(_MAGNITUDE), bits), F32)


# Rounding twice to nearest can be off by one. Rounding first "to odd" (toward zero, then the
# last bit set if anything was lost) is harmless, so every two-step conversion starts with it.


def _to_odd(builder: ir.IRBuilder, nearest: ir.Value, error: ir.Value) -> ir.Value:
    """Turn a result rounded to nearest into one rounded to odd. `error` is exact minus nearest.

    Only the sign of `error` matters.
    """
    bits, zero = as_bits(builder, nearest), error.type(0)
    is_inexact = builder.fcmp_ordered("!=", error, zero)
    is_negative = builder.icmp_signed("<", bits, bits.type(0))
    overshot = builder.xor(builder.fcmp_ordered("<", error, zero), is_negative)
    odd = builder.or_(builder.sub(bits, builder.zext(overshot, bits.type)), bits.type(1))
    return builder.bitcast(builder.select(is_inexact, odd, bits), nearest.type)


def double_to_odd_float(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    nearest = builder.fptrunc(value, F32)
    return _to_odd(builder, nearest, builder.fsub(value, builder.fpext(nearest, F64)))


def integer_to_odd_float(builder: ir.IRBuilder, value: ir.Value, signed: bool) -> ir.Value:
    value = resize(builder, value, I64, signed)
    is_negative = builder.icmp_signed("<", value, I64(0)) if signed else I1(0)
    magnitude = builder.select(is_negative, builder.neg(value), value)
    lost_bits = builder.sub(
        I64(40), _unsigned_min(builder, builder.ctlz(magnitude, I1(0)), I64(40))
    )
    lost_mask = builder.sub(builder.shl(I64(1), lost_bits), I64(1))
    carried = builder.add(builder.and_(magnitude, lost_mask), lost_mask)
    exact = builder.uitofp(
        builder.and_(builder.or_(magnitude, carried), builder.not_(lost_mask)), F32
    )
    return builder.select(is_negative, builder.fsub(F32(-0.0), exact), exact)


def fma_to_odd(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Return a * b + c for float32, rounded to odd.

    The product is exact in float64, and Knuth's two-sum finds the error of the sum.
    """
    a, b, c = (builder.fpext(x, F64) for x in (a, b, c))
    product = builder.fmul(a, b)
    total = builder.fadd(product, c)
    c_part = builder.fsub(total, product)
    error = builder.fadd(
        builder.fsub(product, builder.fsub(total, c_part)), builder.fsub(c, c_part)
    )
    return double_to_odd_float(builder, _to_odd(builder, total, error))


def extreme(order: str) -> Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]:
    """Return an emitter of min ("<") or max (">") that keeps NaN and puts -0 below +0."""

    def choose(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        a_bits, b_bits = as_bits(builder, a), as_bits(builder, b)
        tied = (builder.or_ if order == "<" else builder.and_)(a_bits, b_bits)
        bits = builder.select(builder.fcmp_ordered(order, a, b), a_bits, b_bits)
        bits = builder.select(builder.fcmp_ordered("==", a, b), tied, bits)
        nan = bits.type((1 << bits.type.width - 1) - 1)
        return builder.bitcast(
            builder.select(builder.fcmp_unordered("uno", a, b), nan, bits), a.type
        )

    return choose


def truncate_saturating(builder: ir.IRBuilder, value: ir.Value, format: Format) -> ir.Value:
    """Convert a float to an integer, toward zero and clamped to the format. NaN gives 0."""
    low, high = int(format.limits.min), int(format.limits.max)
    result = (builder.fptosi if low else builder.fptoui)(value, format.llvm)
    for order, bound, code in ((">=", high + 1, high), ("<=", low, low)):
        is_beyond = builder.fcmp_ordered(order, value, value.type(float(bound)))
        result = builder.select(is_beyond, format.llvm(code), result)
    return builder.select(builder.fcmp_unordered("uno", value, value), format.llvm(0), result)
