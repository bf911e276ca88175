"""A wide load from any element of a row: aligned loads around it, shifted into place."""

import functools
from dataclasses import replace

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function
from ..codegen.models import WIDEST_ACCESS, Chunk
from ..codegen.registers import Registers
from ..codegen.softfloat import I1, I8, I32, I64, call
from ..compat import cgutils, types
from ..core.errors import refuse
from ..core.formats import UINT32, Format
from ..core.types import Vector, lane_count
from .places import element_format, run_at
from .position import coordinates
from .ragged import as_lanes, shifted_words
from .transfer import Run

_GLOBAL_SPACE = 1


def _lanes_from(
    builder: ir.IRBuilder, chunks: list[ir.Value], skip: ir.Value, format: Format, count: int
) -> Registers:
    """Return the `count` lanes that start `skip` bytes into the chunks."""
    chunk, unit = Chunk(UINT32, count * format.dtype.itemsize // 4), format.real.dtype.itemsize
    words = shifted_words(builder, chunk.scatter(builder, chunks), skip, chunk.words, unit)
    return as_lanes(builder, words, format)


def _spare_bytes(builder: ir.IRBuilder) -> ir.Value:
    """Return the address of a chunk that any thread may read."""
    name, module = "devkit_spare_bytes", builder.module
    if name not in module.globals:
        content = ir.ArrayType(I8, WIDEST_ACCESS)
        variable = cgutils.add_global_variable(module, content, name, _GLOBAL_SPACE)
        variable.linkage, variable.align = "internal", WIDEST_ACCESS
        variable.initializer = content(None)
    first = builder.bitcast(module.globals[name], I8.as_pointer(_GLOBAL_SPACE))
    return builder.addrspacecast(first, I8.as_pointer())


def is_in_shared_memory(run: Run) -> ir.Value:
    """Return whether the run's first lane is inside its row, and lies in shared memory."""
    builder, (is_inside, pointer) = run.builder, run.element(0)
    pointer = builder.bitcast(pointer, I8.as_pointer())
    pointer = builder.select(is_inside, pointer, _spare_bytes(builder))
    return call(builder, "llvm.nvvm.isspacep.shared", I1, pointer)


def load_window(run: Run, distance: ir.Value) -> tuple[ir.Value, Registers]:
    """Read the chunks around a run that starts `distance` lanes after an aligned element.

    Return whether they all lie aligned in the row, and the run's lanes if so. A chunk that does
    not is read from spare bytes. That needs no branch, so NVVM merges the loads of neighbouring
    runs, and all of them are in flight at once.
    """
    builder, size = run.builder, run.format.dtype.itemsize
    chunk = Chunk(UINT32, run.count * size // 4)
    lanes, spare = chunk.bytes // size, _spare_bytes(builder)
    skipped = builder.and_(distance, I64(lanes - 1))
    first, conditions, chunks = builder.sub(run.column, skipped), [], []
    for i in range(chunk.repeats + 1):
        part = replace(run, count=lanes, column=builder.add(first, I64(i * lanes)), mask=())
        is_wide, (pointer, *_) = part.wide_pointers(chunk)
        if run.is_regular:  # The host has checked all but the edges.
            is_wide = builder.icmp_unsigned("<", part.column, part.length)
        pointer = builder.select(is_wide, pointer, builder.bitcast(spare, pointer.type))
        conditions.append(is_wide)
        chunks.append(builder.load(pointer, align=chunk.bytes))
    conditions[-1] = builder.or_(conditions[-1], builder.icmp_unsigned("==", skipped, I64(0)))
    skip = builder.trunc(builder.mul(skipped, I64(size)), I32)
    is_whole = functools.reduce(builder.and_, [*conditions, *run.mask])
    return is_whole, _lanes_from(builder, chunks, skip, run.format, run.count)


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
        # An aligned run needs no more, so it reads its last chunk again.
        is_aligned = builder.icmp_unsigned("==", skip, I32(0))
        places.append(builder.select(is_aligned, places[-1], I64(chunk.repeats)))
        chunks = [builder.load(builder.gep(first, [p]), align=chunk.bytes) for p in places]
        return _lanes_from(builder, chunks, skip, format, count)

    return Plan(Vector(format, count), emit)
