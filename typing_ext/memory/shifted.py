"""A wide load from any element of a row: aligned loads around it, shifted into place."""

import itertools

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function
from ..codegen.models import WIDEST_ACCESS, Chunk
from ..codegen.registers import Registers
from ..codegen.softfloat import I32, I64, call
from ..compat import types
from ..core.errors import refuse
from ..core.formats import UINT32
from ..core.types import Vector, lane_count
from ..vectors.rearrange import reinterpret
from .access import element_format, run_at
from .position import coordinates


def _shifted(
    builder: ir.IRBuilder, words: list[ir.Value], skip: ir.Value, spare: int
) -> list[ir.Value]:
    """Drop `spare` - 1 words, so that the rest start with the one that holds byte `skip`."""
    while spare := spare // 2:
        is_set = builder.icmp_unsigned("!=", builder.and_(skip, I32(4 * spare)), I32(0))
        words = [builder.select(is_set, b, a) for a, b in zip(words, words[spare:], strict=False)]
    return words


@device_function
def load_shifted(array: types.Type, index: types.Type, lanes: types.Type) -> Plan:
    """Load as `load` does, at any alignment and unchecked.

    The row must be contiguous, and hold `lanes` more elements on each side.
    """
    format, count = element_format("load()", array, index), lane_count(lanes)
    size = format.dtype.itemsize
    if count * size < 4:
        raise refuse("load_shifted() reads whole words")
    chunk = Chunk(UINT32, count * size // 4)

    def emit(array: Value, index: Value, _: Value) -> Registers:
        builder, run = array.builder, run_at(array, coordinates(index), count)
        start = builder.gep(run.row, [builder.mul(run.column, I64(size))])
        skip = builder.and_(builder.ptrtoint(start, I32), I32(chunk.bytes - 1))
        first = builder.gep(start, [builder.neg(builder.zext(skip, I64))])
        first = builder.bitcast(first, chunk.llvm.as_pointer())
        places = [I64(i) for i in range(chunk.repeats)]
        if format.real.dtype.itemsize < WIDEST_ACCESS:
            # An aligned run needs no more, so it reads its last chunk again.
            is_aligned = builder.icmp_unsigned("==", skip, I32(0))
            places.append(builder.select(is_aligned, places[-1], I64(chunk.repeats)))
        chunks = [builder.load(builder.gep(first, [p]), align=chunk.bytes) for p in places]
        words = _shifted(builder, chunk.scatter(builder, chunks), skip, chunk.words)
        if format.real.dtype.itemsize < 4:
            bits = builder.shl(skip, I32(3))
            pairs = itertools.pairwise(words)
            words = [call(builder, "llvm.fshr.i32", I32, high, low, bits) for low, high in pairs]
        whole = count * size // 4
        return reinterpret(Registers(builder, UINT32, whole, words[:whole]), format)

    return Plan(Vector(format, count), emit)
