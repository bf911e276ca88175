"""Where an index outside an axis lands, for each of `np.pad`'s modes."""

from typing import get_args

from llvmlite import ir

from ..codegen.softfloat import I64
from ..core.signatures import Mode
from .transfer import branch

MODES = get_args(Mode)
# By mode that mirrors: how many of the two ends its period does not repeat.
_SKIPPED_ENDS = {"reflect": 2, "symmetric": 0}


def _at_least(builder: ir.IRBuilder, x: ir.Value, least: int) -> ir.Value:
    return builder.select(builder.icmp_signed("<", x, I64(least)), I64(least), x)


def _clamped(builder: ir.IRBuilder, index: ir.Value, extent: ir.Value) -> ir.Value:
    index, last = _at_least(builder, index, 0), builder.sub(extent, I64(1))
    return builder.select(builder.icmp_signed(">", index, last), last, index)


def _modulo(builder: ir.IRBuilder, index: ir.Value, period: ir.Value) -> ir.Value:
    """Return Python's `index % period`. Only an index over a period away needs a division."""

    def raised(x: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_signed("<", x, I64(0)), builder.add(x, period), x)

    is_past = builder.icmp_signed(">=", index, period)
    near = builder.select(is_past, builder.sub(index, period), raised(index))
    is_near = builder.icmp_unsigned("<", near, period)
    return branch(builder, is_near, lambda: [near], lambda: [raised(builder.srem(index, period))])[
        0
    ]


def folded(
    builder: ir.IRBuilder, mode: str, first: ir.Value, extent: ir.Value, count: int = 1
) -> list[ir.Value]:
    """Return where `count` consecutive indices land. On an empty axis they stay outside."""
    if mode == "constant":
        return [builder.add(first, I64(i)) for i in range(count)]
    if mode == "edge":
        # This keeps the sums below from overflowing.
        first = builder.select(builder.icmp_signed(">", first, extent), extent, first)
        return [_clamped(builder, builder.add(first, I64(i)), extent) for i in range(count)]
    period = extent
    if mode in _SKIPPED_ENDS:
        period = builder.sub(builder.add(extent, extent), I64(_SKIPPED_ENDS[mode]))
    period = _at_least(builder, period, 1)
    phases = [_modulo(builder, first, period)]
    while len(phases) < count:
        phase = builder.add(phases[-1], I64(1))
        phases.append(builder.select(builder.icmp_signed("==", phase, period), I64(0), phase))
    if mode == "wrap":
        return phases
    turn = builder.sub(period, I64(int(mode == "symmetric")))
    return [
        builder.select(builder.icmp_signed("<", phase, extent), phase, builder.sub(turn, phase))
        for phase in phases
    ]
