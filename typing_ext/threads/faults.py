"""Stopping a kernel with a message, for mistakes that show only once it runs."""

import hashlib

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


def fault(function: str, cause: str, detail: str) -> DeviceFunction:
    """Return a device function of one integer, which stops the kernel and names the cause.

    `cause` continues the sentence "A thread called `function`". The emulator raises that with the
    `detail`, in which $0 stands for the integer. A GPU prints it as a failed assertion of C++.
    """

    def emit(number: Value) -> None:
        builder, message = number.builder, f"called {function}() {cause}"
        with builder.if_then(is_at_least(builder, OLDEST_ARCHITECTURE)):
            text, file, name = (_string(builder, x) for x in (message, "devkit", function))
            call(builder, "__assertfail", ir.VoidType(), text, file, I32(0), name, I64(1))
            emit_ptx(builder, "trap;", "", [], is_pure=False)
            builder.unreachable()
        operands = [number.cast(types.int64)]
        emit_ptx(builder, f"// refuse {message}: {detail}", "", operands, is_pure=False)

    def stop(number: types.Integer) -> Plan:
        return Plan(types.none, emit)

    return device_function(stop)
