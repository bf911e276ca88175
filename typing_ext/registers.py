"""A vector while its IR is being written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from .formats import BOOL, Format


def split(builder: ir.IRBuilder, word: ir.Value, count: int) -> list[ir.Value]:
    """An integer's equal parts, lowest first."""
    part = ir.IntType(word.type.width // count)
    return [
        builder.trunc(builder.lshr(word, word.type(i * part.width)) if i else word, part)
        for i in range(count)
    ]


def join(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    width = parts[0].type.width
    whole = ir.IntType(width * len(parts))
    word = builder.zext(parts[0], whole)
    for i, part in enumerate(parts[1:], 1):
        word = builder.or_(word, builder.shl(builder.zext(part, whole), whole(i * width)))
    return word


def batched(values: Sequence[ir.Value], size: int) -> list[Sequence[ir.Value]]:
    return [values[i : i + size] for i in range(0, len(values), size)]


def lanes_in_a_word(format: Format, count: int) -> int:
    """Lanes under 32 bits rest packed, the form that loads and packed arithmetic use."""
    return 1 if format is BOOL else min(count, max(1, 32 // format.bits))


@dataclass(frozen=True)
class Registers:
    """`count` lanes in `parts`, each of which packs the same number. A scalar has one lane."""

    builder: ir.IRBuilder
    format: Format
    count: int
    parts: Sequence[ir.Value]

    @classmethod
    def zeros(cls, builder: ir.IRBuilder, format: Format, count: int) -> "Registers":
        return cls(builder, format, count, [format.llvm(0)] * count)

    def grouped(self, size: int) -> list[ir.Value]:
        """The lanes, `size` to a value."""
        held = self.count // len(self.parts)
        if size < held:
            return [p for part in self.parts for p in split(self.builder, part, held // size)]
        if size > held:
            return [join(self.builder, parts) for parts in batched(self.parts, size // held)]
        return list(self.parts)

    def lanes(self) -> list[ir.Value]:
        return self.grouped(1)

    def words(self) -> list[ir.Value]:
        return self.grouped(lanes_in_a_word(self.format, self.count))

    def holding(self, parts: Sequence[ir.Value], format: Format | None = None) -> "Registers":
        """As many lanes, with other values."""
        return Registers(self.builder, format or self.format, self.count, parts)

    def repeated(self, count: int) -> "Registers":
        """A scalar in every lane; a vector as it is."""
        if self.count == count:
            return self
        return Registers(self.builder, self.format, count, [self.parts[0]] * count)

    def first(self, count: int) -> "Registers":
        if self.count == count:
            return self
        return Registers(self.builder, self.format, count, self.lanes()[:count])


def each(
    emit: Callable[..., ir.Value], *operands: Registers, size: int = 1, format: Format | None = None
) -> Registers:
    """Apply `emit(builder, *values)` to each group of `size` lanes."""
    count = operands[0].count
    padded = [operand.repeated(max(count, size)) for operand in operands]
    groups = zip(*(operand.grouped(size) for operand in padded), strict=True)
    return padded[0].holding([emit(padded[0].builder, *g) for g in groups], format).first(count)
