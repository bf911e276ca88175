"""Hopper's warpgroup product, which holds an accumulator's registers while it runs."""

from collections.abc import Callable

from llvmlite import ir

from ..codegen.asm import emit_ptx
from ..codegen.define import Plan, Value, device_function
from ..codegen.models import members
from ..codegen.softfloat import F32, I32, I64
from ..compat import types
from ..core.types import constant
from .accumulators import Accumulator, slots
from .tiles import PANEL_BYTES, SWIZZLE_ROWS, Layout, SharedTile

_STEP_BYTES = 32  # along K, in one instruction


def is_k_major(a: Layout, b: Layout) -> tuple[bool, bool]:
    return not a.is_transposed, b.is_transposed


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


def _text(count: int, a: Layout, b: Layout) -> str:
    depth = _STEP_BYTES // a.format.dtype.itemsize
    registers = ", ".join(f"${i}" for i in range(count))
    turned = "".join(f", {not k_major:d}" for k_major in is_k_major(a, b)) * (a.format.bits == 16)
    return (
        f"{{ .reg .pred adds; setp.ne.b32 adds, ${count + 2}, 0; wgmma.mma_async.sync.aligned."
        f"m64n{2 * count}k{depth}.f32.{a.format.ptx}.{b.format.ptx} {{{registers}}}, "
        f"${count}, ${count + 1}, adds, 1, 1{turned}; }}"
    )


def _in_place(
    builder: ir.IRBuilder, text: str, held: list[ir.Value], *rest: ir.Value
) -> list[ir.Value]:
    """Emit PTX that updates the `held` registers in place, and return their new values."""
    letters = ["l" if value.type == I64 else "r" for value in rest]
    constraints = ["=f"] * len(held) + letters + [str(i) for i in range(len(held))] + ["~{memory}"]
    operands = [*rest, *held]
    kind = ir.FunctionType(ir.LiteralStructType([F32] * len(held)), [x.type for x in operands])
    return members(builder, builder.asm(kind, text, ",".join(constraints), operands, True))


def _update(sums: Value, change: Callable[[list[ir.Value]], list[ir.Value]]) -> None:
    places = slots(sums)
    for value, place in zip(change(list(map(sums.builder.load, places))), places, strict=True):
        sums.builder.store(value, place)


@device_function
def issue(sums: Accumulator, a: SharedTile, b: SharedTile, accumulate: types.Type) -> Plan:
    """Start multiplying `a` by `b` into `sums`, as one group of instructions for all of K."""
    steps = a.layout.shape[1] * a.layout.format.dtype.itemsize // _STEP_BYTES
    text, majors = _text(sums.registers, a.layout, b.layout), is_k_major(a.layout, b.layout)

    def emit(sums: Value, a: Value, b: Value, accumulate: Value) -> None:
        builder = sums.builder

        def multiply(held: list[ir.Value]) -> list[ir.Value]:
            adds = builder.zext(accumulate.cast(types.boolean), I32)
            emit_ptx(builder, "wgmma.fence.sync.aligned;", "", [], False)
            for step in range(steps):
                tiles = (_descriptor(*pair, step) for pair in zip((a, b), majors, strict=True))
                held = _in_place(builder, text, held, *tiles, I32(1) if step else adds)
            emit_ptx(builder, "wgmma.commit_group.sync.aligned;", "", [], False)
            return held

        _update(sums, multiply)

    return Plan(types.none, emit)


@device_function
def wait(sums: Accumulator, pending: types.Type) -> Plan:
    """Wait until at most `pending` groups are running.

    A wait for all of them also redefines the sums, so that no read of them moves above it.
    """
    count = constant("pending", pending)
    text = f"wgmma.wait_group.sync.aligned {count:d};"

    def emit(sums: Value, _: Value) -> None:
        if count:
            emit_ptx(sums.builder, text, "", [], False)
        else:
            _update(sums, lambda held: _in_place(sums.builder, text, held))

    return Plan(types.none, emit)
