"""How values cross between the compilers: each number or opaque value through its own address.

The linker inlines the call, and those trips through memory disappear.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba_cuda_mlir._mlir import ir as mlir_ir
from numba_cuda_mlir._mlir.dialects import complex as mlir_complex
from numba_cuda_mlir._mlir.dialects import llvm, memref
from numba_cuda_mlir.array_storage import ArrayStorageLayout
from numba_cuda_mlir.lowering_utilities import i64_of, memref_data_pointer
from numba_cuda_mlir.mlir_lowering import MLIRLower
from numba_cuda_mlir.numba_cuda import types as mlir_types
from numba_cuda_mlir.numba_cuda.types import Type

from typing_ext.codegen.define import Value
from typing_ext.codegen.softfloat import I8, I64

from . import words
from .opaque import Opaque, Passed, passed_layout, to_numba
from .operations import constant_of, is_static

Addresses = Iterator[ir.Value]
_GLOBAL_SPACE = 1


def _is_static(kind: Type) -> bool:
    return is_static(to_numba(kind))


def _items(kind: Type) -> list[Type] | None:
    """Return the types of a tuple's items or of a complex number's parts, or None for any other."""
    if isinstance(kind, mlir_types.Complex):
        return [kind.underlying_float] * 2
    return list(kind) if isinstance(kind, mlir_types.BaseTuple) else None


def sent(lower: MLIRLower, kind: Type, value: mlir_ir.Value) -> list[mlir_ir.Value]:
    """Return the MLIR values that stand for an operand."""
    if _is_static(kind):
        return []
    if isinstance(kind, mlir_types.Array):
        fields = memref.ExtractStridedMetadataOp(value)
        return [memref_data_pointer(value), *map(i64_of, [*fields.sizes, *fields.strides])]
    if (items := _items(kind)) is None:
        if isinstance(kind, Opaque):
            return [value]
        return [lower.as_storage(kind, lower.mlir_convert(value, lower.get_mlir_type(kind)))]
    if isinstance(kind, mlir_types.Complex):
        value = mlir_complex.re(value), mlir_complex.im(value)
    return [part for pair in zip(items, value, strict=True) for part in sent(lower, *pair)]


def _pointer(site: Value, addresses: Addresses, pointee: ir.Type) -> ir.Value:
    return site.builder.bitcast(next(addresses), pointee.as_pointer())


def _received_array(site: Value, kind: mlir_types.Array, addresses: Addresses) -> ir.Value:
    context, builder, layout = site.context, site.builder, ArrayStorageLayout(kind)
    array = context.make_array(to_numba(kind))(context, builder)
    data = builder.bitcast(
        builder.load(_pointer(site, addresses, I8.as_pointer())), array.data.type
    )
    numbers = [builder.load(_pointer(site, addresses, I64)) for _ in range(2 * kind.ndim)]
    shape = numbers[: kind.ndim]
    strides = [builder.mul(step, I64(layout.unit_bytes)) for step in numbers[kind.ndim :]]
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=layout.itemsize, meminfo=None
    )
    return array._getvalue()


def _received_argument(site: Value, kind: Passed, addresses: Addresses) -> ir.Value:
    builder, parts = site.builder, []
    struct = words.loaded(builder, passed_layout(kind), next(addresses))
    for place, wanted in enumerate(kind.parts, 1):
        part = builder.extract_value(struct, place)
        if isinstance(wanted, ir.PointerType):  # The space lets loads be `ld.global`.
            part = builder.inttoptr(part, wanted.pointee.as_pointer(_GLOBAL_SPACE))
            part = builder.addrspacecast(part, wanted)
        parts.append(part)
    return site.context.get_arg_packer([kind.inner]).from_arguments(builder, parts)[0]


def received(site: Value, kind: Type, addresses: Addresses) -> ir.Value:
    """Return numba-cuda's value for an operand, from the addresses of what `sent` returned."""
    context, builder, numba_type = site.context, site.builder, to_numba(kind)
    if _is_static(kind):
        return constant_of(site, numba_type)
    if isinstance(kind, mlir_types.Array):
        return _received_array(site, kind, addresses)
    if isinstance(kind, Passed):
        return _received_argument(site, kind, addresses)
    if isinstance(kind, Opaque):
        return words.loaded(builder, context.get_value_type(numba_type), next(addresses))
    if (items := _items(kind)) is None:
        pointer = _pointer(site, addresses, context.get_data_type(numba_type))
        return context.unpack_value(builder, numba_type, pointer)
    return context.make_tuple(builder, numba_type, [received(site, t, addresses) for t in items])


def result_slots(lower: MLIRLower, kind: Type) -> list[mlir_ir.Value]:
    """Return the addresses at which an operation leaves its result."""
    if (items := _items(kind)) is not None:
        return [slot for item in items for slot in result_slots(lower, item)]
    is_known = isinstance(kind, (mlir_types.Literal, mlir_types.NoneType))
    return [] if is_known else [lower.alloca(lower.get_storage_type(kind))]


def leave(site: Value, kind: Type, result: ir.Value, addresses: Addresses) -> None:
    """Store numba-cuda's result at the addresses of `result_slots`."""
    context, builder = site.context, site.builder
    if (items := _items(kind)) is not None:
        for place, item in enumerate(items):
            leave(site, item, builder.extract_value(result, place), addresses)
    elif isinstance(kind, Opaque):
        words.store(builder, result, next(addresses))
    elif not _is_static(kind):
        pointer = _pointer(site, addresses, context.get_data_type(to_numba(kind)))
        context.pack_value(builder, to_numba(kind), result, pointer)


def collected(lower: MLIRLower, kind: Type, slots: Iterator[mlir_ir.Value]) -> object:
    """Return MLIR's value for the result that `leave` stored."""
    if (items := _items(kind)) is not None:
        parts = tuple([collected(lower, item, slots) for item in items])
        is_complex = isinstance(kind, mlir_types.Complex)
        return mlir_complex.create_(lower.get_mlir_type(kind), *parts) if is_complex else parts
    if isinstance(kind, mlir_types.NoneType):
        return mlir_ir.NoneType.get()
    if isinstance(kind, mlir_types.Literal):
        return lower.lower_literal_if_needed(kind.literal_value, kind)
    return lower.from_storage(kind, llvm.load(lower.get_storage_type(kind), next(slots)))
