"""Shared memory that several calls of a block's function take turns to use."""

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function
from ..codegen.softfloat import I8, I64
from ..compat import cgutils, types
from ..memory.transfer import SHARED_SPACE


def _buffer(builder: ir.IRBuilder, users: str, size: int, element: ir.Type) -> ir.Value:
    """Return a pointer to the buffer of `users` in this function, which grows to `size` bytes."""
    module = builder.module
    pointers = vars(module).setdefault("pointers_to_buffers", {}).setdefault(users, [])
    variable = pointers[0].operands[0] if pointers else None
    if variable is None or variable.value_type.count < size:
        storage, name = ir.ArrayType(I8, size), f"devkit_{users}_{size}"
        variable = cgutils.add_global_variable(module, storage, name, SHARED_SPACE)
        variable.linkage = "linkonce_odr"  # The linker merges those of different modules.
        variable.align, variable.initializer = 16, storage(ir.Undefined)
        for pointer in pointers:
            pointer.replace_usage(pointer.operands[0], variable)
    pointers.append(builder.addrspacecast(variable, element.as_pointer()))
    return pointers[-1]


@device_function
def common_slots(like: types.Type, count: types.IntegerLiteral, users: types.StringLiteral) -> Plan:
    """Return a shared array of `count` values, whose memory other calls with these `users` reuse.

    The calls in one function get one buffer, and so do functions whose buffers are of one size.
    """
    array_type = types.Array(like, 1, "C")

    def emit(like: Value, *_: Value) -> ir.Value:
        context, builder, length = like.context, like.builder, count.literal_value
        element = context.get_data_type(like.type)
        size = context.get_abi_sizeof(element)
        array = context.make_array(array_type)(context, builder)
        data = _buffer(builder, users.literal_value, length * size, element)
        context.populate_array(
            array, data=data, shape=[I64(length)], strides=[I64(size)], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return Plan(array_type, emit)
