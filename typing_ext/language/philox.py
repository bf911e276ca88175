"""Philox4x32-10 (Salmon et al., 2011), and the counter of each element of an array."""

from llvmlite import ir

from ..codegen.asm import inline_function
from ..codegen.define import Plan, Value, device_function
from ..codegen.models import members, struct_of
from ..codegen.registers import Registers, split
from ..codegen.softfloat import I32, I64
from ..compat import types
from ..core import signatures
from ..core.errors import refuse
from ..core.formats import UINT32
from ..core.signatures import called_as
from ..core.types import Vector, describe, lane_count, lowest_bit
from ..memory.position import Position, coordinates, rank_of
from ..memory.transfer import branch

_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_MIXER = 0x9E3779B97F4A7C15


def _rounds(builder: ir.IRBuilder, *words: ir.Value) -> ir.Value:
    counter, key = words[:4], list(words[4:])
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (
            split(builder, builder.mul(builder.zext(word, I64), I64(multiplier)), 2)
            for word, multiplier in zip(counter[::2], _MULTIPLIERS, strict=True)
        )
        first = builder.xor(builder.xor(high1, counter[1]), key[0])
        counter = first, low1, builder.xor(builder.xor(high0, counter[3]), key[1]), low0
        key = [builder.add(word, I32(step)) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return struct_of(builder, list(counter))


def _block(builder: ir.IRBuilder, *words: ir.Value) -> list[ir.Value]:
    return members(
        builder, inline_function(builder, "philox", ir.LiteralStructType([I32] * 4), words, _rounds)
    )


@called_as(signatures.philox)
@device_function
def philox(counter: types.Type, key: types.Type) -> Plan:
    """Return four random words from a uint32x4 counter and a uint32x2 key."""
    if (counter, key) != (Vector(UINT32, 4), Vector(UINT32, 2)):
        raise refuse(
            f"philox() takes uint32x4 and uint32x2, not {describe(counter)} and {describe(key)}"
        )

    def emit(counter: Value, key: Value) -> Registers:
        lanes = counter.registers()
        return lanes.holding(_block(counter.builder, *lanes.lanes(), *key.registers().lanes()))

    return Plan(counter, emit)


def _block_at(builder: ir.IRBuilder, seed: ir.Value, place: list[ir.Value]) -> list[ir.Value]:
    """Return the four random words for a place in an array.

    The counter holds 32 bits of each of the last four indices, and the rest mixes into the key.
    """
    place = [*[I64(0)] * (4 - len(place)), *place]
    rest = I64(0)
    for part in (*place[:-4], *(builder.lshr(index, I64(32)) for index in place[-4:])):
        rest = builder.mul(builder.add(rest, part), I64(_MIXER))
    counter = [builder.trunc(index, I32) for index in reversed(place[-4:])]
    return _block(builder, *counter, *split(builder, builder.add(seed, rest), 2))


@called_as(signatures.random)
@device_function
def bits(seed: types.Type, index: types.Type, lanes: types.Type = None) -> Plan:
    """Return a random uint32 for the element at `index`, or for `lanes` along the last axis.

    In an epilog stage, `bits(seed, at)` has the stage's lanes.
    """
    if not isinstance(seed, types.Integer):
        raise refuse(f"a seed is an integer, not {describe(seed)}")
    if isinstance(index, Position):
        count = index.count
    else:
        rank_of("index", index)
        count = 1 if lanes == types.none else lane_count(lanes)

    def emit(seed: Value, index: Value, _: Value) -> Registers:
        builder, (*leading, column) = seed.builder, coordinates(index)
        first, skipped = builder.ashr(column, I64(2)), builder.and_(column, I64(3))

        def words(skips: range) -> list[ir.Value]:
            places = (builder.add(first, I64(i)) for i in range((skips[-1] + count + 3) // 4))
            made = [
                w
                for p in places
                for w in _block_at(builder, seed.cast(types.uint64), [*leading, p])
            ]
            chosen = made[:count]
            for skip in skips[1:]:
                is_it = builder.icmp_unsigned("==", skipped, I64(skip))
                chosen = [
                    builder.select(is_it, *pair) for pair in zip(made[skip:], chosen, strict=False)
                ]
            return chosen

        aligned = range(0, 4, min(4, lowest_bit(count)))
        if aligned.step == 1 or isinstance(index.type, Position):
            return Registers(builder, UINT32, count, words(aligned))
        is_aligned = builder.icmp_unsigned(
            "==", builder.and_(column, I64(aligned.step - 1)), I64(0)
        )
        return Registers(
            builder,
            UINT32,
            count,
            branch(builder, is_aligned, lambda: words(aligned), lambda: words(range(4))),
        )

    is_vector = isinstance(index, Position) or lanes != types.none
    return Plan(Vector(UINT32, count) if is_vector else types.uint32, emit)
