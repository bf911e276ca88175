"""Loads for stencils, which stay wide when they are shifted, and follow a mode at the edges."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from llvmlite import ir

from ..codegen.asm import inline_function
from ..codegen.define import Value
from ..codegen.models import Chunk, members, struct_of
from ..codegen.registers import Registers
from ..codegen.softfloat import I1, I64
from .boundaries import folded
from .moved import origin_and_steps
from .operands import fit_of, note_use
from .places import geometry, lane_runs, run_at
from .position import coordinates
from .ragged import RaggedRun, can_shift
from .regular import with_fit
from .shifted import is_in_shared_memory, load_window
from .transfer import Run, align_shared_arrays, branch

Words = list[ir.Value]
# A body takes the array, the place, a step in columns, the fill and the mask.
Body = Callable[[Value, Words, ir.Value, Registers, Words], Words]


def _once_a_module(
    name: str, body: Body, array: Value, place: Words, step: ir.Value, fill: Registers, mask: Words
) -> Registers:
    """Call `body` as a function, since a stencil has many loads of one kind."""
    align_shared_arrays(array.builder.module)
    words = fill.words()

    def emit(builder: ir.IRBuilder, struct: ir.Value, step: ir.Value, *rest: ir.Value) -> ir.Value:
        ends = len(place), len(place) + len(words)
        filler = Registers(builder, fill.format, fill.count, rest[ends[0] : ends[1]])
        inner = Value(array.context, builder, array.type, struct)
        return struct_of(builder, body(inner, [*rest[: ends[0]]], step, filler, [*rest[ends[1] :]]))

    name += (
        f"_{type(array.type).__name__}_{array.type.ndim}d_{fill.format}x{fill.count}"
        + "_masked" * bool(mask)
    )
    result = ir.LiteralStructType([word.type for word in words])
    args = [array.llvm, step, *place, *words, *mask]
    return fill.holding(
        members(array.builder, inline_function(array.builder, name, result, args, emit))
    )


def _one_by_one(runs: Sequence[Run], fill: Registers) -> Words:
    lanes = [run.load_lane(0, x) for run, x in zip(runs, fill.lanes(), strict=True)]
    return fill.holding(lanes).words()


def _aligned_or(run: Run, otherwise: Callable[[], Words]) -> Words:
    builder, chunk = run.builder, Chunk(run.format, run.count)
    is_wide, pointers = run.wide_pointers(chunk)

    def wide() -> Words:
        return chunk.scatter(builder, [builder.load(p, align=chunk.bytes) for p in pointers])

    return branch(builder, is_wide, wide, otherwise)


def _shifted_or(run: Run, distance: ir.Value, otherwise: Callable[[], Words]) -> Words:
    is_whole, lanes = load_window(run, distance)
    return branch(run.builder, is_whole, lanes.words, otherwise)


def load_padded(array: Value, place: Words, fill: Registers, mode: str, mask: Words) -> Registers:
    """Read the run at an index. Its address tells how far it is from an aligned one."""

    def body(array: Value, place: Words, _: ir.Value, fill: Registers, mask: Words) -> Words:
        builder, run = array.builder, run_at(array, place, fill.count, mask=mask)

        def lanes() -> Words:
            return _one_by_one(lane_runs(array, place, run, mode), fill)

        def shifted() -> Words:
            row = builder.udiv(builder.ptrtoint(run.row, I64), I64(run.format.dtype.itemsize))
            # In shared memory, reading a neighbour's element would count as a race.
            length = builder.select(is_in_shared_memory(run), I64(0), run.length)
            return _shifted_or(replace(run, length=length), builder.add(row, run.column), lanes)

        return _aligned_or(run, shifted if can_shift(run.format, run.count) else lanes)

    note_use(array.type, "addressed")
    return _once_a_module(f"load_{mode}", body, with_fit(array, "any"), place, I64(0), fill, mask)


def _moved_along_row(
    run: Run, step: ir.Value, fill: Registers, lanes: Callable[[], Words]
) -> Words:
    builder = run.builder
    if not can_shift(run.format, run.count):
        return _aligned_or(replace(run, is_regular=False), lanes)
    if isinstance(run, RaggedRun):
        (starts_inside, _), (ends_inside, _) = run.element(0), run.element(run.count - 1)
        is_inside = builder.and_(starts_inside, ends_inside)
        return branch(builder, is_inside, lambda: run.load(fill).words(), lanes)
    return _shifted_or(run, step, lanes)


def load_moved(array: Value, at: Value, fill: Registers, mode: str, mask: Words) -> Registers:
    """Read the run at a moved position. The array is broadcast to the position first."""
    note_use(array.type, "addressed")
    builder, (origin, steps), fit = array.builder, origin_and_steps(at), fit_of(array.type)
    array = with_fit(array, fit)
    _, shape, _ = geometry(array)
    rank = len(shape)
    steps = [I64(0)] * rank + steps
    # The mask is 0 for an axis that broadcasts. A select would merge with the step, and hide from
    # NVVM which loads are the same.
    masks = [builder.ashr(builder.sub(I64(1), extent), I64(63)) for extent in shape]
    is_checked = fit != "any"
    if is_checked:
        masks[-1] = I64(-1)
    broadcast = map(builder.and_, coordinates(origin)[-rank:], masks)
    place = list(map(builder.add, broadcast, steps[-rank:]))
    if is_checked and mode != "constant":  # Then only the columns can still be outside.
        for axis, (extent, step) in enumerate(zip(shape[:-1], steps[-rank:], strict=False)):
            stays = builder.icmp_signed("==", step, I64(0))
            place[axis] = builder.select(
                stays, place[axis], *folded(builder, mode, place[axis], extent)
            )
    # An axis that the array lacks has one element, so a step along it leaves the array.
    for step in steps[rank:-rank] if mode == "constant" else ():
        stays = builder.icmp_signed("==", step, I64(0))
        mask = [builder.and_(lane, stays) for lane in mask or [I1(1)] * fill.count]

    def body(array: Value, place: Words, step: ir.Value, fill: Registers, mask: Words) -> Words:
        builder, run = array.builder, run_at(array, place, fill.count, mask=mask)

        def lanes() -> Words:
            runs = lane_runs(array, place, run, mode)
            # A single column broadcasts. In any other mode, every lane lands on it anyway.
            if mode == "constant" and not is_checked:
                is_splat = builder.icmp_signed("==", geometry(array)[1][-1], I64(1))
                runs = [replace(r, column=builder.select(is_splat, step, r.column)) for r in runs]
            return _one_by_one(runs, fill)

        def moved() -> Words:
            return _moved_along_row(run, step, fill, lanes)

        if is_checked and mode != "constant" and not mask:
            run = replace(run, length=geometry(array)[1][-1])
            stays = builder.icmp_signed("==", step, I64(0))
            return branch(builder, stays, lambda: run.load(fill).words(), moved)
        return moved()

    return _once_a_module(f"load_moved_{mode}", body, array, place, steps[-1], fill, mask)
