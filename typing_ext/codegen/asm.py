"""Instructions, each with PTX for some architectures and a portable form with the same bits."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir

from .softfloat import F32, F64, I8, I16, I32, I64, call

OLDEST_ARCHITECTURE = 75
REGISTERS = {"h": I16, "r": I32, "l": I64, "f": F32, "d": F64}


def inline_function(
    builder: ir.IRBuilder,
    name: str,
    result: ir.Type,
    args: Sequence[ir.Value],
    body: Callable[..., ir.Value | None],
) -> ir.Value:
    """Call `body(builder, *args)` as a function written once a module, to keep the IR short."""
    name = f"devkit_{name}"
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(
            builder.module, ir.FunctionType(result, [a.type for a in args]), name
        )
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        inner = ir.IRBuilder(function.append_basic_block())
        value = body(inner, *function.args)
        if value is None:
            inner.ret_void()
        else:
            inner.ret(value)
    return builder.call(function, args)


def _reflected(builder: ir.IRBuilder, variable: str, setting: str) -> ir.Value:
    """Return one of NVVM's settings, which is 0 in the emulator. `variable` holds its name.

    NVVM folds this when it compiles a kernel. Choosing in Python would not do: Numba lowers a
    device function once, and links that IR into kernels of every architecture and option.
    """
    name = builder.module.globals.get(variable)
    if name is None:
        text = bytearray(f"{setting}\0".encode())
        constant = ir.ArrayType(I8, len(text))(text)
        name = ir.GlobalVariable(builder.module, constant.type, variable)
        name.linkage, name.global_constant, name.initializer = "private", True, constant
    # This must be a constant expression: from sm_100 on, NVVM cannot read it through instructions.
    return call(builder, "__nvvm_reflect", I32, name.gep([I32(0), I32(0)]))


def architecture(builder: ir.IRBuilder) -> ir.Value:
    """Return the target architecture as 750, 900 and so on, or 0 in the emulator."""
    return _reflected(builder, "devkit_architecture", "__CUDA_ARCH")


def kernel_has_fastmath(builder: ir.IRBuilder) -> ir.Value:
    """Return whether NVVM flushes subnormals, which Numba asks of it only for `fastmath=True`."""
    return builder.icmp_signed("!=", _reflected(builder, "devkit_flushes", "__CUDA_FTZ"), I32(0))


def is_at_least(builder: ir.IRBuilder, first: int) -> ir.Value:
    return builder.icmp_signed(">=", architecture(builder), I32(10 * first))


def volatile(access: ir.Instruction) -> ir.Value:
    """Mark a load or store as volatile, which the emulator takes as part of an atomic.

    llvmlite has no flag for this, so the keyword is added as the instruction is printed.
    """
    describe = access.descr

    def with_keyword(text: list[str]) -> None:
        describe(text)
        text[-1] = text[-1].replace(" ", " volatile ", 1)

    access.descr = with_keyword
    return access


def emit_ptx(
    builder: ir.IRBuilder, text: str, results: str, operands: Sequence[ir.Value], is_pure: bool
) -> ir.Value:
    """Emit inline PTX. `results` has a register letter for each result; several form a struct."""
    letters = {register: letter for letter, register in REGISTERS.items()}
    constraints = [f"={letter}" for letter in results] + [letters[x.type] for x in operands]
    constraints += [] if is_pure else ["~{memory}"]
    function_type = ir.FunctionType(_result_type(results), [x.type for x in operands])
    # llvmlite writes the text into the IR as it is, where a quote would end it.
    escaped = re.sub(rb"[^\w .,;${}]", lambda m: b"\\%02X" % m[0][0], text.encode()).decode()
    return builder.asm(function_type, escaped, ",".join(constraints), operands, not is_pure)


def _result_type(letters: str) -> ir.Type:
    registers = [REGISTERS[letter] for letter in letters]
    return ir.LiteralStructType(registers) if len(letters) > 1 else [*registers, ir.VoidType()][0]


@dataclass(frozen=True)
class Instruction:
    """An operation that runs as PTX where the architecture has it, and as `portable` elsewhere.

    `results` has a register letter for each result. `native` maps the first architecture that has a
    form of the instruction to that form's PTX.
    """

    name: str
    results: str
    native: Mapping[int, str]
    portable: Callable[..., ir.Value | None]
    is_pure: bool = True

    def __call__(self, builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        return inline_function(
            builder, self.name, _result_type(self.results), operands, self._choose
        )

    def _choose(self, builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        for first, text in sorted(self.native.items(), reverse=True):
            with builder.if_then(is_at_least(builder, first)):
                result = emit_ptx(builder, text, self.results, operands, self.is_pure)
                builder.ret(result) if self.results else builder.ret_void()
        return self.portable(builder, *operands)
