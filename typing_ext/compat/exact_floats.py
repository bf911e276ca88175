"""Keeps devkit's own float32 code exact inside a kernel that has `fastmath=True`.

That option makes NVVM flush subnormals, and approximate division and square roots, in the whole
kernel. Only inline PTX escapes it. So on its way to NVVM, and only for such a kernel, each float32
instruction of ours is rewritten as inline PTX. Ours are those in devkit's functions, and those that
`marking` named as they were written into a user's function.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

from llvmlite import ir
from numba.cuda.descriptor import cuda_target

from .temporary import replaced

PACKAGES = "devkit", "typing_ext"
FOR_USERS = "users_"  # A helper function with this prefix does arithmetic that a user wrote.
_MARK = "devkit.exact"
_OPCODES = {"fadd": "add", "fsub": "sub", "fmul": "mul", "fdiv": "div.rn", "fneg": "neg"}
_AFFECTED = {*_OPCODES, "fcmp", "fpext", "fptrunc", "call"}
_MANGLED = "|".join(f"_ZN{len(package)}{package}" for package in PACKAGES)
_OWN_FUNCTION = rf'define [^@]*@"?(?:{_MANGLED}|devkit_(?!{FOR_USERS}))'
_STATEMENT = r'\s+(%"[^"]+") = (f\w+|call) (.*?)((?:, ![\w.]+ !\d+)*)'
_SMALLEST_NORMAL = 1023 - 126 << 52  # the bits of 2^-126 as a float64

Compile = Callable[..., bytes]


@contextlib.contextmanager
def marking(builder: ir.IRBuilder) -> Iterator[None]:
    """Mark as devkit's own the float instructions that are written in this context."""
    insert = builder._insert

    def mark_and_insert(instruction: ir.Instruction) -> None:
        if instruction.opname in _AFFECTED:
            instruction.name = _MARK
        insert(instruction)

    with replaced(builder, "_insert", mark_and_insert):
        yield


def _inline_ptx(result: str, text: str, operands: list[str]) -> str:
    """Return the IR that calls some PTX, whose operands are given with their types."""
    letters = [{"i1": "b"}.get(item, item[0]) for item in (result, *operands)]
    call = f'call {result} asm "{text}", "={",".join(letters)}"({", ".join(operands)})'
    return f"{call} nounwind readnone"


def _instruction(opcode: str, result: str, *operands: str) -> str:
    places = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return _inline_ptx(result, f"{opcode} {places};", list(operands))


@functools.cache
def _libdevice_ptx(compile_ir: Compile, name: str, arity: int, architecture: str) -> str | None:
    """Return a float32 function of libdevice as it compiles without fastmath, as inline PTX.

    The result is None for a function that needs memory, as sine does for its table. Fastmath then
    flushes its subnormals.
    """
    real = ir.FloatType()
    module = cuda_target.target_context.codegen()._create_empty_module(name)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "body")
    builder = ir.IRBuilder(function.append_basic_block())
    operands = [
        builder.asm(ir.FunctionType(real, []), f"mov.f32 $0, OPERAND{i + 1};", "=f", [], True)
        for i in range(arity)
    ]
    result = builder.call(
        ir.Function(module, ir.FunctionType(real, [real] * arity), name), operands
    )
    builder.asm(
        ir.FunctionType(ir.VoidType(), [real]), "mov.f32 OPERAND0, $0;", "f", [result], True
    )
    builder.ret_void()
    ptx = re.sub("//.*", "", compile_ir(str(module), arch=architecture).decode())
    if re.search(r"\.(local|global|const|pragma)\b|\bcall\b", ptx):
        return None
    # Its registers and labels get names that cannot hide those of the kernel.
    body = re.sub("[%$]", "own_", ptx[ptx.index("{") : ptx.rindex("}")])
    body = body.replace("OPERAND", "$").replace("ret;", "bra own_end;")
    return " ".join(f"{body} own_end: }}".split())


def _narrowing(name: str, double: str) -> list[str]:
    """Convert float64 to float32. Only a tiny value takes the PTX, so that literals still fold."""
    part = f'{name[:-1]}.{{}}"'.format
    return [
        f"{part('plain')} = fptrunc {double} to float",
        f"{part('exact')} = {_instruction('cvt.rn.f32.f64', 'float', double)}",
        f"{part('bits')} = bitcast {double} to i64",
        f"{part('size')} = and i64 {part('bits')}, {2**63 - 1}",
        f"{part('less')} = sub i64 {part('size')}, 1",  # Zero wraps around, and is not tiny.
        f"{part('tiny')} = icmp ult i64 {part('less')}, {_SMALLEST_NORMAL}",
        f"{name} = select i1 {part('tiny')}, float {part('exact')}, float {part('plain')}",
    ]


def _exact_form(
    name: str, opcode: str, rest: str, libdevice: Callable[[str, int], str | None]
) -> list[str]:
    """Return the statements that replace one, or none if fastmath does not affect it."""

    def floats(operands: str) -> list[str]:
        return [f"float {operand}" for operand in operands.split(", ")]

    call = None
    if opcode in _OPCODES and (found := re.fullmatch("float (.*)", rest)):
        call = _instruction(f"{_OPCODES[opcode]}.f32", "float", *floats(found[1]))
    elif opcode == "fcmp" and (found := re.fullmatch("([ou])([lg][te]|eq|ne) float (.*)", rest)):
        order = found[2] + "u" * (found[1] == "u")
        call = _instruction(f"setp.{order}.f32", "i1", *floats(found[3]))
    elif opcode == "fpext" and (found := re.fullmatch("(float .*) to double", rest)):
        call = _instruction("cvt.f64.f32", "double", found[1])
    elif opcode == "fptrunc" and (found := re.fullmatch("(double .*) to float", rest)):
        return _narrowing(name, found[1])
    elif found := re.fullmatch(r'float @"((?:__nv_(?!fast_)|llvm\.fabs)[\w.]+)"\((.*)\)', rest):
        operands = found[2].split(", ")
        if all(operand.startswith("float ") for operand in operands):
            text = libdevice(found[1], len(operands))
            call = text and _inline_ptx("float", text, operands)
    return [f"{name} = {call}"] if call else []


def _protected(module: str, libdevice: Callable[[str, int], str | None]) -> Iterator[str]:
    """Yield the lines of a module, with our float32 instructions rewritten."""
    is_own = False
    for line in module.split("\n"):
        if line.startswith("define"):
            is_own = bool(re.match(_OWN_FUNCTION, line))
        elif (is_own or _MARK in line) and (found := re.fullmatch(_STATEMENT, line)):
            name, opcode, rest, metadata = found.groups()
            is_ours = is_own or _MARK in name
            if is_ours and (statements := _exact_form(name, opcode, rest, libdevice)):
                yield from (f"  {statement}{metadata}" for statement in statements)
                continue
        yield line


def protect_from_fastmath(original: Compile, llvmir: str | list[str], **options: object) -> bytes:
    """Compile a kernel's modules with NVVM, after rewriting our instructions if it has fastmath."""
    if not options.get("fastmath"):
        return original(llvmir, **options)

    def libdevice(name: str, arity: int) -> str | None:
        return _libdevice_ptx(original, name, arity, options.get("arch", "compute_75"))

    modules = [llvmir] if isinstance(llvmir, str) else llvmir
    return original(["\n".join(_protected(module, libdevice)) for module in modules], **options)
