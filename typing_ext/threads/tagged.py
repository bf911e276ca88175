"""Passing values between running blocks with no fence.

Each 32-bit word of a value travels in a 64-bit cell together with a tag. An aligned cell is read
and written whole, so a reader that finds one tag in all the cells has the value that came with it.
"""

import functools

from llvmlite import ir

from ..codegen.asm import OLDEST_ARCHITECTURE, Instruction
from ..codegen.define import Plan, Value, device_function
from ..codegen.registers import join, split
from ..codegen.softfloat import I32, I64
from ..compat import types
from ..memory.transfer import branch
from .words import with_words, words_of

CELL_BYTES = 8


def _load_if(builder: ir.IRBuilder, address: ir.Value, is_wanted: ir.Value) -> ir.Value:
    pointer = builder.inttoptr(address, I64.as_pointer())
    condition = builder.icmp_unsigned("!=", is_wanted, I32(0))
    return branch(builder, condition, lambda: [builder.load(pointer)], lambda: [I64(0)])[0]


def _store(builder: ir.IRBuilder, address: ir.Value, cell: ir.Value) -> None:
    builder.store(cell, builder.inttoptr(address, I64.as_pointer()))


# A predicate in place of a branch lets several of these loads be in flight at once.
_LOAD_IF = Instruction(
    "load_cell",
    "l",
    {
        OLDEST_ARCHITECTURE: "{ .reg .pred wanted; setp.ne.b32 wanted, $2, 0; mov.b64 $0, 0;"
        " @wanted ld.relaxed.gpu.global.b64 $0, [$1]; }"
    },
    _load_if,
    is_pure=False,
)
_STORE = Instruction(
    "store_cell", "", {OLDEST_ARCHITECTURE: "st.relaxed.gpu.global.b64 [$0], $1;"}, _store, False
)


def _cell(address: Value, number: int) -> ir.Value:
    return address.builder.add(address.cast(types.int64), I64(number * CELL_BYTES))


@device_function
def write_tagged(address: types.Integer, tag: types.Integer, value: types.Type) -> Plan:
    """Write a value and its 32-bit tag to the cells from a global address on."""

    def emit(address: Value, tag: Value, value: Value) -> None:
        builder = value.builder
        for number, word in enumerate(words_of(builder, value.llvm)):
            _STORE(builder, _cell(address, number), join(builder, [word, tag.cast(types.uint32)]))

    return Plan(types.none, emit)


@device_function
def read_tagged(address: types.Integer, like: types.Type, is_wanted: types.Type = True) -> Plan:
    """Return the tag and the value, of `like`'s type, in the cells from a global address on.

    The tag is 0 if the cells disagree, or if `is_wanted` is false, which reads nothing.
    """
    result = types.BaseTuple.from_types([types.uint32, types.unliteral(like)])

    def emit(address: Value, like: Value, is_wanted: Value) -> ir.Value:
        builder = like.builder
        flag = builder.zext(is_wanted.cast(types.boolean), I32)
        count = len(words_of(builder, like.llvm))
        cells = [_LOAD_IF(builder, _cell(address, number), flag) for number in range(count)]
        words, tags = zip(*(split(builder, cell, 2) for cell in cells), strict=True)
        tag = functools.reduce(
            lambda a, b: builder.select(builder.icmp_unsigned("==", a, b), a, I32(0)), tags
        )
        value = with_words(builder, like.llvm, words)
        return like.context.make_tuple(builder, result, [tag, value])

    return Plan(result, emit)
