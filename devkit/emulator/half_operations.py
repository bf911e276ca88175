"""The host's bodies for Numba's own half and bfloat16 scalars.

Their casts are inline PTX. The rest are calls to one-line C++ shims, whose source says what to do.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial

from llvmlite import ir

from typing_ext.codegen.registers import Registers, each
from typing_ext.codegen.softfloat import I16, I32
from typing_ext.core.formats import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    INTEGERS,
    UINT8,
    Format,
)
from typing_ext.vectors.arithmetic import compute
from typing_ext.vectors.convert import convert

from .definitions import Definition, defines
from .math_operations import libm, saturate, to_integer

Operation = Callable[..., Registers]
_BY_PTX = {format.ptx: format for format in FORMATS}
_C_TYPES = {
    "__half": FLOAT16,
    "__nv_bfloat16": BFLOAT16,
    "float": FLOAT32,
    "double": FLOAT64,
    "bool": UINT8,
}
for _name, _bits in {"char": 8, "short": 16, "int": 32, "long": 64, "long long": 64}.items():
    _C_TYPES[_name] = _C_TYPES[f"signed {_name}"] = INTEGERS["int", _bits]
    _C_TYPES[f"unsigned {_name}"] = INTEGERS["uint", _bits]
_SHIM = re.compile(r"__device__ int\s+(\w+)\(([^)]*)\)\s*\{\s*(?:retval = )?([^;]*);")
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_ORDERS = {"eq": "==", "ne": "!=", "le": "<=", "ge": ">=", "lt": "<", "gt": ">"}
_MODES = {"rd": "rm", "ru": "rp"}


def _scalar(builder: ir.IRBuilder, format: Format, value: ir.Value) -> Registers:
    return Registers(builder, format, 1, [value])


def _rounded_toward(mode: str, x: Registers, format: Format) -> Registers:
    """Round to nearest, then step back if that went the wrong way."""
    builder, nearest = x.builder, convert(x, format)
    (exact,), (rounded,) = (convert(value, FLOAT64).lanes() for value in (x, nearest))
    (code,) = nearest.lanes()
    if mode == "rz":
        grew = builder.fcmp_ordered(">", *(libm("fabs", builder, v) for v in (rounded, exact)))
        return nearest.holding([builder.sub(code, builder.zext(grew, I16))])
    missed = builder.fcmp_ordered("<" if mode == "rp" else ">", rounded, exact)
    step_in = builder.icmp_signed("<" if mode == "rp" else ">=", code, I16(0))
    stepped = builder.add(code, builder.select(step_in, I16(-1), I16(1)))
    return nearest.holding([builder.select(missed, stepped, code)])


def _converted(mode: str | None, format: Format, x: Registers) -> Registers:
    if format.is_integer:
        emit = partial(to_integer, mode or "rz", format.llvm, format.kind == "int")
        return each(emit, convert(x, FLOAT32), format=format)
    return convert(x, format) if mode in (None, "rn") else _rounded_toward(str(mode), x, format)


@defines(r"ptx\.cvt(?:\.(r[nzpm])i?)?\.(b?f16)\.([fsu](?:8|16|32|64)) \$0, \$1; :: =h,\w")
@defines(r"ptx\.cvt(?:\.(r[nzpm])i?)?\.([fsu](?:8|16|32|64))\.(b?f16) \$0, \$1; :: =\w,h")
def _cast(mode: str | None, target: str, source: str) -> Definition:
    to, given = _BY_PTX[target], _BY_PTX[source]
    return Definition(
        to.llvm, [given.llvm], lambda b, x: _converted(mode, to, _scalar(b, given, x)).lanes()[0]
    )


@defines(r"nvvm\.f2h\.rn(?:\.ftz)?")
def _float_to_half() -> Definition:
    return _cast("rn", "f16", "f32")


def _in_float32(emit: Callable[..., ir.Value], format: Format = FLOAT32) -> Operation:
    return lambda *args: each(emit, *(convert(arg, FLOAT32) for arg in args), format=format)


def _infinity_sign(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    up, down = (builder.fcmp_ordered("==", x, x.type(float(end))) for end in ("inf", "-inf"))
    return builder.sub(builder.zext(up, I32), builder.zext(down, I32))


def _relu_of_fma(*args: Registers) -> Registers:
    return compute("max", compute("fma", *args), args[0].holding([I16(0)]))


_FUNCTIONS: dict[str, Operation] = {
    "hrcp": _in_float32(lambda b, x: b.fdiv(x.type(1), x)),
    "hrsqrt": _in_float32(lambda b, x: b.fdiv(x.type(1), libm("sqrt", b, x))),
    "__hmax": _in_float32(partial(libm, "fmax")),
    "__hmin": _in_float32(partial(libm, "fmin")),
    "__hisnan": _in_float32(lambda b, x: b.fcmp_unordered("uno", x, x), BOOL),
    "__hisinf": _in_float32(_infinity_sign, INTEGERS["int", 32]),
    "__hfma_relu": _relu_of_fma,
}


def _comparison(order: str, is_unordered: bool) -> Operation:
    compare = ir.IRBuilder.fcmp_unordered if is_unordered else ir.IRBuilder.fcmp_ordered
    return _in_float32(lambda builder, a, b: compare(builder, order, a, b), BOOL)


def _operation(callee: str, result: Format, arity: int) -> Operation | None:
    if callee == "self->operator bool":
        return partial(convert, format=BOOL)
    if "_as_" in callee or callee.endswith("_raw") or (callee, arity) == ("operator+", 1):
        return lambda x: x.holding(x.parts, result)
    if match := re.fullmatch(
        r"new.*|self->.*|__half|__[a-z]+(?:16)?2[a-z]+(?:16)?(?:_(r[nzdu]))?", callee
    ):
        return partial(_converted, _MODES.get(match[1], match[1]), result)
    if match := re.fullmatch(r"operator([-+*/])=?", callee):
        return partial(compute, _OPERATORS[match[1]] if arity == 2 else "neg")
    if match := re.fullmatch(r"operator([<>]=?|[=!]=)", callee):
        return _comparison(match[1], is_unordered=match[1] == "!=")
    if match := re.fullmatch(r"__h(eq|ne|le|ge|lt|gt)(u?)", callee):
        return _comparison(_ORDERS[match[1]], bool(match[2]))
    if match := re.fullmatch(
        r"__h(?:(add|sub|mul|div|fma|neg|abs)(_rn|_sat)?|(max|min)_nan)", callee
    ):
        plain = partial(compute, match[1] or match[3])
        return (lambda *x: _in_float32(saturate)(plain(*x))) if match[2] == "_sat" else plain
    if match := re.fullmatch(
        r"h(trunc|ceil|floor|rint|sqrt|(?:log|exp)(?:2|10)?|tanh|cos|sin)(_approx)?", callee
    ):
        return _in_float32(partial(libm, match[1]))
    return _FUNCTIONS.get(callee)


def _definition(parameters: str, statement: str) -> Definition | None:
    declared = [re.sub(r"(_raw)?\s*[*&]\s*\w+\s*$", "", p).strip() for p in parameters.split(",")]
    formats = [_C_TYPES[name] for name in declared if name in _C_TYPES]
    if len(formats) < len(declared):
        return None
    ignored = 1 if statement.startswith("new") else 0  # A constructor's result is its `self`.
    result, *given = formats[ignored:]
    operation = _operation(statement.rpartition("(")[0], result, len(given))
    if operation is None:
        return None

    def body(builder: ir.IRBuilder, *pointers: ir.Value) -> ir.Value:
        target, *sources = pointers[ignored:]
        if args := [
            _scalar(builder, f, builder.load(p)) for f, p in zip(given, sources, strict=True)
        ]:
            builder.store(convert(operation(*args), result).lanes()[0], target)
        return I32(0)

    return Definition(I32, [format.llvm.as_pointer() for format in formats], body)


def shim(name: str, sources: Iterable[str]) -> Definition | None:
    """Return a body for the shim called `name`, if one of the C++ sources defines it."""
    for source in sources:
        for found, parameters, statement in _SHIM.findall(source):
            if found == name:
                return _definition(parameters, statement)
    return None
