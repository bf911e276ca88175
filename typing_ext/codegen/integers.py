"""Operations on one integer lane, with NumPy's results where LLVM's are undefined.

Each takes whether the lane is signed, the builder, and the operands.
"""

from collections.abc import Callable

from llvmlite import ir

Emit = Callable[..., ir.Value]


def compare(order: str, signed: bool, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return (builder.icmp_signed if signed else builder.icmp_unsigned)(order, a, b)


def _divmod(signed: bool, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> list[ir.Value]:
    """Return the floored quotient and the remainder, which are both 0 for a zero divisor."""
    zero, one = a.type(0), a.type(1)
    by_zero = builder.icmp_unsigned("==", b, zero)
    if signed:
        by_minus_one = builder.icmp_signed("==", b, a.type(-1))  # This division may overflow.
        divisor = builder.select(builder.or_(by_zero, by_minus_one), one, b)
        quotient, remainder = builder.sdiv(a, divisor), builder.srem(a, divisor)
        signs_differ = builder.icmp_signed("<", builder.xor(remainder, divisor), zero)
        rounded_up = builder.and_(signs_differ, builder.icmp_signed("!=", remainder, zero))
        quotient = builder.sub(quotient, builder.zext(rounded_up, a.type))
        quotient = builder.select(by_minus_one, builder.neg(a), quotient)
        remainder = builder.select(rounded_up, builder.add(remainder, divisor), remainder)
    else:
        divisor = builder.select(by_zero, one, b)
        quotient, remainder = builder.udiv(a, divisor), builder.urem(a, divisor)
    return [builder.select(by_zero, zero, quotient), remainder]


def _shift(left: bool) -> Emit:
    def emit(signed: bool, builder: ir.IRBuilder, a: ir.Value, by: ir.Value) -> ir.Value:
        last = a.type(a.type.width - 1)
        too_far = builder.icmp_unsigned(">", by, last)
        if signed and not left:
            return builder.ashr(a, builder.select(too_far, last, by))
        return builder.select(too_far, a.type(0), (builder.shl if left else builder.lshr)(a, by))

    return emit


def _abs(signed: bool, builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    return builder.select(compare("<", signed, builder, a, a.type(0)), builder.neg(a), a)


INTEGER_OPERATIONS: dict[str, Emit] = {
    "add": lambda signed, builder, a, b: builder.add(a, b),
    "sub": lambda signed, builder, a, b: builder.sub(a, b),
    "mul": lambda signed, builder, a, b: builder.mul(a, b),
    "fma": lambda signed, builder, a, b, c: builder.add(builder.mul(a, b), c),
    "and": lambda signed, builder, a, b: builder.and_(a, b),
    "or": lambda signed, builder, a, b: builder.or_(a, b),
    "xor": lambda signed, builder, a, b: builder.xor(a, b),
    "neg": lambda signed, builder, a: builder.neg(a),
    "invert": lambda signed, builder, a: builder.not_(a),
    "min": lambda signed, builder, a, b: builder.select(compare("<", signed, builder, a, b), a, b),
    "max": lambda signed, builder, a, b: builder.select(compare(">", signed, builder, a, b), a, b),
    "floordiv": lambda *args: _divmod(*args)[0],
    "mod": lambda *args: _divmod(*args)[1],
    "lshift": _shift(left=True),
    "rshift": _shift(left=False),
    "abs": _abs,
}
