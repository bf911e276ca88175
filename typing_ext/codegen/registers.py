"""A vector while its IR is being written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from ..core.formats import BOOL, COMPLEX, FLOAT16, FLOAT32, Format
from ..core.types import lowest_bit

_PLACES = ir.IntType(32)(0), ir.IntType(32)(1)


def split(builder: ir.IRBuilder, word: ir.Value, count: int) -> list[ir.Value]:
    """Split an integer into `count` equal parts, lowest first."""
    part = ir.IntType(word.type.width // count)
    return [
        builder.trunc(builder.lshr(word, word.type(i * part.width)) if i else word, part)
        for i in range(count)
    ]


def join(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    """Join integers of one width into a wider one, lowest first."""
    width = parts[0].type.width
    whole = ir.IntType(width * len(parts))
    word = builder.zext(parts[0], whole)
    for i, part in enumerate(parts[1:], 1):
        word = builder.or_(word, builder.shl(builder.zext(part, whole), whole(i * width)))
    return word


def batched(values: Sequence[ir.Value], size: int) -> list[Sequence[ir.Value]]:
    return [values[i : i + size] for i in range(0, len(values), size)]


def lanes_in_a_word(format: Format, count: int) -> int:
    """Return how many lanes share a register. Loads and arithmetic use narrow lanes packed."""
    return 1 if format is BOOL else min(lowest_bit(count), max(1, 32 // format.bits))


@dataclass(frozen=True)
class Registers:
    """`count` lanes, spread evenly over the LLVM values in `parts`. A scalar has one lane."""

    builder: ir.IRBuilder
    format: Format
    count: int
    parts: Sequence[ir.Value]

    @classmethod
    def zeros(cls, builder: ir.IRBuilder, format: Format, count: int) -> "Registers":
        return cls(builder, format, count, [format.llvm(None)] * count)

    def grouped(self, size: int) -> list[ir.Value]:
        """Return the lanes, packed `size` to a value."""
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
        """Return the same number of lanes with other values, and optionally another format."""
        return Registers(self.builder, format or self.format, self.count, parts)

    def repeated(self, count: int) -> "Registers":
        """Broadcast a scalar to `count` lanes. A vector of that many is returned as it is."""
        if self.count == count:
            return self
        return Registers(self.builder, self.format, count, [self.parts[0]] * count)

    def padded(self, multiple: int) -> "Registers":
        """Repeat the last lane until the number of lanes is a multiple of `multiple`."""
        extra = -self.count % multiple
        return self.picked([*range(self.count), *[-1] * extra]) if extra else self

    def components(self) -> "Registers":
        """Return complex lanes as twice as many real ones, each real part before its imaginary."""
        builder, part, parts = self.builder, self.format.real, self.parts
        if part is FLOAT32:
            parts = [builder.bitcast(x, part.llvm) for z in parts for x in split(builder, z, 2)]
        elif part is not FLOAT16:
            parts = [builder.extract_element(z, _PLACES[i]) for z in parts for i in (0, 1)]
        return Registers(builder, part, 2 * self.count, parts)

    def as_complex(self) -> "Registers":
        """Pair up real lanes as complex ones, which reverses `components`."""
        builder, format = self.builder, COMPLEX[self.format]

        def pair(parts: Sequence[ir.Value]) -> ir.Value:
            if self.format is FLOAT32:
                return join(builder, [builder.bitcast(x, ir.IntType(32)) for x in parts])
            low = builder.insert_element(format.llvm(None), parts[0], _PLACES[0])
            return builder.insert_element(low, parts[1], _PLACES[1])

        lanes = self.grouped(2) if self.format is FLOAT16 else map(pair, batched(self.lanes(), 2))
        return Registers(builder, format, self.count // 2, list(lanes))

    def picked(self, places: Sequence[int]) -> "Registers":
        lanes = self.lanes()
        return Registers(self.builder, self.format, len(places), [lanes[i] for i in places])

    def first(self, count: int) -> "Registers":
        return self if self.count == count else self.picked(range(count))


def concatenate(*pieces: Registers) -> Registers:
    lanes = [lane for piece in pieces for lane in piece.lanes()]
    return Registers(pieces[0].builder, pieces[0].format, len(lanes), lanes)


def make_complex(real: Registers, imaginary: Registers) -> Registers:
    places = [i + half for i in range(real.count) for half in (0, real.count)]
    return concatenate(real, imaginary).picked(places).as_complex()


def complex_part(z: Registers, which: int) -> Registers:
    """Return the real parts if `which` is 0, and the imaginary parts if it is 1."""
    return z.components().picked(range(which, 2 * z.count, 2))


def each(
    emit: Callable[..., ir.Value], *operands: Registers, size: int = 1, format: Format | None = None
) -> Registers:
    """Apply `emit(builder, *values)` to each group of `size` lanes."""
    count = operands[0].count
    padded = [operand.repeated(count).padded(size) for operand in operands]
    groups = zip(*(operand.grouped(size) for operand in padded), strict=True)
    return padded[0].holding([emit(padded[0].builder, *g) for g in groups], format).first(count)
