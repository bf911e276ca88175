"""Wide accesses to rows of any width and alignment, which are realigned in registers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from ..codegen.asm import OLDEST_ARCHITECTURE, Instruction, inline_function
from ..codegen.models import Chunk, members, struct_of
from ..codegen.registers import Registers, batched, join, split
from ..codegen.softfloat import I1, I32, I64, call
from ..core.formats import INTEGERS, UINT32, Format
from ..vectors.rearrange import reinterpret
from .transfer import Run, branch

Words = list[ir.Value]
_SHUFFLE_DOWN, _BALLOT = 2, 3
_WITH_A_FLAG, _WHOLE_WARP = ir.LiteralStructType([I32, I1]), I32(-1)
# NVVM would make three instructions of LLVM's own funnel shift.
_FUNNEL = Instruction(
    "funnel_shift",
    "r",
    {OLDEST_ARCHITECTURE: "shf.r.wrap.b32 $0, $1, $2, $3;"},
    lambda builder, low, high, bits: call(builder, "llvm.fshr.i32", I32, high, low, bits),
)


def can_shift(format: Format, count: int) -> bool:
    """Return whether a run moves in chunks of whole words that hold several lanes."""
    return Chunk(format, count).bytes >= max(4, 2 * format.dtype.itemsize)


def as_lanes(builder: ir.IRBuilder, words: Words, format: Format) -> Registers:
    return reinterpret(Registers(builder, UINT32, len(words), words), format)


def shifted_words(
    builder: ir.IRBuilder, words: Words, skip: ir.Value, spare: int, unit: int
) -> Words:
    """Return all but `spare` of the words, starting `skip` bytes on, a multiple of `unit`."""
    count = len(words) - spare
    while spare := spare // 2:
        is_set = builder.icmp_unsigned("!=", builder.and_(skip, I32(4 * spare)), I32(0))
        words = [builder.select(is_set, b, a) for a, b in zip(words, words[spare:], strict=False)]
    if unit < 4:
        bits, pairs = builder.shl(skip, I32(3)), itertools.pairwise(words)
        words = [_FUNNEL(builder, low, high, bits) for low, high in pairs]
    return words[:count]


def _all(builder: ir.IRBuilder, *conditions: ir.Value) -> ir.Value:
    return functools.reduce(builder.and_, conditions)


def _has_bit(builder: ir.IRBuilder, mask: ir.Value, lane: ir.Value) -> ir.Value:
    return builder.trunc(builder.lshr(mask, lane), I1)


@dataclass(frozen=True)
class RaggedRun(Run):
    """A run in a contiguous row, of an array whose bytes lie from `span[0]` up to `span[1]`.

    A load reads the aligned chunks around the run, if they lie in that span. In a store, threads of
    a warp whose runs are neighbours in memory write the chunk between them as one.
    """

    span: Sequence[ir.Value] = ()

    @property
    def _is_realigned(self) -> bool:
        return not self.mask and can_shift(self.format, self.count)

    @property
    def _chunk(self) -> Chunk:
        return Chunk(UINT32, self.count * self.format.dtype.itemsize // 4)

    def load(self, fill: Registers) -> Registers:
        if not self._is_realigned:
            return super().load(fill)
        filler = reinterpret(fill, UINT32).lanes()
        words = self._once("load", RaggedRun._get, filler, len(filler))
        return as_lanes(self.builder, words, self.format)

    def start_load(self, fill: Registers) -> Callable[[], Registers]:
        if not self._is_realigned:
            return super().start_load(fill)
        filler = reinterpret(fill, UINT32).lanes()
        fetched = self._once("fetch", RaggedRun._fetch, filler, len(filler) + self._chunk.words + 1)
        return lambda: as_lanes(self.builder, self._shifted(fetched), self.format)

    def store(self, v: Registers) -> None:
        if self._is_realigned:
            self._once("put", RaggedRun._put, reinterpret(v, UINT32).lanes(), 0)
        else:
            super().store(v)

    def _once(
        self, name: str, body: Callable[..., Words | None], words: Words, results: int
    ) -> Words:
        """Call `body(run, words)` as a function that is written once a module."""

        def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
            row, column, length, low, high, *rest = args
            run = replace(self, builder=builder, row=row, column=column, length=length)
            run = replace(run, span=(low, high), stride=I64(self.format.dtype.itemsize))
            return struct_of(builder, body(run, rest) or [I32(0)])

        args, result = [self.row, self.column, self.length, *self.span, *words], [I32] * results
        name += f"_ragged_{self.format}x{self.count}"
        made = inline_function(
            self.builder, name, ir.LiteralStructType(result or [I32]), args, emit
        )
        return members(self.builder, made)

    def _start(self) -> tuple[ir.Value, ir.Value]:
        """Return a pointer to the first lane, and how many bytes past a chunk's start that is."""
        builder = self.builder
        start = builder.gep(self.row, [builder.mul(self.column, self.stride)])
        return start, builder.and_(builder.ptrtoint(start, I32), I32(self._chunk.bytes - 1))

    def _lanes_inside(self) -> ir.Value:
        builder = self.builder
        column, length = (builder.trunc(x, I32) for x in (self.column, self.length))
        is_inside = builder.icmp_unsigned("<", self.column, self.length)
        return builder.select(is_inside, builder.sub(length, column), I32(0))

    def _read(self, start: ir.Value, *places: int) -> Words:
        builder, chunk = self.builder, self._chunk
        first = builder.bitcast(start, chunk.llvm.as_pointer())
        loads = [builder.load(builder.gep(first, [I64(n)]), align=chunk.bytes) for n in places]
        return chunk.scatter(builder, loads)

    def _fetch(self, filler: Words) -> Words:
        """Return the run's words and a chunk more, and then the bytes to skip in them."""
        builder, chunk, (start, skip) = self.builder, self._chunk, self._start()
        first = builder.gep(start, [builder.neg(builder.zext(skip, I64))])
        address, size = builder.ptrtoint(first, I64), chunk.bytes * chunk.repeats
        last = builder.add(builder.ptrtoint(start, I64), I64(size - 1))
        is_safe = _all(
            builder,
            builder.icmp_unsigned(">=", address, self.span[0]),
            builder.icmp_unsigned("<", builder.or_(last, I64(chunk.bytes - 1)), self.span[1]),
        )
        zeros = [I32(0)] * chunk.words

        def wide() -> Words:
            words = self._read(first, *range(chunk.repeats))
            is_shifted = builder.icmp_unsigned("!=", skip, I32(0))
            extra = branch(
                builder, is_shifted, lambda: self._read(first, chunk.repeats), lambda: zeros
            )
            return [*words, *extra, skip]

        def narrow() -> Words:
            fill, inside = as_lanes(builder, filler, self.format), self._lanes_inside()
            elements = builder.bitcast(start, self.format.llvm.as_pointer())

            def lane(place: int, otherwise: ir.Value) -> ir.Value:
                pointer, size = builder.gep(elements, [I64(place)]), self.format.real.dtype.itemsize
                is_inside = builder.icmp_unsigned(">", inside, I32(place))
                read = lambda: [builder.load(pointer, align=size)]  # noqa: E731
                return branch(builder, is_inside, read, lambda: [otherwise])[0]

            lanes = fill.holding(list(itertools.starmap(lane, enumerate(fill.lanes()))))
            return [*reinterpret(lanes, UINT32).lanes(), *zeros, I32(0)]

        return branch(builder, is_safe, wide, narrow)

    def _shifted(self, fetched: Words) -> Words:
        unit = self.format.real.dtype.itemsize
        return shifted_words(self.builder, fetched[:-1], fetched[-1], self._chunk.words, unit)

    def _get(self, filler: Words) -> Words:
        builder = self.builder
        chunk = self._chunk
        start, skip = self._start()
        inside = self._lanes_inside()
        is_whole = builder.icmp_unsigned(">=", inside, I32(self.count))

        def aligned() -> Words:
            return self._read(start, *range(chunk.repeats))

        def cut(words: Words) -> Words:
            bits, kept = builder.mul(inside, I32(8 * self.format.dtype.itemsize)), []
            for place, (word, fill) in enumerate(zip(words, filler, strict=True)):
                left = builder.sub(bits, I32(32 * place))
                left = builder.select(builder.icmp_signed("<", left, I32(0)), I32(0), left)
                outside = builder.shl(I32(-1), builder.and_(left, I32(31)))
                outside = builder.select(builder.icmp_signed("<", left, I32(32)), outside, I32(0))
                kept.append(builder.xor(word, builder.and_(builder.xor(word, fill), outside)))
            return kept

        def realigned() -> Words:
            words = self._shifted(self._fetch(filler))
            return branch(builder, is_whole, lambda: words, lambda: cut(words))

        is_usual = builder.and_(is_whole, builder.icmp_unsigned("==", skip, I32(0)))
        return branch(builder, is_usual, aligned, realigned)

    def _put(self, words: Words) -> None:
        builder, (start, skip), inside = self.builder, self._start(), self._lanes_inside()
        is_whole = builder.icmp_unsigned(">=", inside, I32(self.count))
        is_usual = builder.and_(is_whole, builder.icmp_unsigned("==", skip, I32(0)))
        active = _active_lanes(builder)
        (is_usual,) = branch(  # A whole warp stays together, since its shuffles are then cheaper.
            builder,
            builder.icmp_unsigned("==", active, _WHOLE_WARP),
            lambda: [builder.icmp_unsigned("==", _ballot(builder, _WHOLE_WARP, is_usual), active)],
            lambda: [is_usual],
        )
        with builder.if_else(is_usual, likely=True) as (usual, other):
            with usual:
                for place, part in enumerate(batched(words, self._chunk.words)):
                    self._store_chunk(start, place, part)
            with other:
                lanes = builder.select(is_whole, I32(self.count), inside)
                size = builder.mul(lanes, I32(self.format.dtype.itemsize))
                self._put_shifted(words, start, skip, size)

    def _store_chunk(self, start: ir.Value, place: int, words: Sequence[ir.Value]) -> None:
        builder, chunk = self.builder, self._chunk
        pointer = builder.gep(builder.bitcast(start, chunk.llvm.as_pointer()), [I64(place)])
        builder.store(chunk.gather(builder, list(words))[0], pointer, align=chunk.bytes)

    def _store_part(self, start: ir.Value, words: Words, size: ir.Value) -> None:
        """Write the first `size` bytes of the words, which are fewer than a chunk."""
        builder, unit = self.builder, INTEGERS["uint", 8 * self.format.real.dtype.itemsize]
        lanes = as_lanes(builder, words, unit).lanes()
        first = builder.bitcast(start, unit.llvm.as_pointer())
        for place, lane in enumerate(lanes[:-1]):
            with builder.if_then(builder.icmp_signed(">", size, I32(place * unit.dtype.itemsize))):
                builder.store(lane, builder.gep(first, [I64(place)]), align=unit.dtype.itemsize)

    def _put_shifted(self, words: Words, start: ir.Value, skip: ir.Value, size: ir.Value) -> None:
        """Write `size` bytes: a head up to the first aligned address, whole chunks, and a tail."""
        builder, chunk, whole = self.builder, self._chunk, 4 * len(words)
        is_whole = builder.icmp_unsigned("==", size, I32(whole))
        address = builder.select(is_whole, builder.ptrtoint(start, I64), I64(0))
        active = _active_lanes(builder)
        meet = functools.partial(_meet, builder, address, whole, words[: chunk.words])
        leads, follows, *theirs = _among(builder, active, meet)

        head = builder.and_(builder.neg(skip), I32(chunk.bytes - 1))
        with builder.if_then(builder.not_(follows)):
            own = builder.select(builder.icmp_unsigned("<", size, head), size, head)
            self._store_part(start, words[: chunk.words], own)

        unit = self.format.real.dtype.itemsize
        moved = shifted_words(builder, words + theirs, head, chunk.words, unit)
        first = builder.gep(start, [builder.zext(head, I64)])
        rest = builder.select(leads, size, builder.sub(size, head))
        tail = moved[: chunk.words]
        for place, part in enumerate(batched(moved, chunk.words)):
            reaches = builder.icmp_signed(">=", rest, I32(place * chunk.bytes))
            tail = [builder.select(reaches, *pair) for pair in zip(part, tail, strict=True)]
            with builder.if_then(builder.icmp_signed(">=", rest, I32((place + 1) * chunk.bytes))):
                self._store_chunk(first, place, part)
        left = builder.and_(rest, I32(chunk.bytes - 1))
        has_tail = (builder.icmp_signed(">", n, I32(0)) for n in (rest, left))
        with builder.if_then(_all(builder, *has_tail)):
            offset = builder.zext(builder.sub(rest, left), I64)
            self._store_part(builder.gep(first, [offset]), tail, left)

        def wait(lanes: ir.Value) -> Words:  # A thread may read back what its neighbour wrote.
            call(builder, "llvm.nvvm.bar.warp.sync", ir.VoidType(), lanes)
            return []

        _among(builder, active, wait)


def _active_lanes(builder: ir.IRBuilder) -> ir.Value:
    return builder.asm(ir.FunctionType(I32, []), "activemask.b32 $0;", "=r", [], True)


def _ballot(builder: ir.IRBuilder, lanes: ir.Value, vote: ir.Value) -> ir.Value:
    votes = call(builder, "llvm.nvvm.vote.sync", _WITH_A_FLAG, lanes, I32(_BALLOT), vote)
    return builder.extract_value(votes, 0)


def _among(builder: ir.IRBuilder, lanes: ir.Value, emit: Callable[[ir.Value], Words]) -> Words:
    """Emit warp operations for some lanes. The assembler checks a mask that is not constant."""
    is_whole = builder.icmp_unsigned("==", lanes, _WHOLE_WARP)
    return branch(builder, is_whole, lambda: emit(_WHOLE_WARP), lambda: emit(lanes))


def _meet(
    builder: ir.IRBuilder, address: ir.Value, size: int, words: Words, active: ir.Value
) -> Words:
    """Return whether the next lane's run adjoins this one, and this one the last, and its words.

    Only the `active` lanes, which happen to be here together, take part. So this may stand in any
    branch. A lane that passes the address 0 adjoins nothing.
    """
    lane = call(builder, "llvm.nvvm.read.ptx.sreg.laneid", I32)

    def from_next(word: ir.Value) -> ir.Value:
        operands = active, I32(_SHUFFLE_DOWN), word, I32(1), I32(31)
        return builder.extract_value(
            call(builder, "llvm.nvvm.shfl.sync.i32", _WITH_A_FLAG, *operands), 0
        )

    following = join(builder, [from_next(half) for half in split(builder, address, 2)])
    adjoins = builder.icmp_unsigned("==", following, builder.add(address, I64(size)))
    leads = builder.and_(adjoins, _has_bit(builder, builder.lshr(active, I32(1)), lane))
    follows = _has_bit(builder, builder.shl(_ballot(builder, active, leads), I32(1)), lane)
    return [leads, follows, *map(from_next, words)]
