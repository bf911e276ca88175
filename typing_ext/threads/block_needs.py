"""What a function that a whole block calls needs: a shape, and shared memory."""

import functools

from llvmlite import ir

from ..codegen.asm import OLDEST_ARCHITECTURE, emit_ptx, is_at_least
from ..codegen.define import Plan, Value, device_function
from ..codegen.softfloat import I8, I32, I64, call
from ..compat import cgutils, types
from ..memory.transfer import SHARED_SPACE

_GLOBAL_SPACE = 1


@device_function
def common_slots(like: types.Type, count: types.IntegerLiteral, users: types.StringLiteral) -> Plan:
    """Return a shared array that every call with the same type, count and `users` gets."""
    array_type = types.Array(like, 1, "C")

    def emit(like: Value, *_: Value) -> ir.Value:
        context, builder, length = like.context, like.builder, count.literal_value
        element = context.get_data_type(like.type)
        size = context.get_abi_sizeof(element)
        name = f"devkit_{users.literal_value}_{length}x{size}"
        if name not in builder.module.globals:
            storage = ir.ArrayType(I8, length * size)
            variable = cgutils.add_global_variable(builder.module, storage, name, SHARED_SPACE)
            variable.linkage = "linkonce_odr"  # The linker merges those of different modules.
            variable.align, variable.initializer = 16, storage(ir.Undefined)
        array = context.make_array(array_type)(context, builder)
        data = builder.addrspacecast(builder.module.globals[name], element.as_pointer())
        context.populate_array(
            array, data=data, shape=[I64(length)], strides=[I64(size)], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return Plan(array_type, emit)


def _text(builder: ir.IRBuilder, text: str) -> ir.Value:
    module, content = builder.module, cgutils.make_bytearray(text.encode() + b"\0")
    name = module.get_unique_name("devkit_text")
    variable = cgutils.add_global_variable(module, content.type, name, _GLOBAL_SPACE)
    variable.linkage, variable.global_constant, variable.initializer = "internal", True, content
    return builder.addrspacecast(variable, I8.as_pointer())


def require_block(site: Value, function: str, shape: tuple[int, int, int], reason: str) -> None:
    """Emit a check that stops the kernel, with `reason`, unless its block has this shape.

    On a GPU it fails as a C assertion does, which prints the message.
    """
    builder, text = site.builder, f"{function} needs a block of {shape}, {reason}"
    extents = [call(builder, f"llvm.nvvm.read.ptx.sreg.ntid.{axis}", I32) for axis in "xyz"]
    differ = [builder.icmp_unsigned("!=", x, I32(n)) for x, n in zip(extents, shape, strict=True)]
    with builder.if_then(functools.reduce(builder.or_, differ), likely=False):
        with builder.if_then(is_at_least(builder, OLDEST_ARCHITECTURE)):
            message, name = _text(builder, text), _text(builder, function)
            call(builder, "__assertfail", ir.VoidType(), message, name, I32(0), name, I64(1))
            emit_ptx(builder, "trap;", "", [], False)
            builder.unreachable()
        for axis, extent, differs in zip("xyz", extents, differ, strict=True):
            with builder.if_then(differs):
                fault = f"// refuse has blockDim.{axis} = $0, and {text}"
                emit_ptx(builder, fault, "", [builder.zext(extent, I64)], False)
        builder.unreachable()
