"""Conversion between any two formats, rounded once."""

from llvmlite import ir

from ..codegen import softfloat
from ..codegen.asm import OLDEST_ARCHITECTURE, Instruction
from ..codegen.instructions import INSTRUCTIONS, round_to_even, widen_pair
from ..codegen.registers import Registers, batched, each, make_complex
from ..core.errors import refuse
from ..core.formats import BFLOAT16, BOOL, FLOAT32, FLOAT64, Format

# LLVM would convert from the short integer itself, which Hopper does at a quarter of this rate.
_WORD_TO_FLOAT = Instruction(
    "word_to_float",
    "f",
    {OLDEST_ARCHITECTURE: "cvt.rn.f32.s32 $0, $1;"},
    lambda builder, word: builder.sitofp(word, softfloat.F32),
)


def convert(source: Registers, format: Format, saturate: bool = False) -> Registers:
    """Convert lanes like NumPy's astype. With `saturate`, integer results round and clamp."""
    if source.format is format:
        return source
    if format.part:
        if source.format.part:
            return convert(source.components(), format.part).as_complex()
        zeros = Registers.zeros(source.builder, format.part, source.count)
        return make_complex(convert(source, format.part), zeros)
    if source.format.part:
        raise refuse(f"{source.format} does not convert to {format}; take .real, .imag or abs()")
    if source.format.is_narrow_float:
        return convert(_widen(source), format, saturate)
    if format.is_narrow_float:
        return _narrow(source, format)
    if format is BOOL:
        return each(_is_nonzero, source, format=BOOL)
    if format.is_float:
        return each(lambda b, x: _to_float(b, x, source.format, format), source, format=format)
    to_integer = _float_to_integer if source.format.is_float else _integer_to_integer
    return each(
        lambda b, x: to_integer(b, x, source.format, format, saturate), source, format=format
    )


def _widen(source: Registers) -> Registers:
    even = source.padded(2)
    lanes = [x for pair in even.grouped(2) for x in widen_pair(even.builder, pair, even.format)]
    return even.holding(lanes, FLOAT32).first(source.count)


def _narrow(source: Registers, format: Format) -> Registers:
    if source.format is FLOAT64:
        single = each(softfloat.double_to_odd_float, source, format=FLOAT32)
    elif source.format.is_integer and source.format.bits > 16 and format is BFLOAT16:
        # Only bfloat16 reaches the integers that float32 rounds.
        signed = source.format.kind == "int"
        single = each(
            lambda b, x: softfloat.integer_to_odd_float(b, x, signed), source, format=FLOAT32
        )
    else:
        single = convert(source, FLOAT32)
    even = single.padded(2)
    pairs = [INSTRUCTIONS["narrow", format](even.builder, *p) for p in batched(even.lanes(), 2)]
    return even.holding(pairs, format).first(source.count)


def _is_nonzero(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    is_integer = isinstance(value.type, ir.IntType)
    return (builder.icmp_unsigned if is_integer else builder.fcmp_unordered)(
        "!=", value, value.type(0)
    )


def _to_float(builder: ir.IRBuilder, value: ir.Value, source: Format, format: Format) -> ir.Value:
    if source.is_float:
        return (builder.fpext if format is FLOAT64 else builder.fptrunc)(value, format.llvm)
    if format is FLOAT32 and source.is_integer and source.bits < 32:
        word = softfloat.resize(builder, value, softfloat.I32, source.kind == "int")
        return _WORD_TO_FLOAT(builder, word)
    return (builder.sitofp if source.kind == "int" else builder.uitofp)(value, format.llvm)


def _float_to_integer(
    builder: ir.IRBuilder, value: ir.Value, source: Format, format: Format, rounds: bool
) -> ir.Value:
    if source is FLOAT32 and format.bits <= 32:
        instruction = INSTRUCTIONS["round" if rounds else "truncate", format]
        return builder.trunc(instruction(builder, value), format.llvm)
    value = round_to_even(builder, value) if rounds else value
    return softfloat.truncate_saturating(builder, value, format)


def _integer_to_integer(
    builder: ir.IRBuilder, value: ir.Value, source: Format, format: Format, clamps: bool
) -> ir.Value:
    signed = source.kind == "int"
    if clamps and source is not BOOL:
        compare = builder.icmp_signed if signed else builder.icmp_unsigned
        for order, bound in (("<", format.limits.min), (">", format.limits.max)):
            if source.limits.min < bound < source.limits.max:
                limit = value.type(bound)
                value = builder.select(compare(order, value, limit), limit, value)
    return softfloat.resize(builder, value, format.llvm, signed)
