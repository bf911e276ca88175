"""Atomic addition for every format.

An instruction's portable form is a compare-and-swap loop for older GPUs. If every GPU has the
instruction, only the emulator runs that form. It runs one thread at a time, so a load and a store
will do; those functions are named `_in_turn`.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba import cuda

from ..codegen.asm import OLDEST_ARCHITECTURE as ALL
from ..codegen.asm import REGISTERS, Instruction, volatile
from ..codegen.define import Operation, Plan, Value, device_function, template_for
from ..codegen.models import Chunk, members, struct_of
from ..codegen.registers import Registers, batched, concatenate
from ..codegen.softfloat import I8, I16, I32, I64, resize
from ..compat import types
from ..compat.extensions import extend_atomic_add
from ..core import signatures
from ..core.errors import refuse
from ..core.formats import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INTEGERS, Format
from ..core.signatures import called_as
from ..core.types import (
    Packed,
    Vector,
    common_count,
    format_of,
    option,
    require_format,
    shaped_like,
)
from ..vectors.arithmetic import compute
from .access import to_memory
from .moved import Moved
from .operands import note_use
from .places import check_mask, element_format, index_vectors, mask_lanes, run_at, scattered_runs
from .position import Position, coordinates
from .transfer import Run, branch

_OPPOSITES = {"max": "min", "min": "max"}


def _pointer(builder: ir.IRBuilder, address: ir.Value, to: ir.Type) -> ir.Value:
    return builder.inttoptr(address, to.as_pointer())


def _swap_in_turn(
    word: ir.Type, builder: ir.IRBuilder, address: ir.Value, *pair: ir.Value
) -> ir.Value:
    pointer = _pointer(builder, address, word)
    old, (expected, new) = volatile(builder.load(pointer)), (builder.trunc(x, word) for x in pair)
    kept = builder.select(builder.icmp_unsigned("==", old, expected), new, old)
    volatile(builder.store(kept, pointer))
    return builder.zext(old, pair[0].type)


# There is no swap of one byte, so this swaps its word, until only that byte could differ.
_SWAP_BYTE = """{
.reg .b64 base; .reg .b32 place, seen, word, changed; .reg .pred stop;
and.b64 base, $1, -4; cvt.u32.u64 place, $1; and.b32 place, place, 3; shl.b32 place, place, 3;
ld.volatile.b32 seen, [base];
again: mov.b32 word, seen; bfe.u32 changed, word, place, 8; setp.ne.b32 stop, changed, $2;
@stop bra done;
bfi.b32 changed, $3, word, place, 8; atom.cas.b32 seen, [base], word, changed;
setp.eq.b32 stop, seen, word; @!stop bra again;
done: bfe.u32 $0, word, place, 8;
}"""
_SWAPS = {
    word.width: Instruction(
        f"swap{word.width}", letter, {ALL: text}, partial(_swap_in_turn, word), False
    )
    for word, letter, text in (
        (I8, "r", _SWAP_BYTE),
        (I16, "h", "atom.cas.b16 $0, [$1], $2, $3;"),
        (I32, "r", "atom.cas.b32 $0, [$1], $2, $3;"),
    )
}


def _sum(format: Format, count: int, builder: ir.IRBuilder, *words: ir.Value) -> ir.Value:
    return compute("add", *(Registers(builder, format, count, [w]) for w in words)).words()[0]


def _add_in_turn(
    format: Format, count: int, builder: ir.IRBuilder, address: ir.Value, x: ir.Value
) -> ir.Value:
    pointer = _pointer(builder, address, x.type)
    old = volatile(builder.load(pointer))
    volatile(builder.store(_sum(format, count, builder, old, x), pointer))
    return old


def _add_by_swapping(
    format: Format, count: int, builder: ir.IRBuilder, address: ir.Value, x: ir.Value
) -> ir.Value:
    swap = _SWAPS[x.type.width]
    guess, before = volatile(builder.load(_pointer(builder, address, x.type))), builder.block
    again, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(again)
    builder.position_at_end(again)
    old = builder.phi(x.type)
    pair = (
        resize(builder, w, REGISTERS[swap.results], False)
        for w in (old, _sum(format, count, builder, old, x))
    )
    seen = builder.trunc(swap(builder, address, *pair), x.type)
    old.add_incoming(guess, before)
    old.add_incoming(seen, builder.block)
    builder.cbranch(builder.icmp_unsigned("==", seen, old), done, again)
    builder.position_at_end(done)
    return old


def _add_floats_apart(builder: ir.IRBuilder, address: ir.Value, *lanes: ir.Value) -> ir.Value:
    add = _ADDS[FLOAT32, 1]
    return struct_of(
        builder, [add(builder, builder.add(address, I64(4 * i)), x) for i, x in enumerate(lanes)]
    )


def _add_floats_together(count: int) -> str:
    """Return PTX that uses Hopper's vector add in global memory, and scalar adds elsewhere."""
    old, new = ([f"${first + i}" for i in range(count)] for first in (0, count + 1))
    apart = (f"@!wide atom.add.f32 {old[i]}, [${count}+{4 * i}], {new[i]};" for i in range(count))
    return (
        f"{{ .reg .pred wide; isspacep.global wide, ${count}; @wide atom.add.v{count}.f32 "
        f"{{{', '.join(old)}}}, [${count}], {{{', '.join(new)}}}; {' '.join(apart)} }}"
    )


_ADDS: dict[tuple[Format, int], Callable[..., ir.Value]] = {}
for _format, _count, _letter, _first, _suffix in (
    (FLOAT16, 1, "h", ALL, "noftz.f16"),
    (FLOAT16, 2, "r", ALL, "noftz.f16x2"),
    (BFLOAT16, 1, "h", 90, "noftz.bf16"),
    (BFLOAT16, 2, "r", 90, "noftz.bf16x2"),
    (FLOAT32, 1, "f", ALL, "f32"),
    (FLOAT64, 1, "d", ALL, "f64"),
    *(
        (f, 1, "r" if f.bits == 32 else "l", ALL, f"u{f.bits}")
        for f in INTEGERS.values()
        if f.bits > 16
    ),
):
    _portable = partial(_add_in_turn if _first == ALL else _add_by_swapping, _format, _count)
    _native = {_first: f"atom.add.{_suffix} $0, [$1], $2;"}
    _ADDS[_format, _count] = Instruction(
        f"atomic_{_format}x{_count}", _letter, _native, _portable, False
    )
for _count in (2, 4):
    _native = {90: _add_floats_together(_count)}
    _ADDS[FLOAT32, _count] = Instruction(
        f"atomic_f32x{_count}", "f" * _count, _native, _add_floats_apart, False
    )


def _add_at(pointer: ir.Value, v: Registers) -> Registers:
    """Add to contiguous, aligned lanes, and return their old values."""
    builder, format = v.builder, v.format
    size = next((n for n in (4, 2) if not v.count % n and (format, n) in _ADDS), 1)
    add = _ADDS.get((format, size)) or partial(_add_by_swapping, format, 1)
    groups = batched(v.lanes(), size) if format.bits >= 32 else batched(v.grouped(size), 1)
    start, old = builder.ptrtoint(pointer, I64), []
    for i, group in enumerate(groups):
        result = add(builder, builder.add(start, I64(i * size * format.dtype.itemsize)), *group)
        old += members(builder, result) if len(group) > 1 else [result]
    return v.holding(old)


def _add_to_run(run: Run, v: Registers) -> Registers:
    builder = run.builder
    if v.format.part:
        return concatenate(
            *(
                _add_to_element(run, i, v.picked([i]).components()).as_complex()
                for i in range(v.count)
            )
        )

    def lane(i: int) -> ir.Value:
        is_inside, pointer = run.element(i)
        add = lambda: _add_at(pointer, v.picked([i])).lanes()  # noqa: E731
        return branch(builder, is_inside, add, Registers.zeros(builder, v.format, 1).lanes)[0]

    is_wide, pointers = run.wide_pointers(Chunk(v.format, v.count))
    narrow = lambda: v.holding([lane(i) for i in range(v.count)]).words()  # noqa: E731
    return v.holding(branch(builder, is_wide, lambda: _add_at(pointers[0], v).words(), narrow))


def _add_to_element(run: Run, lane: int, v: Registers) -> Registers:
    """Add to the lanes of one element, which is itself a vector or a complex number."""
    builder, (is_inside, pointer) = run.builder, run.element(lane)
    row = builder.bitcast(pointer, I8.as_pointer())
    length = builder.select(is_inside, I64(v.count), I64(0))
    inner = Run(
        builder, v.format, v.count, row, I64(v.format.dtype.itemsize), I64(0), length, False
    )
    return _add_to_run(inner, v)


def _plan_add(array: types.Type, index: types.Type, v: types.Type, mask: types.Type = None) -> Plan:
    element = getattr(array, "dtype", None)
    lanes = element if isinstance(element, Vector) else None
    scalars = array.copy(dtype=lanes.format.real.scalar) if lanes else array
    format = element_format("atomic_add()", scalars, index)
    require_format("atomic_add()", v)
    if format is BOOL or not array.mutable:
        raise refuse("atomic_add() needs a writable array of numbers")
    note_use(array, "assigned")
    if isinstance(index, (Position, Moved)):
        raise refuse("atomic_add() takes an index, such as at.index or at.column, not the position")
    vectors = index_vectors("atomic_add()", index)
    if lanes and (vectors or isinstance(mask, Vector)):
        raise refuse(f"atomic_add() takes one index and one bool for an array of {lanes}")
    shaping = element, *vectors, v, mask
    format, count = lanes.format if lanes else format, common_count("atomic_add()", *shaping)
    check_mask("atomic_add()", mask, count)

    def emit(array: Value, index: Value, v: Value, mask: Value) -> Registers:
        if vectors:
            added, runs = to_memory(v, format, count), scattered_runs(array, index, mask)
            return concatenate(*(_add_to_run(run, added.picked([i])) for i, run in enumerate(runs)))
        run = run_at(array, coordinates(index), count, mask=mask_lanes(mask, count))
        added = to_memory(v, format, count)
        return _add_to_element(run, 0, added) if lanes else _add_to_run(run, added)

    return Plan(shaped_like(format, *shaping), emit)


@called_as(signatures.atomic_add)
@device_function
def atomic_add(
    array: types.Type, index: types.Type, v: types.Type, mask: types.Type = None
) -> Plan:
    """Add to the elements that `store` would write, and return what was there.

    Each lane is atomic by itself. Lanes outside the array, or whose mask is false, add nothing
    and return 0.

    Args:
        array: A global or shared array.
        index: An integer, or a tuple with one for each axis. Any of them may be a vector.
        v: A vector or a scalar. A scalar is added at every lane of the index or mask.
        mask: A comparison's result, or one bool.

    Raises:
        KernelTypeError: The index does not fit the array, or lane counts differ.

    Example:
        dk.atomic_add(histogram, dk.load(pixels, i, 16), 1)
    """
    return _plan_add(array, index, v, mask)


@device_function
def atomic_extreme(array: types.Array, index: types.Type, x: types.Type, kind: types.Type) -> Plan:
    """Make an element the "max" or "min" of itself and `x`, unless it is outside. NaN wins."""
    format, name = element_format("a reduction", array, index), option("kind", kind, _OPPOSITES)
    word = I32 if format.bits == 32 else I64
    note_use(array, "assigned")

    def emit(array: Value, index: Value, x: Value, _: Value) -> None:
        builder, (value,) = array.builder, to_memory(x, format, 1).lanes()
        is_inside, pointer = run_at(array, coordinates(index), 1).element(0)
        pointer, bits = builder.bitcast(pointer, word.as_pointer()), builder.bitcast(value, word)

        def update(kind: str, is_signed: bool) -> list[ir.Value]:
            compare = builder.icmp_signed if is_signed else builder.icmp_unsigned
            seen = builder.load(pointer)  # A stale value costs only a needless atomic.
            with builder.if_then(compare(">" if kind == "max" else "<", bits, seen)):
                builder.atomic_rmw("u" * (not is_signed) + kind, pointer, bits, "monotonic")
            return []

        with builder.if_then(is_inside):
            if not format.is_float:
                update(name, format.kind == "int")
                return
            # Positive floats order as their bits do, and negative ones in reverse.
            winner = word(2 ** (format.bits - 1) - 1 if name == "max" else -1)
            bits = builder.select(builder.fcmp_unordered("uno", value, value), winner, bits)
            is_positive = builder.icmp_signed(">=", bits, word(0))
            opposite = partial(update, _OPPOSITES[name], False)
            branch(builder, is_positive, partial(update, name, True), opposite)

    return Plan(types.none, emit)


def _numba_refuses(array: types.Type, index: types.Type, v: types.Type) -> bool:
    format = format_of(getattr(array, "dtype", None))
    parts = index if isinstance(index, types.BaseTuple) else [index]
    has_vectors = any(isinstance(x, Vector) for x in (*parts, v))
    return bool(
        format
        and (format.part or format.bits < 32 or isinstance(array.dtype, Packed) or has_vectors)
    )


extend_atomic_add(
    template_for(cuda.atomic.add, "cuda.atomic.add", Operation(_plan_add), _numba_refuses)
)
