"""The IR that moves a run of lanes between registers and a row of an array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from ..codegen.asm import inline_function
from ..codegen.models import WIDEST_ACCESS, Chunk, members, struct_of
from ..codegen.registers import Registers
from ..codegen.softfloat import I1, I64
from ..core.formats import Format

SHARED_SPACE = 3


def branch(
    builder: ir.IRBuilder,
    usual: ir.Value,
    then: Callable[[], list[ir.Value]],
    otherwise: Callable[[], list[ir.Value]],
) -> list[ir.Value]:
    """Emit an if-else on the likely condition `usual`, and return the values of the arm taken."""
    arms = []
    with builder.if_else(usual, likely=True) as blocks:
        for block, arm in zip(blocks, (then, otherwise), strict=True):
            with block:
                arms.append((arm(), builder.block))
    merged = [builder.phi(value.type) for value in arms[0][0]]
    for values, block in arms:
        for phi, value in zip(merged, values, strict=True):
            phi.add_incoming(value, block)
    return merged


@dataclass(frozen=True)
class Run:
    """`count` lanes from `column` on, in a row that has `length` elements `stride` bytes apart.

    A row outside the array has length 0. If there is a `mask`, its false lanes count as outside.
    """

    builder: ir.IRBuilder
    format: Format
    count: int
    row: ir.Value
    stride: ir.Value
    column: ir.Value
    length: ir.Value
    is_regular: bool
    is_invariant: bool = False
    mask: Sequence[ir.Value] = ()

    def load(self, fill: Registers) -> Registers:
        return Run.start_load(self, fill)()

    def start_load(self, fill: Registers) -> Callable[[], Registers]:
        """Emit the accesses, and return the function that emits what must wait for them.

        In a subclass, lanes past the row's end need not get the fill.
        """
        words = self._call("load", fill, Run._load)
        return lambda: fill.holding(members(self.builder, words))

    def store(self, v: Registers) -> None:
        self._call("store", v, Run._store)

    def _call(self, name: str, v: Registers, body: Callable[..., ir.Value | None]) -> ir.Value:
        align_shared_arrays(self.builder.module)

        def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value | None:
            (row, stride, column, length), end = args[:4], 4 + len(words)
            run = replace(self, builder=builder, row=row, stride=stride, mask=args[end:])
            run = replace(run, column=column, length=length)
            return body(run, Registers(builder, self.format, self.count, args[4:end]))

        words = v.words()
        result = ir.LiteralStructType([w.type for w in words]) if name == "load" else ir.VoidType()
        args = [self.row, self.stride, self.column, self.length, *words, *self.mask]
        return inline_function(
            self.builder,
            f"{name}_{self.format}x{self.count}"
            + "_regular" * self.is_regular
            + "_invariant" * self.is_invariant
            + "_masked" * bool(self.mask),
            result,
            args,
            emit,
        )

    def _load(self, fill: Registers) -> ir.Value:
        builder, chunk = self.builder, Chunk(self.format, self.count)
        is_wide, pointers = self.wide_pointers(chunk)

        def wide() -> list[ir.Value]:
            loads = [builder.load(pointer, align=chunk.bytes) for pointer in pointers]
            for load in loads if self.is_invariant else ():  # It may move above barriers.
                load.set_metadata("invariant.load", builder.module.add_metadata([]))
            return chunk.scatter(builder, loads)

        def narrow() -> list[ir.Value]:
            return fill.holding([self.load_lane(*x) for x in enumerate(fill.lanes())]).words()

        return struct_of(
            builder, branch(builder, is_wide, wide, fill.words if self.is_regular else narrow)
        )

    def _store(self, v: Registers) -> None:
        builder, chunk = self.builder, Chunk(self.format, self.count)
        is_wide, pointers = self.wide_pointers(chunk)
        with builder.if_else(is_wide, likely=True) as (wide, narrow):
            with wide:
                for value, pointer in zip(chunk.gather(builder, v.words()), pointers, strict=True):
                    builder.store(value, pointer, align=chunk.bytes)
            with narrow:
                for i, lane in enumerate(() if self.is_regular else v.lanes()):
                    self.store_lane(i, lane)

    def load_lane(self, lane: int, fill: ir.Value) -> ir.Value:
        builder, size = self.builder, self.format.real.dtype.itemsize
        is_inside, pointer = self.element(lane)
        return branch(
            builder, is_inside, lambda: [builder.load(pointer, align=size)], lambda: [fill]
        )[0]

    def store_lane(self, lane: int, x: ir.Value) -> None:
        is_inside, pointer = self.element(lane)
        with self.builder.if_then(is_inside):
            self.builder.store(x, pointer, align=self.format.real.dtype.itemsize)

    def wide_pointers(self, chunk: Chunk) -> tuple[ir.Value, list[ir.Value]]:
        """Return whether the run is whole, contiguous and aligned, and pointers to its chunks."""
        builder, size = self.builder, I64(self.format.dtype.itemsize)
        start = builder.gep(self.row, [builder.mul(self.column, size)])
        is_wide = I1(1)
        if not self.is_regular:
            offset = builder.and_(builder.ptrtoint(start, I64), I64(chunk.bytes - 1))
            last = builder.add(self.column, I64(self.count - 1))
            for condition in (
                builder.icmp_unsigned("==", offset, I64(0)),
                # A negative column, seen as unsigned, is larger than any length.
                builder.icmp_unsigned("<", self.column, self.length),
                builder.icmp_unsigned("<", last, self.length),
                builder.icmp_signed("==", self.stride, size),
                *self.mask,
            ):
                is_wide = builder.and_(is_wide, condition)
        first = builder.bitcast(start, chunk.llvm.as_pointer())
        return is_wide, [builder.gep(first, [I64(i)]) for i in range(chunk.repeats)]

    def element(self, lane: int) -> tuple[ir.Value, ir.Value]:
        """Return whether a lane is inside the row, and a pointer to it."""
        builder = self.builder
        column = builder.add(self.column, I64(lane))
        pointer = builder.gep(self.row, [builder.mul(column, self.stride)])
        is_inside = builder.icmp_unsigned("<", column, self.length)
        if self.mask:
            is_inside = builder.and_(is_inside, self.mask[lane])
        return is_inside, builder.bitcast(pointer, self.format.llvm.as_pointer())


def align_shared_arrays(module: ir.Module) -> None:
    """Align shared arrays for wide accesses. Numba aligns them only to their element."""
    for value in module.global_values:
        if getattr(value, "addrspace", 0) == SHARED_SPACE:
            value.align = max(value.align or 1, WIDEST_ACCESS)
