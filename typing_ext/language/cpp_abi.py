"""Our types as CUDA C++ spells and passes them.

Link-time inlining needs LLVM types of the same structure as NVRTC's, named where those are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from ..codegen.asm import inline_function
from ..codegen.define import Value
from ..codegen.models import WIDEST_ACCESS
from ..codegen.softfloat import I8, I32
from ..compat import BaseContext, cgutils, types
from ..core.errors import DTypeError
from ..core.formats import BOOL, Format
from ..core.types import Packed, count_of, describe, format_of, lowest_bit

VECTOR_TEMPLATE = """#ifndef DEVKIT_VECTOR
#define DEVKIT_VECTOR
namespace devkit {
template <class T, int N>
struct alignas((N & -N) * sizeof(T) < 16 ? (N & -N) * sizeof(T) : 16) vector { T lanes[N]; };
}
#endif
"""
_WRAPPED = {  # a struct around the bits, its header, and the type of a pair
    "float16": ("__half", "cuda_fp16.h", "__half2"),
    "bfloat16": ("__nv_bfloat16", "cuda_bf16.h", "__nv_bfloat162"),
    "float8_e4m3fn": ("__nv_fp8_e4m3", "cuda_fp8.h", None),
    "float8_e5m2": ("__nv_fp8_e5m2", "cuda_fp8.h", None),
}
_STRUCTS = ir.Context()  # Structs of the global context would be printed in every module.
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}


@dataclass(frozen=True)
class CType:
    """A C++ type. With a copy constructor it `is_indirect`: passed and returned by address."""

    spelling: str
    llvm: ir.Type
    alignment: int = 1
    header: str | None = None
    is_indirect: bool = False
    extension: str | None = None


def _struct(spelling: str, *members: ir.Type) -> ir.Type:
    name = "struct." + "".join(c if c.isalnum() else "_" for c in spelling)
    struct = _STRUCTS.get_identified_type(name)
    if struct.is_opaque:
        struct.set_body(*members)
    return struct


def _scalar(format: Format) -> CType:
    size = format.dtype.itemsize
    if format.is_narrow_float:
        spelling, header, _ = _WRAPPED[str(format)]
        return CType(spelling, _struct(spelling, format.llvm), size, header)
    if format.is_integer:
        sign = "unsigned " if format.kind == "uint" else "signed " * (size == 1)
        extension = ("zeroext" if format.kind == "uint" else "signext") if size < 4 else None
        return CType(sign + _INTEGERS[format.bits], format.llvm, size, extension=extension)
    if format is BOOL:
        return CType("bool", format.llvm, extension="zeroext")
    return CType("float" if size == 4 else "double", format.llvm, size)


def _vector(format: Format, count: int) -> CType:
    lane, size = _scalar(format), count * format.dtype.itemsize
    builtin = None
    if format.is_narrow_float:
        builtin = _WRAPPED[str(format)][2] if count == 2 else None
    elif count == 3 or (count <= 4 and size <= WIDEST_ACCESS):
        stem = lane.spelling.replace("unsigned ", "u").replace("signed ", "").replace(" ", "")
        builtin = f"{stem}{count}"
    spelling = builtin or f"devkit::vector<{lane.spelling}, {count}>"
    members = [lane.llvm] * count if builtin else [ir.ArrayType(lane.llvm, count)]
    is_indirect = bool(builtin) and format.is_narrow_float
    alignment = min(lowest_bit(size), WIDEST_ACCESS)
    return CType(spelling, _struct(spelling, *members), alignment, lane.header, is_indirect)


def c_type(numba_type: types.Type) -> CType:
    """Return the C++ type of a Numba type. A complex number is a vector of two, like cuComplex."""
    if numba_type == types.none:
        return CType("void", ir.VoidType())
    if isinstance(numba_type, types.CPointer):
        target = c_type(numba_type.dtype)
        return CType(f"{target.spelling}*", I8.as_pointer(), 8, target.header)
    format, count = format_of(numba_type), count_of(numba_type)
    if format is None or (format is BOOL and isinstance(numba_type, Packed)):
        raise DTypeError(f"C++ has no type for {describe(numba_type)}")
    count *= 2 if format.part else 1
    return (
        _vector(format.real, count)
        if count > 1 or isinstance(numba_type, Packed)
        else _scalar(format)
    )


class Prototype:
    """The prototype of a C function, given in Numba types."""

    def __init__(self, name: str, result: types.Type, parameters: Sequence[types.Type]) -> None:
        self.name, self.result, self.parameters = name, result, tuple(parameters)
        self._c_types()

    def _c_types(self) -> list[CType]:
        return [c_type(t) for t in (self.result, *self.parameters)]

    def spelled(self, name: str = "") -> str:
        result, *parameters = (t.spelling for t in self._c_types())
        return f"{result} {name}({', '.join(parameters)})"

    def preamble(self) -> str:
        """Return the includes and definitions that C++ needs to spell the types."""
        headers = sorted({t.header for t in self._c_types() if t.header})
        template = VECTOR_TEMPLATE if "devkit::" in self.spelled() else ""
        return "".join(f"#include <{header}>\n" for header in headers) + template

    def _function_in(self, module: ir.Module) -> ir.Function:
        if self.name in module.globals:
            return module.globals[self.name]
        module.get_identified_types = lambda: (
            module.context.identified_types | _STRUCTS.identified_types
        )
        result, *given = self._c_types()
        given = [result, *given] if result.is_indirect else given
        returned = ir.VoidType() if result.is_indirect else result.llvm
        passed = [t.llvm.as_pointer() if t.is_indirect else t.llvm for t in given]
        function = ir.Function(module, ir.FunctionType(returned, passed), self.name)
        slots = zip([function.return_value, *function.args], [result, *given], strict=True)
        for place, (slot, kind) in enumerate(slots):
            if kind.extension:
                slot.add_attribute(kind.extension)
            elif isinstance(kind.llvm, ir.BaseStructType) and not kind.is_indirect:
                note = module.add_metadata([function, "align", I32(place << 16 | kind.alignment)])
                module.add_named_metadata("nvvm.annotations", note)
        return function

    def call(self, site: Value, arguments: list[Value]) -> ir.Value | None:
        builder, (result, *kinds) = site.builder, self._c_types()
        passed = [_to_c(value, kind) for value, kind in zip(arguments, kinds, strict=True)]
        function = self._function_in(builder.module)
        if result.is_indirect:
            returned = _slot(builder, result.llvm)
            builder.call(function, [returned, *passed])
        else:
            returned = builder.call(function, passed)
        return None if self.result == types.none else _from_c(site, self.result, returned).llvm

    def define(
        self, context: BaseContext, module: ir.Module, body: Callable[..., ir.Value]
    ) -> None:
        """Define the function in `module`, with `body(site, *arguments)` emitting its result."""
        function, result = self._function_in(module), c_type(self.result)
        builder = ir.IRBuilder(function.append_basic_block())
        site = Value(context, builder, types.none, context.get_dummy_value())
        given = zip(self.parameters, function.args[result.is_indirect :], strict=True)
        arguments = [_from_c(site, *pair).llvm for pair in given]
        slot = _slot(builder, context.get_value_type(self.result))

        def run(inner: ir.IRBuilder, slot: ir.Value, *arguments: ir.Value) -> ir.Value:
            """Return a status, as a function must for Numba's calls to pass an exception on."""
            here = replace(site, builder=inner)
            inner.store(body(here, *map(here.beside, self.parameters, arguments)), slot)
            return I32(0)

        inline_function(builder, f"body_of_{self.name}", I32, [slot, *arguments], run)
        value = site.beside(self.result, builder.load(slot))
        if result.is_indirect:
            builder.store(builder.load(_to_c(value, result)), function.args[0], result.alignment)
        if result.is_indirect or self.result == types.none:
            builder.ret_void()
        else:
            builder.ret(_to_c(value, result))


def _slot(builder: ir.IRBuilder, llvm_type: ir.Type) -> ir.Value:
    slot = cgutils.alloca_once(builder, llvm_type)
    slot.align = WIDEST_ACCESS
    return slot


def _address(builder: ir.IRBuilder, value: ir.Value, viewed_as: ir.Type) -> ir.Value:
    """Spill a value, and return its address as a pointer to a type with the same layout.

    LLVM removes the trip through memory.
    """
    slot = _slot(builder, value.type)
    builder.store(value, slot)
    return builder.bitcast(slot, viewed_as.as_pointer())


def _to_c(value: Value, kind: CType) -> ir.Value:
    address = _address(value.builder, value.llvm, kind.llvm)
    return address if kind.is_indirect else value.builder.load(address)


def _from_c(site: Value, numba_type: types.Type, value: ir.Value) -> Value:
    builder, kind = site.builder, c_type(numba_type)
    if kind.is_indirect:
        value = builder.load(value, align=kind.alignment)
    address = _address(builder, value, site.context.get_value_type(numba_type))
    return site.beside(numba_type, builder.load(address))
