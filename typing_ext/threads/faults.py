"""Stopping a kernel with a message, for mistakes that show only once it runs."""

import functools
import hashlib
import math
from collections.abc import Mapping

from llvmlite import ir

from ..codegen.asm import OLDEST_ARCHITECTURE, emit_ptx, is_at_least
from ..codegen.define import DeviceFunction, Plan, Value, device_function
from ..codegen.softfloat import I8, I32, I64, call
from ..compat import cgutils, types
from .register_cap import note_threads

_GLOBAL_SPACE = 1


def _string(builder: ir.IRBuilder, text: str) -> ir.Value:
    """Return a pointer to a C string in global memory."""
    module, data = builder.module, bytearray(text.encode() + b"\0")
    name = f"devkit_text_{hashlib.sha256(data).hexdigest()[:16]}"
    if name not in module.globals:
        content = ir.ArrayType(I8, len(data))(data)
        variable = cgutils.add_global_variable(module, content.type, name, _GLOBAL_SPACE)
        variable.linkage, variable.global_constant, variable.initializer = "internal", True, content
    return builder.addrspacecast(module.globals[name], I8.as_pointer())


def _fail_assertion(builder: ir.IRBuilder, function: str, text: ir.Value) -> None:
    """Stop a GPU's kernel as a failed assertion of C++ does, which prints `text`."""
    name = _string(builder, function)
    call(builder, "__assertfail", ir.VoidType(), text, name, I32(0), name, I64(1))
    emit_ptx(builder, "trap;", "", [], is_pure=False)
    builder.unreachable()


def faults(function: str, causes: Mapping[int, str]) -> DeviceFunction:
    """Return a device function `stop(code, number)`, which stops the kernel and names the cause.

    `causes[code]` continues the sentence "A thread called `function`". The emulator raises that,
    with `number` for $0. A GPU prints what comes before a colon, as a failed assertion of C++.
    Call it once, outside loops and branches: there the assertion costs a kernel no registers.
    """
    messages = {code: f"called {function}() {cause}" for code, cause in causes.items()}

    def emit(code: Value, number: Value) -> None:
        builder = code.builder
        cases = [
            (builder.icmp_signed("==", code.cast(types.int32), I32(value)), message)
            for value, message in messages.items()
        ]
        with builder.if_then(is_at_least(builder, OLDEST_ARCHITECTURE)):
            text = _string(builder, function)
            for is_case, message in cases:
                text = builder.select(is_case, _string(builder, message.partition(":")[0]), text)
            _fail_assertion(builder, function, text)
        for is_case, message in cases:
            with builder.if_then(is_case):
                emit_ptx(builder, f"// refuse {message}", "", [number.cast(types.int64)], False)

    def stop(code: types.Integer, number: types.Integer) -> Plan:
        return Plan(types.none, emit)

    return device_function(stop)


def require_block(site: Value, function: str, shape: tuple[int, int, int], reason: str) -> None:
    """Emit a check that stops the kernel, with `reason`, unless its block has this shape.

    The kernel's registers are also kept few enough for such a block to launch.
    """
    note_threads(site, math.prod(shape))
    builder, text = site.builder, f"{function} needs a block of {shape}, {reason}"
    extents = [call(builder, f"llvm.nvvm.read.ptx.sreg.ntid.{axis}", I32) for axis in "xyz"]
    differ = [builder.icmp_unsigned("!=", x, I32(n)) for x, n in zip(extents, shape, strict=True)]
    with builder.if_then(functools.reduce(builder.or_, differ), likely=False):
        with builder.if_then(is_at_least(builder, OLDEST_ARCHITECTURE)):
            _fail_assertion(builder, function, _string(builder, text))
        for axis, extent, differs in zip("xyz", extents, differ, strict=True):
            with builder.if_then(differs):
                fault = f"// refuse has blockDim.{axis} = $0, and {text}"
                emit_ptx(builder, fault, "", [builder.zext(extent, I64)], False)
        builder.unreachable()
