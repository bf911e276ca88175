"""Dynamic shared memory by 32-bit address, as the matrix and copy instructions take it.

On the emulator an address counts from the start of that memory.
"""

from llvmlite import ir

from ..codegen.asm import Instruction, architecture, volatile
from ..codegen.define import Plan, Value, device_function
from ..codegen.softfloat import I8, I32, I64
from ..compat import cgutils, types
from .places import element_format, run_at
from .position import coordinates
from .transfer import SHARED_SPACE

ALIGNMENT = 1024  # the period of the swizzle


def _is_emulated(builder: ir.IRBuilder) -> ir.Value:
    return builder.icmp_signed("==", architecture(builder), I32(0))


@device_function
def is_emulated() -> Plan:
    return Plan(types.boolean, lambda site: _is_emulated(site.builder), needs_site=True)


def _start(builder: ir.IRBuilder) -> ir.Value:
    name, module = "devkit_dynamic_shared", builder.module
    if name not in module.globals:
        variable = cgutils.add_global_variable(module, ir.ArrayType(I8, 0), name, SHARED_SPACE)
        variable.linkage, variable.align = "external", ALIGNMENT
    return builder.ptrtoint(module.globals[name], I64)


def address_at(offset: Value) -> ir.Value:
    builder = offset.builder
    start = builder.select(_is_emulated(builder), I32(0), builder.trunc(_start(builder), I32))
    return builder.add(start, offset.cast(types.uint32))


def pointer_to(builder: ir.IRBuilder, address: ir.Value, target: ir.Type) -> ir.Value:
    start = builder.select(_is_emulated(builder), _start(builder), I64(0))
    whole = builder.add(start, builder.zext(address, I64))
    return builder.inttoptr(whole, target.as_pointer(SHARED_SPACE))


@device_function
def shared_address(offset: types.Integer) -> Plan:
    """Return the 32-bit address that lies `offset` bytes into the dynamic shared memory."""
    return Plan(types.uint32, address_at)


@device_function
def load_shared(
    address: types.Integer, kind: types.DTypeSpec, is_atomic: types.BooleanLiteral = False
) -> Plan:
    """Read a value of the vector or scalar type `kind` from a shared address."""

    def emit(address: Value, *_: Value) -> ir.Value:
        target = address.context.get_value_type(kind.dtype)
        load = address.builder.load(pointer_to(address.builder, address.cast(types.uint32), target))
        return volatile(load) if is_atomic.literal_value else load

    return Plan(kind.dtype, emit)


@device_function
def store_shared(
    address: types.Integer, v: types.Type, is_atomic: types.BooleanLiteral = False
) -> Plan:
    def emit(address: Value, v: Value, _: Value) -> None:
        pointer = pointer_to(v.builder, address.cast(types.uint32), v.llvm.type)
        store = v.builder.store(v.llvm, pointer)
        if is_atomic.literal_value:
            volatile(store)

    return Plan(types.none, emit)


@device_function
def element_address(array: types.Type, index: types.Type) -> Plan:
    """Return the address of an array's element, without checking that it is inside."""
    element_format("a copy", array, index)

    def emit(array: Value, index: Value) -> ir.Value:
        return array.builder.ptrtoint(run_at(array, coordinates(index), 1).element(0)[1], I64)

    return Plan(types.int64, emit)


def _copy_now(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    chunk = ir.VectorType(I32, 4)
    loaded = builder.load(builder.inttoptr(source, chunk.as_pointer()))
    builder.store(loaded, pointer_to(builder, target, chunk))


_COPY = Instruction(
    "copy_async", "", {80: "cp.async.cg.shared.global.L2::128B [$0], [$1], 16;"}, _copy_now, False
)


@device_function
def copy_chunk(target: types.Integer, source: types.Integer) -> Plan:
    """Start copying 16 bytes to a shared address from a global one."""

    def emit(target: Value, source: Value) -> None:
        _COPY(target.builder, target.cast(types.uint32), source.cast(types.int64))

    return Plan(types.none, emit)


def _copy_or_clear(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value
) -> None:
    chunk = ir.VectorType(I32, 4)
    with builder.if_else(builder.icmp_unsigned("!=", size, I32(0))) as (inside, outside):
        with inside:
            _copy_now(builder, target, source)
        with outside:
            builder.store(chunk(None), pointer_to(builder, target, chunk))


_COPY_OR_CLEAR = Instruction(
    "copy_or_clear",
    "",
    {80: "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;"},
    _copy_or_clear,
    False,
)


@device_function
def copy_chunk_if(target: types.Integer, source: types.Integer, is_wanted: types.Boolean) -> Plan:
    """Do as `copy_chunk` does if `is_wanted`, and otherwise write zeros and read nothing."""

    def emit(target: Value, source: Value, is_wanted: Value) -> None:
        size = target.builder.select(is_wanted.llvm, I32(16), I32(0))
        _COPY_OR_CLEAR(target.builder, target.cast(types.uint32), source.cast(types.int64), size)

    return Plan(types.none, emit)
