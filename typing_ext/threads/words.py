"""Splitting any value into 32-bit words, so that it can cross between threads."""

from collections.abc import Callable, Iterable, Iterator

from llvmlite import ir

from ..codegen.asm import OLDEST_ARCHITECTURE, Instruction
from ..codegen.define import Plan, Value, device_function
from ..codegen.registers import join, split
from ..codegen.softfloat import I32, I64, as_bits, resize
from ..compat import cgutils, types
from ..core.errors import refuse
from ..core.types import describe, format_of


def require_plain_data(what: str, numba_type: types.Type) -> None:
    if isinstance(numba_type, types.BaseTuple):
        for item in numba_type:
            require_plain_data(what, item)
    elif format_of(numba_type) is None:
        raise refuse(
            f"{what} takes numbers, vectors and tuples of them, not {describe(numba_type)}"
        )


def map_words(
    builder: ir.IRBuilder, value: ir.Value, change: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """Return the value with `change` applied to each of its 32-bit words."""
    kind = value.type
    if isinstance(kind, ir.VectorType):
        for place in map(I32, range(kind.count)):
            element = map_words(builder, builder.extract_element(value, place), change)
            value = builder.insert_element(value, element, place)
    elif isinstance(kind, ir.Aggregate):
        for i in range(len(kind)):
            value = builder.insert_value(
                value, map_words(builder, builder.extract_value(value, i), change), i
            )
    elif (bits := as_bits(builder, value)).type.width == 64:
        value = builder.bitcast(join(builder, list(map(change, split(builder, bits, 2)))), kind)
    else:
        value = builder.bitcast(
            resize(builder, change(resize(builder, bits, I32, False)), bits.type, False), kind
        )
    return value


def _word_pointers(words: Value, first: Value) -> Iterator[ir.Value]:
    place = first.cast(types.int64)
    array = words.context.make_array(words.type)(words.context, words.builder, words.llvm)
    while True:
        yield cgutils.get_item_pointer(words.context, words.builder, words.type, array, [place])
        place = words.builder.add(place, place.type(1))


def words_of(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    """Return the value's 32-bit words, in the order in which `map_words` meets them."""
    words: list[ir.Value] = []

    def note(word: ir.Value) -> ir.Value:
        words.append(word)
        return word

    map_words(builder, value, note)
    return words


def with_words(builder: ir.IRBuilder, like: ir.Value, words: Iterable[ir.Value]) -> ir.Value:
    """Return the value of `like`'s type that consists of these words."""
    remaining = iter(words)
    return map_words(builder, like, lambda _: next(remaining))


@device_function
def word_count(value: types.Type) -> Plan:
    return Plan(types.int64, lambda value: I64(len(words_of(value.builder, value.llvm))))


@device_function
def write_words(words: types.Array, first: types.Integer, value: types.Type) -> Plan:
    """Write a value to a uint32 array, from index `first` on."""

    def emit(words: Value, first: Value, value: Value) -> None:
        pointers = _word_pointers(words, first)

        def write(word: ir.Value) -> ir.Value:
            words.builder.store(word, next(pointers))
            return word

        map_words(value.builder, value.llvm, write)

    return Plan(types.none, emit)


@device_function
def read_words(words: types.Array, first: types.Integer, like: types.Type) -> Plan:
    """Read a value of `like`'s type, bypassing the L1 cache since another block wrote it."""

    def emit(words: Value, first: Value, like: Value) -> ir.Value:
        builder, pointers = words.builder, _word_pointers(words, first)

        def read(_: ir.Value) -> ir.Value:
            address = builder.ptrtoint(next(pointers), I64)
            return _READ_COHERENTLY(builder, address)

        return map_words(builder, like.llvm, read)

    return Plan(like, emit)


_READ_COHERENTLY = Instruction(
    "load_volatile",
    "r",
    {OLDEST_ARCHITECTURE: "ld.volatile.b32 $0, [$1];"},
    lambda builder, address: builder.load(builder.inttoptr(address, I32.as_pointer())),
    is_pure=False,
)
