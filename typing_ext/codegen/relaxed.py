"""Float operations and functions, in the exact or the relaxed form that `fastmath` chooses."""

from functools import partial

from llvmlite import ir

from ..compat import cgutils
from ..core.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, Format
from .asm import OLDEST_ARCHITECTURE as ALL
from .asm import Instruction, kernel_has_fastmath
from .fastmath import Precision, helper_function, precision_of
from .instructions import INSTRUCTIONS, Emit, libdevice, widen_pair
from .softfloat import F32, call


def approximates(builder: ir.IRBuilder, lane: ir.Type) -> bool:
    """Return whether functions of this lane type take the hardware's approximations here."""
    return lane == F32 and precision_of(builder) is Precision.FAST


def _quick_division(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    if approximates(builder, a.type):
        return libdevice("fast_fdivide")(builder, a, b)
    return builder.fdiv(a, b)


def _quick_narrow_division(format: Format, builder: ir.IRBuilder, *pairs: ir.Value) -> ir.Value:
    lanes = zip(*(widen_pair(builder, pair, format) for pair in pairs), strict=True)
    return INSTRUCTIONS["narrow", format](builder, *(_quick_division(builder, *x) for x in lanes))


# These are the forms for fastmath: plain IR as Numba's scalars have it, or PTX with no .rn.
_RELAXED: dict[tuple[str, Format], Emit] = {}
for _format in (FLOAT32, FLOAT64):
    for _name in ("add", "sub", "mul", "fma"):
        _RELAXED[_name, _format] = INSTRUCTIONS[_name, _format].portable
    _RELAXED["div", _format] = _quick_division
    _RELAXED["neg", _format] = lambda builder, x: builder.fsub(x.type(-0.0), x)
    _RELAXED["abs", _format] = libdevice("fabs")
for _format in (FLOAT16, BFLOAT16, E4M3, E5M2):
    _RELAXED["div", _format] = partial(_quick_narrow_division, _format)
for _format, _first in ((FLOAT16, ALL), (BFLOAT16, 90)):
    for _name in ("add", "sub", "mul"):
        _native = {_first: f"{_name}.{_format.ptx}x2 $0, $1, $2;"}
        _RELAXED[_name, _format] = Instruction(
            f"fusing_{_name}_{_format.ptx}", "r", _native, INSTRUCTIONS[_name, _format]
        )


def float_operation(
    name: str, format: Format, builder: ir.IRBuilder, *operands: ir.Value
) -> ir.Value:
    """Emit a row of the table, or its form for fastmath where that applies."""
    exact, relaxed = INSTRUCTIONS[name, format], _RELAXED.get((name, format))
    if relaxed is None or precision_of(builder) is Precision.EXACT:
        return exact(builder, *operands)
    if precision_of(builder) is Precision.FAST:
        return relaxed(builder, *operands)

    def either(inner: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        with inner.if_then(kernel_has_fastmath(inner)):
            inner.ret(relaxed(inner, *args))
        return exact(inner, *args)

    return helper_function(builder, exact.name, operands[0].type, operands, either)


# Numba's float32 scalars take these forms in a function that has fastmath.
_QUICK_FUNCTIONS: dict[str, Emit] = {
    name: libdevice(f"fast_{name}")
    for name in ("sin", "cos", "tan", "exp", "log", "log2", "log10", "pow")
} | {"tanh": INSTRUCTIONS["tanh_approx", FLOAT32]}


def math_function(name: str, builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
    """Call a function of libdevice, or its form for fastmath where that applies."""
    is_quick = name in _QUICK_FUNCTIONS and approximates(builder, args[0].type)
    return (_QUICK_FUNCTIONS[name] if is_quick else libdevice(name))(builder, *args)


def sine_and_cosine(builder: ir.IRBuilder, x: ir.Value) -> list[ir.Value]:
    """Return sin x and cos x, which share the reduction of their argument."""
    if approximates(builder, x.type):
        return [math_function(name, builder, x) for name in ("sin", "cos")]
    slots = [cgutils.alloca_once(builder, x.type) for _ in range(2)]
    call(builder, f"__nv_sincos{'f' * (x.type == F32)}", ir.VoidType(), x, *slots)
    return [builder.load(slot) for slot in slots]
