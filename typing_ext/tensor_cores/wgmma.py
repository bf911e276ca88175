"""Hopper's warpgroup product, which holds an accumulator's registers while it runs."""

from collections.abc import Callable

from llvmlite import ir

from ..codegen.asm import emit_ptx
from ..codegen.define import Plan, Value, device_function
from ..codegen.models import members
from ..codegen.softfloat import F32, I32, I64
from ..compat import types
from ..core.formats import FLOAT32, INTEGERS
from ..core.types import Vector, constant
from .accumulators import Accumulator, slots
from .fragments import Fragments
from .tiles import PANEL_BYTES, SWIZZLE_ROWS, Layout, SharedTile

_STEP_BYTES = 32  # along K, in one instruction
_KINDS = {FLOAT32: "tf32", INTEGERS["int", 8]: "s8"}


def _descriptor(tile: Value, k_major: bool, step: int) -> ir.Value:
    """Return the 64-bit matrix descriptor of a tile, for one step along K."""
    builder, layout = tile.builder, tile.type.layout
    panel_bytes = layout.panel_rows * PANEL_BYTES
    if k_major:
        panel, within = divmod(step * _STEP_BYTES, PANEL_BYTES)
        offset = panel * panel_bytes + within
    else:
        offset = step * _STEP_BYTES // layout.format.dtype.itemsize * PANEL_BYTES
    # The start and the strides between panels and between groups of 8 rows count 16-byte units.
    start = builder.lshr(builder.and_(tile.llvm, I32(0x3FFFF)), I32(4))
    low = builder.add(start, I32((offset >> 4) + ((1 if k_major else panel_bytes >> 4) << 16)))
    wide_swizzle = 1 << 62
    return builder.or_(
        builder.zext(low, I64), I64(SWIZZLE_ROWS * PANEL_BYTES >> 4 << 32 | wide_swizzle)
    )


def _text(sums: Accumulator, a: Layout | Vector | Fragments, b: Layout) -> str:
    """Return the PTX, whose operands are the sums, a's descriptor or words, b's, and a flag."""
    count, depth = sums.count, _STEP_BYTES // b.format.dtype.itemsize
    words = 1 if isinstance(a, Layout) else 4
    held, left = (
        ", ".join(f"${i}" for i in n) for n in (range(count), range(count, count + words))
    )
    kinds = ".".join(_KINDS.get(format, format.ptx) for format in (a.format, b.format))
    turns = [a.is_transposed] if isinstance(a, Layout) else []
    options = ", 1, 1" * sums.format.is_float
    options += "".join(f", {turn:d}" for turn in (*turns, not b.is_transposed)) * (
        b.format.bits == 16
    )
    return (
        f"{{ .reg .pred adds; setp.ne.b32 adds, ${count + words + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}."
        f"{'f32' if sums.format.is_float else 's32'}.{kinds} {{{held}}}, "
        f"{left if words == 1 else f'{{{left}}}'}, ${count + words}, adds{options}; }}"
    )


def _in_place(
    builder: ir.IRBuilder, text: str, held: list[ir.Value], *rest: ir.Value
) -> list[ir.Value]:
    """Emit PTX that updates the `held` registers in place, and return their new values."""
    letters = ["l" if value.type == I64 else "r" for value in rest]
    constraints = (
        ["=f" if held[0].type == F32 else "=r"] * len(held)
        + letters
        + [str(i) for i in range(len(held))]
        + ["~{memory}"]
    )
    operands = [*rest, *held]
    kind = ir.FunctionType(ir.LiteralStructType([x.type for x in held]), [x.type for x in operands])
    return members(builder, builder.asm(kind, text, ",".join(constraints), operands, True))


def _update(sums: Value, change: Callable[[list[ir.Value]], list[ir.Value]]) -> None:
    places = slots(sums)
    for value, place in zip(change(list(map(sums.builder.load, places))), places, strict=True):
        sums.builder.store(value, place)


@device_function
def issue(
    sums: Accumulator, a: SharedTile | Vector | Fragments, b: SharedTile, accumulate: types.Type
) -> Plan:
    """Start multiplying `a` by `b` into `sums`, as one group of instructions for all of K."""
    steps = b.layout.shape[0] * b.layout.format.dtype.itemsize // _STEP_BYTES
    text = _text(sums, a.layout if isinstance(a, SharedTile) else a, b.layout)

    def first_operand(a: Value, step: int) -> list[ir.Value]:
        if isinstance(a.type, Fragments):
            return [
                w for piece in a.type.read(a)[2 * step :][:2] for w in piece.registers().words()
            ]
        if isinstance(a.type, Vector):
            return a.registers().words()[4 * step : 4 * step + 4]
        return [_descriptor(a, not a.type.layout.is_transposed, step)]

    def emit(sums: Value, a: Value, b: Value, accumulate: Value) -> None:
        builder = sums.builder

        def multiply(held: list[ir.Value]) -> list[ir.Value]:
            adds = builder.zext(accumulate.cast(types.boolean), I32)
            emit_ptx(builder, "wgmma.fence.sync.aligned;", "", [], False)
            for step in range(steps):
                tiles = *first_operand(a, step), _descriptor(b, b.type.layout.is_transposed, step)
                held = _in_place(builder, text, held, *tiles, I32(1) if step else adds)
            emit_ptx(builder, "wgmma.commit_group.sync.aligned;", "", [], False)
            return held

        _update(sums, multiply)

    return Plan(types.none, emit)


@device_function
def wait(sums: Accumulator, pending: types.Type, is_done: types.Type) -> Plan:
    """Wait until at most `pending` groups are running.

    If the sums are then done, it redefines them, so that no read of them moves above it.
    """
    count = constant("pending", pending)
    text = f"wgmma.wait_group.sync.aligned {count:d};"

    def emit(sums: Value, *_: Value) -> None:
        if not constant("is_done", is_done):
            emit_ptx(sums.builder, text, "", [], False)
        else:
            _update(sums, lambda held: _in_place(sums.builder, text, held))

    return Plan(types.none, emit)
