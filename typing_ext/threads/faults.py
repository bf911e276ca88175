"""Stopping a kernel with a message, for mistakes that show only once it runs."""

import hashlib
from collections.abc import Mapping

from llvmlite import ir

from ..codegen.asm import OLDEST_ARCHITECTURE, emit_ptx, is_at_least
from ..codegen.define import DeviceFunction, Plan, Value, device_function
from ..codegen.softfloat import I8, I32, I64, call
from ..compat import cgutils, types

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
            text = name = _string(builder, function)
            for is_case, message in cases:
                text = builder.select(is_case, _string(builder, message.partition(":")[0]), text)
            call(builder, "__assertfail", ir.VoidType(), text, name, I32(0), name, I64(1))
            emit_ptx(builder, "trap;", "", [], is_pure=False)
            builder.unreachable()
        for is_case, message in cases:
            with builder.if_then(is_case):
                emit_ptx(builder, f"// refuse {message}", "", [number.cast(types.int64)], False)

    def stop(code: types.Integer, number: types.Integer) -> Plan:
        return Plan(types.none, emit)

    return device_function(stop)
