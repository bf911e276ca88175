"""One operation: its PTX for each architecture, and a portable form with the same bits."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """Call `body(builder, *args)`, written out once a module: the IR stays short to parse."""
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


def _architecture(builder: ir.IRBuilder) -> ir.Value:
    """750, 900 and so on; 0 in the emulator.

    NVVM folds this when it knows the target. Choosing in Python would not do: Numba lowers a
    device function once, and links that IR into kernels for every architecture.
    """
    name = builder.module.globals.get("devkit_architecture")
    if name is None:
        text = bytearray(b"__CUDA_ARCH\0")
        constant = ir.ArrayType(I8, len(text))(text)
        name = ir.GlobalVariable(builder.module, constant.type, "devkit_architecture")
        name.linkage, name.global_constant, name.initializer = "private", True, constant
    # A constant expression: for sm_100 and later, NVVM cannot read the name through instructions.
    return call(builder, "__nvvm_reflect", I32, name.gep([I32(0), I32(0)]))


@contextlib.contextmanager
def _from_architecture(builder: ir.IRBuilder, first: int) -> Iterator[None]:
    with builder.if_then(builder.icmp_signed(">=", _architecture(builder), I32(10 * first))):
        yield


@dataclass(frozen=True)
class Instruction:
    """`registers` has a class letter for the result, then for each operand.

    `native` maps the first architecture that has a form to its PTX.
    """

    name: str
    registers: str
    native: Mapping[int, str]
    portable: Callable[..., ir.Value]

    def __call__(self, builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        return inline_function(builder, self.name, self.result, operands, self._choose)

    @property
    def result(self) -> ir.Type:
        return REGISTERS[self.registers[0]]

    def _choose(self, builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(self.result, [operand.type for operand in operands])
        constraints = "=" + ",".join(self.registers)
        for first, text in sorted(self.native.items(), reverse=True):
            with _from_architecture(builder, first):
                builder.ret(builder.asm(function_type, text, constraints, operands, False))
        return self.portable(builder, *operands)
