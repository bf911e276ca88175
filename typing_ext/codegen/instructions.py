"""The instruction table, keyed by operation and format.

Rows for 16-bit floats and FP8 work on two lanes at once, packed in an integer.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from ..core.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, INTEGERS, Format
from . import softfloat
from .asm import OLDEST_ARCHITECTURE as ALL
from .asm import Instruction
from .registers import join, split
from .softfloat import F32, I16, I32, as_bits, call

Emit = Callable[..., ir.Value]
INSTRUCTIONS: dict[tuple[str, Format], Instruction] = {}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "neu": "!="}


def _row(name: str, format: Format, registers: str, native: dict[int, str], portable: Emit) -> None:
    """Add an instruction to the table. A bare opcode in `native` gets its operands in order.

    `registers` has the register letter of the result, then that of each operand.
    """
    operands = ", ".join(f"${i}" for i in range(len(registers)))
    texts = {first: t if "$" in t else f"{t} {operands};" for first, t in native.items()}
    INSTRUCTIONS[name, format] = Instruction(f"{name}_{format.ptx}", registers[0], texts, portable)


def libdevice(name: str) -> Emit:
    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        return call(builder, f"__nv_{name}{'f' * (args[0].type == F32)}", args[0].type, *args)

    return emit


def _sign_bit(operation: str) -> Emit:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        bits = as_bits(builder, value)
        sign = 1 << bits.type.width - 1
        changed = (
            builder.xor(bits, bits.type(sign))
            if operation == "neg"
            else builder.and_(bits, bits.type(sign - 1))
        )
        return builder.bitcast(changed, value.type)

    return emit


def compare_floats(order: str, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return (builder.fcmp_unordered if order == "!=" else builder.fcmp_ordered)(order, a, b)


round_to_even = libdevice("rint")

# An explicit .rn stops ptxas from fusing a product into a sum.
for _format, _r in ((FLOAT32, "f"), (FLOAT64, "d")):
    for _name in ("add", "sub", "mul", "div"):
        _portable = getattr(ir.IRBuilder, f"f{_name}")
        _row(_name, _format, _r * 3, {ALL: f"{_name}.rn.{_format.ptx}"}, _portable)
    _row("fma", _format, _r * 4, {ALL: f"fma.rn.{_format.ptx}"}, libdevice("fma"))
    for _name in ("neg", "abs"):
        _row(_name, _format, _r * 2, {ALL: f"{_name}.{_format.ptx}"}, _sign_bit(_name))
    for _name, _order in (("min", "<"), ("max", ">")):
        _native = {80: f"{_name}.NaN.f32"} if _format is FLOAT32 else {}
        _row(_name, _format, _r * 3, _native, softfloat.extreme(_order))

_row(
    "fma_to_odd",
    FLOAT32,
    "ffff",
    {
        ALL: "{ .reg .b32 down, up, last; .reg .pred odd; fma.rm.f32 down, $1, $2, $3;"
        " fma.rp.f32 up, $1, $2, $3; and.b32 last, down, 1; setp.ne.b32 odd, last, 0;"
        " selp.b32 $0, down, up, odd; }"
    },
    softfloat.fma_to_odd,
)

# These are the hardware's approximations, so their portable forms are close but not equal.
_row("exp2_approx", FLOAT32, "ff", {ALL: "ex2.approx.ftz.f32"}, libdevice("exp2"))
_row(
    "reciprocal_approx", FLOAT32, "ff", {ALL: "rcp.approx.ftz.f32"}, lambda b, x: b.fdiv(F32(1), x)
)
_row("rsqrt_approx", FLOAT32, "ff", {ALL: "rsqrt.approx.ftz.f32"}, libdevice("rsqrt"))
for _name, _opcode in {"log2": "lg2", "sqrt": "sqrt", "sin": "sin", "cos": "cos"}.items():
    _row(f"{_name}_approx", FLOAT32, "ff", {ALL: f"{_opcode}.approx.ftz.f32"}, libdevice(_name))
_row("tanh_approx", FLOAT32, "ff", {ALL: "tanh.approx.f32"}, libdevice("tanh"))


def _encode_pair(format: Format, builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
    return join(builder, [softfloat.encode(builder, value, format) for value in values])


def _decode_to_halves(format: Format, builder: ir.IRBuilder, pair: ir.Value) -> ir.Value:
    values = [softfloat.decode(builder, code, format) for code in split(builder, pair, 2)]
    return INSTRUCTIONS["narrow", FLOAT16](builder, *values)


_row(
    "narrow",
    FLOAT16,
    "rff",
    {
        80: "cvt.rn.f16x2.f32 $0, $2, $1;",
        ALL: "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $1; cvt.rn.f16.f32 high, $2;"
        " mov.b32 $0, {low, high}; }",
    },
    partial(_encode_pair, FLOAT16),
)
_row(
    "narrow",
    BFLOAT16,
    "rff",
    {80: "cvt.rn.bf16x2.f32 $0, $2, $1;"},
    partial(_encode_pair, BFLOAT16),
)
_row("widen", FLOAT16, "fh", {ALL: "cvt.f32.f16"}, partial(softfloat.decode, format=FLOAT16))
for _format in (E4M3, E5M2):
    _native = {89: f"cvt.rn.satfinite.{_format.ptx}x2.f32 $0, $2, $1;"}
    _row("narrow", _format, "hff", _native, partial(_encode_pair, _format))
    _native = {89: f"cvt.rn.f16x2.{_format.ptx}x2"}
    _row("to_halves", _format, "rh", _native, partial(_decode_to_halves, _format))


def widen_pair(builder: ir.IRBuilder, pair: ir.Value, format: Format) -> list[ir.Value]:
    """Convert two packed narrow floats to float32."""
    if format is BFLOAT16:
        bits = builder.shl(pair, I32(16)), builder.and_(pair, I32(0xFFFF0000))
        return [builder.bitcast(lane, F32) for lane in bits]
    if format is not FLOAT16:
        pair = INSTRUCTIONS["to_halves", format](builder, pair)
    return [INSTRUCTIONS["widen", FLOAT16](builder, half) for half in split(builder, pair, 2)]


def through_float32(name: str, format: Format) -> Emit:
    """Return an emitter that does an operation on packed pairs in float32.

    That has over twice the precision of any narrow format, so + - * / still round correctly.
    """
    wide = INSTRUCTIONS["fma_to_odd" if name == "fma" else name, FLOAT32]

    def emit(builder: ir.IRBuilder, *pairs: ir.Value) -> ir.Value:
        lanes = zip(*(widen_pair(builder, pair, format) for pair in pairs), strict=True)
        return INSTRUCTIONS["narrow", format](builder, *(wide(builder, *lane) for lane in lanes))

    return emit


def _compare_pairs(order: str, format: Format, builder: ir.IRBuilder, *pairs: ir.Value) -> ir.Value:
    lanes = zip(*(widen_pair(builder, pair, format) for pair in pairs), strict=True)
    return join(builder, [builder.sext(compare_floats(order, builder, *x), I16) for x in lanes])


def _by_fma(constant: int, operands: str) -> str:
    """Return PTX for a bfloat16 operation as an fma with a constant `k`, all that Ampere has."""
    return f"{{ .reg .b32 k; mov.b32 k, {constant * 0x10001:#x}; fma.rn.bf16x2 $0, {operands}; }}"


_PACKED = {
    ("add", FLOAT16): {ALL: "add.rn.f16x2"},
    ("sub", FLOAT16): {ALL: "sub.rn.f16x2"},
    ("mul", FLOAT16): {ALL: "mul.rn.f16x2"},
    ("fma", FLOAT16): {ALL: "fma.rn.f16x2"},
    ("min", FLOAT16): {80: "min.NaN.f16x2"},
    ("max", FLOAT16): {80: "max.NaN.f16x2"},
    ("add", BFLOAT16): {90: "add.rn.bf16x2", 80: _by_fma(0x3F80, "$1, k, $2")},
    ("sub", BFLOAT16): {90: "sub.rn.bf16x2", 80: _by_fma(0xBF80, "$2, k, $1")},
    ("mul", BFLOAT16): {90: "mul.rn.bf16x2", 80: _by_fma(0x8000, "$1, $2, k")},
    ("fma", BFLOAT16): {80: "fma.rn.bf16x2"},
    ("min", BFLOAT16): {80: "min.NaN.bf16x2"},
    ("max", BFLOAT16): {80: "max.NaN.bf16x2"},
}
for _format in (FLOAT16, BFLOAT16, E4M3, E5M2):
    for _name in ("add", "sub", "mul", "div", "min", "max", "fma"):
        _registers = ("r" if _format.bits == 16 else "h") * (4 if _name == "fma" else 3)
        _native = _PACKED.get((_name, _format), {})
        _row(_name, _format, _registers, _native, through_float32(_name, _format))


def _extreme_e5m2(name: str, builder: ir.IRBuilder, *pairs: ir.Value) -> ir.Value:
    """Take min or max in float16 and keep the top bytes, as narrowing would saturate infinities."""
    halves = [INSTRUCTIONS["to_halves", E5M2](builder, pair) for pair in pairs]
    return join(builder, split(builder, INSTRUCTIONS[name, FLOAT16](builder, *halves), 4)[1::2])


for _name in ("min", "max"):
    _row(_name, E5M2, "hhh", {}, partial(_extreme_e5m2, _name))

for _format, _first in ((FLOAT16, ALL), (BFLOAT16, 90)):
    for _name, _order in COMPARISONS.items():
        _native = {_first: f"set.{_name}.u32.{_format.ptx}x2"}
        _row(_name, _format, "rrr", _native, partial(_compare_pairs, _order, _format))


def _to_integer(format: Format, rounds: bool, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    value = round_to_even(builder, value) if rounds else value
    result = softfloat.truncate_saturating(builder, value, format)
    return softfloat.resize(builder, result, I32, format.kind == "int")


for _format in INTEGERS.values():
    if _format.bits <= 32:
        for _name, _mode in (("round", "rni"), ("truncate", "rzi")):
            _native = {ALL: f"cvt.{_mode}.{_format.ptx}.f32"}
            _row(_name, _format, "rf", _native, partial(_to_integer, _format, _name == "round"))
