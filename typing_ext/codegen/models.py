"""How vectors are laid out in LLVM values and in memory.

A vector is a struct of LLVM vectors of up to 16 bytes. It is a struct because Numba makes arrays of
no other custom model, and its members are LLVM vectors because those carry the alignment of a
128-bit access. Lanes under 32 bits are packed into words, which NVVM moves whole.
"""

from collections.abc import Sequence

from llvmlite import ir

from ..compat import DataModelManager, models, register_model, types
from ..core.formats import BOOL, Float8, Format
from ..core.types import Complex, Packed, Vector, adopted, count_of, lowest_bit, require_format
from .registers import Registers, batched, lanes_in_a_word
from .softfloat import I32

WIDEST_ACCESS = 16


def _elements(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return [builder.extract_element(vector, I32(i)) for i in range(vector.type.count)]


def _vector_of(builder: ir.IRBuilder, elements: Sequence[ir.Value]) -> ir.Value:
    vector = ir.VectorType(elements[0].type, len(elements))(ir.Undefined)
    for i, element in enumerate(elements):
        vector = builder.insert_element(vector, element, I32(i))
    return vector


class Chunk(types.Type):
    """The part of a vector that one access moves."""

    def __init__(self, format: Format, count: int) -> None:
        lanes = min(lowest_bit(count), WIDEST_ACCESS // format.dtype.itemsize)
        packing = lanes_in_a_word(format, count)
        word = format.llvm if packing == 1 else ir.IntType(format.bits * packing)
        self.words, self.bytes = lanes // packing, lanes * format.dtype.itemsize
        self.repeats = count // lanes
        self.llvm = ir.VectorType(word, self.words) if self.words > 1 else word
        super().__init__(f"chunk({format}x{count})")

    def gather(self, builder: ir.IRBuilder, words: list[ir.Value]) -> list[ir.Value]:
        if self.words == 1:
            return words
        return [_vector_of(builder, group) for group in batched(words, self.words)]

    def scatter(self, builder: ir.IRBuilder, chunks: list[ir.Value]) -> list[ir.Value]:
        return chunks if self.words == 1 else [w for c in chunks for w in _elements(builder, c)]


@register_model(Chunk)
class ChunkModel(models.PrimitiveModel):
    """Passes a chunk as separate words, since a launch cannot marshal an LLVM vector."""

    def __init__(self, manager: DataModelManager, chunk: Chunk) -> None:
        super().__init__(manager, chunk, chunk.llvm)

    def get_argument_type(self) -> ir.Type | tuple[ir.Type, ...]:
        whole = self.be_type
        return (whole.element,) * whole.count if isinstance(whole, ir.VectorType) else whole

    def as_argument(
        self, builder: ir.IRBuilder, value: ir.Value
    ) -> ir.Value | tuple[ir.Value, ...]:
        return tuple(_elements(builder, value)) if isinstance(value.type, ir.VectorType) else value

    def from_argument(
        self, builder: ir.IRBuilder, value: ir.Value | Sequence[ir.Value]
    ) -> ir.Value:
        return _vector_of(builder, value) if isinstance(self.be_type, ir.VectorType) else value


@register_model(Complex)
@register_model(Vector)
class PackedModel(models.StructModel):
    def __init__(self, manager: DataModelManager, vector: Packed) -> None:
        if vector.format is BOOL:
            members = [types.boolean] * vector.count
        else:
            chunk = Chunk(vector.format, vector.count)
            members = [chunk] * chunk.repeats
        super().__init__(manager, vector, [(f"part{i}", t) for i, t in enumerate(members)])


@register_model(Float8)
class Float8Model(models.StructModel):
    def __init__(self, manager: DataModelManager, float8: Float8) -> None:
        super().__init__(manager, float8, [("code", types.uint8)])


def members(builder: ir.IRBuilder, struct: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(struct, i) for i in range(len(struct.type.elements))]


def struct_of(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    struct = ir.LiteralStructType([value.type for value in values])(ir.Undefined)
    for i, value in enumerate(values):
        struct = builder.insert_value(struct, value, i)
    return struct


def unpack(builder: ir.IRBuilder, numba_type: types.Type, value: ir.Value) -> Registers:
    """Return a Numba value, vector or scalar, as registers."""
    ours = adopted(numba_type)
    format, count = require_format("this", ours), count_of(ours)
    parts = members(builder, value) if isinstance(value.type, ir.BaseStructType) else [value]
    if isinstance(numba_type, types.Complex):
        return Registers(builder, format.real, 2, parts).as_complex()
    if isinstance(numba_type, Packed) and format is not BOOL:
        parts = Chunk(format, count).scatter(builder, parts)
    return Registers(builder, format, count, parts)


def pack(numba_type: types.Type, registers: Registers) -> ir.Value:
    """Return registers as a Numba value of `numba_type`, which has their format and count."""
    builder, parts = registers.builder, registers.words()
    if isinstance(numba_type, types.Complex):
        return struct_of(builder, registers.components().lanes())
    if isinstance(numba_type, Packed) and registers.format is not BOOL:
        parts = Chunk(registers.format, registers.count).gather(builder, parts)
    return struct_of(builder, parts) if isinstance(numba_type, (Packed, Float8)) else parts[0]
