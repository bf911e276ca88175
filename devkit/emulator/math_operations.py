"""The host's bodies for the arithmetic intrinsics that libdevice is built on.

Functions that C also has come from the host's libm, which is quicker to link.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from typing_ext.codegen.integers import compare
from typing_ext.codegen.registers import join, split
from typing_ext.codegen.softfloat import F32, F64, I1, I8, I16, I32, I64, call, resize

from .definitions import Definition, defines

Emit = Callable[..., ir.Value]
_TYPES = {"f": F32, "f32": F32, "d": F64, "f64": F64, "i": I32, "ui": I32, "ll": I64, "ull": I64}
_ROUNDING_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}  # as llvm.set.rounding numbers them
TO_WHOLE = {"rn": "rint", "rz": "trunc", "rp": "ceil", "rm": "floor"}
_LIBM = {
    1: "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 fabs "
    "floor j0 j1 lgamma log log10 log1p log2 logb nearbyint rint round sin sinh sqrt tan tanh "
    "tgamma trunc y0 y1",
    2: "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder",
    3: "fma",
}
_ARITY = {name: arity for arity, names in _LIBM.items() for name in names.split()}


def libm(name: str, builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
    """Call the function of libm that has this name for doubles, in the arguments' precision."""
    return call(builder, name + "f" * (args[0].type == F32), args[0].type, *args)


def is_libm(name: str) -> bool:
    return bool({name, name.removesuffix("f")} & {*_ARITY, "jn", "yn"})


@defines(rf"__nv_({'|'.join(_ARITY)})(f?)")
def _standard(name: str, is_single: str) -> Definition:
    real = F32 if is_single else F64
    return Definition(real, [real] * _ARITY[name], partial(libm, name))


@defines(r"__nv_([jy]n(f?))")
def _bessel(name: str, is_single: str) -> Definition:
    real = F32 if is_single else F64
    return Definition(real, [I32, real], lambda builder, *args: call(builder, name, real, *args))


@defines(r"__nv_sincos(f?)")
def _sine_and_cosine(is_single: str) -> Definition:
    real = F32 if is_single else F64

    def body(builder: ir.IRBuilder, x: ir.Value, *targets: ir.Value) -> None:
        for name, target in zip(("sin", "cos"), targets, strict=True):
            builder.store(libm(name, builder, x), target)

    return Definition(ir.VoidType(), [real, real.as_pointer(), real.as_pointer()], body)


def _pinned(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Pass a value through a call, or LLVM would move its uses past a change of rounding mode."""
    slot = builder.alloca(value.type)
    builder.store(value, slot)
    call(
        builder,
        "emu.check",
        ir.VoidType(),
        builder.bitcast(slot, I1.as_pointer()),
        I64(0),
        I64(1),
        I64(0),
    )
    return builder.load(slot)


def _rounded(mode: str, emit: Emit) -> Emit:
    def body(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        call(builder, "llvm.set.rounding", ir.VoidType(), I32(_ROUNDING_MODES[mode]))
        result = _pinned(builder, emit(builder, *(_pinned(builder, arg) for arg in args)))
        call(builder, "llvm.set.rounding", ir.VoidType(), I32(_ROUNDING_MODES["rn"]))
        return result

    return body if mode in ("rz", "rp", "rm") else emit


def saturate(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return libm("fmin", builder, libm("fmax", builder, x, x.type(0)), x.type(1))


_ARITHMETIC: dict[str, tuple[int, Emit]] = {
    **{name: (2, getattr(ir.IRBuilder, f"f{name}")) for name in ("add", "sub", "mul", "div")},
    **{name: (arity, partial(libm, name)) for name, arity in _ARITY.items() if name != "round"},
    "rcp": (1, lambda b, x: b.fdiv(x.type(1), x)),
    "rsqrt": (1, lambda b, x: b.fdiv(x.type(1), libm("sqrt", b, x))),
    "round": (1, partial(libm, "rint")),
    "ex2": (1, partial(libm, "exp2")),
    "lg2": (1, partial(libm, "log2")),
    "saturate": (1, saturate),
}
_OPCODE = rf"({'|'.join(_ARITHMETIC)})(?:\.(r[nzpm]|approx))?(?:\.ftz)?"


@defines(rf"nvvm\.{_OPCODE}\.(f|d|f32|f64)")
@defines(rf"ptx\.{_OPCODE}\.(f32|f64) \$0(?:, ?\$1(?:, ?\$2(?:, ?\$3)?)?); :: =[fd,]+")
def _arithmetic(name: str, mode: str, kind: str) -> Definition:
    arity, emit = _ARITHMETIC[name]
    return Definition(_TYPES[kind], [_TYPES[kind]] * arity, _rounded(mode, emit))


def to_integer(
    mode: str, target: ir.Type, signed: bool, builder: ir.IRBuilder, x: ir.Value
) -> ir.Value:
    name = f"llvm.fpto{'s' if signed else 'u'}i.sat.{target}.{x.type.intrinsic_name}"
    return call(builder, name, target, libm(TO_WHOLE[mode], builder, x))


@defines(r"nvvm\.(f|d|u?i|u?ll)2(f|d|u?i|u?ll)\.(r[nzpm])(?:\.ftz)?")
def _conversion(source: str, target: str, mode: str) -> Definition:
    result = _TYPES[target]
    if isinstance(result, ir.IntType):
        return Definition(
            result, [_TYPES[source]], partial(to_integer, mode, result, target[0] != "u")
        )
    opcode = {"d": "fptrunc", "u": "uitofp"}.get(source[0], "sitofp")
    return Definition(
        result, [_TYPES[source]], _rounded(mode, lambda b, x: getattr(b, opcode)(x, result))
    )


@defines(r"nvvm\.d2i\.(lo|hi)")
def _half_of_double(half: str) -> Definition:
    shift = I64(32 if half == "hi" else 0)
    return Definition(I32, [F64], lambda b, x: b.trunc(b.lshr(b.bitcast(x, I64), shift), I32))


@defines(r"nvvm\.lohi\.i2d")
def _double_of_halves() -> Definition:
    return Definition(F64, [I32, I32], lambda b, *halves: b.bitcast(join(b, halves), F64))


@defines(r"nvvm\.mulhi\.(u?i|u?ll)")
def _high_product(kind: str) -> Definition:
    word = _TYPES[kind]
    wide = ir.IntType(2 * word.width)

    def body(builder: ir.IRBuilder, *factors: ir.Value) -> ir.Value:
        product = builder.mul(*(resize(builder, x, wide, kind[0] != "u") for x in factors))
        return builder.trunc(builder.lshr(product, wide(word.width)), word)

    return Definition(word, [word] * 2, body)


@defines(r"nvvm\.sad\.(u?)i")
def _sum_of_distance(is_unsigned: str) -> Definition:
    def body(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        is_less = compare("<", not is_unsigned, builder, a, b)
        return builder.add(builder.select(is_less, builder.sub(b, a), builder.sub(a, b)), c)

    return Definition(I32, [I32] * 3, body)


@defines(r"nvvm\.prmt")
def _permute_bytes() -> Definition:
    def body(builder: ir.IRBuilder, low: ir.Value, high: ir.Value, control: ir.Value) -> ir.Value:
        source, chosen = join(builder, [low, high]), []
        for nibble in split(builder, builder.trunc(control, I16), 4):
            place = builder.zext(builder.and_(nibble, nibble.type(7)), I64)
            byte = builder.trunc(builder.lshr(source, builder.mul(place, I64(8))), I8)
            wants_sign = builder.icmp_signed("<", nibble, nibble.type(0))
            chosen.append(builder.select(wants_sign, builder.ashr(byte, I8(7)), byte))
        return join(builder, chosen)

    return Definition(I32, [I32] * 3, body)


@defines(r"ptx\.bfind\.shiftamt\.u32 \$0, \$1; :: =r,r")
def _leading_zeros() -> Definition:
    return Definition(
        I32,
        [I32],
        lambda b, x: b.select(b.icmp_unsigned("==", x, I32(0)), I32(-1), b.ctlz(x, I1(0))),
    )


@defines(
    r"ptx\.\{[^;]*;\s*setp\.equ\.f64 \S+ \$1, \$2;\s*selp\.f64 \$0, \$3, \$4, \S+ :: =d,d,d,d,d"
)
def _select_if_equal() -> Definition:
    return Definition(
        F64, [F64] * 4, lambda b, x, y, *arms: b.select(b.fcmp_unordered("==", x, y), *arms)
    )
