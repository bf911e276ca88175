"""Any value as 32-bit words, so that it can cross between threads."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import cuda

from .asm import OLDEST_ARCHITECTURE, Instruction
from .compat import cgutils, types
from .convert import convert
from .define import Plan, Value, device_function, extend, plan_call
from .errors import refuse
from .formats import Float8
from .operands import serial_numbers
from .registers import join, split
from .softfloat import I1, I32, I64, as_bits, call, resize
from .transfer import SHARED_SPACE
from .types import Packed, describe, format_of

WHOLE_WARP = 0xFFFFFFFF
_MODES = {"shuffle": 0, "shuffle_up": 1, "shuffle_down": 2, "shuffle_xor": 3}


def require_plain_data(what: str, numba_type: Any) -> None:
    if isinstance(numba_type, types.BaseTuple):
        for item in numba_type:
            require_plain_data(what, item)
    elif format_of(numba_type) is None:
        raise refuse(
            f"{what} takes numbers, vectors and tuples of them, not {describe(numba_type)}"
        )


def map_words(
    builder: ir.IRBuilder, value: ir.Value, change: Callable[[ir.Value], ir.Value]
) -> Any:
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


def _plan_shuffle(name: str, value: Any, lane: Any, mask: Any) -> Plan:
    require_plain_data(f"{name}()", value)
    if not (isinstance(lane, types.Integer) and isinstance(mask, types.Integer)):
        raise refuse(f"{name}() takes an integer lane and mask")

    def emit(value: Value, lane: Value, mask: Value) -> ir.Value:
        builder, pair = value.builder, ir.LiteralStructType([I32, I1])
        before = mask.cast(types.uint32), I32(_MODES[name])
        after = lane.cast(types.int32), I32(0 if name == "shuffle_up" else 31)

        def shuffled(word: ir.Value) -> ir.Value:
            result = call(builder, "llvm.nvvm.shfl.sync.i32", pair, *before, word, *after)
            return builder.extract_value(result, 0)

        return map_words(builder, value.llvm, shuffled)

    return Plan(types.unliteral(value), emit)


def _define_shuffle(name: str, numbas_own: Any) -> Any:
    def rule(value: Any, lane: Any, mask: Any = WHOLE_WARP) -> Plan:
        return _plan_shuffle(name, value, lane, mask)

    def for_what_numba_refuses(mask: Any, value: Any, lane: Any) -> Plan | None:
        if value in (types.float32, types.float64) or isinstance(value, types.Integer):
            return None
        plan = rule(value, lane, mask)
        return Plan(plan.result, lambda mask, value, lane: plan.emit(value, lane, mask))

    extend(numbas_own, (Packed, Float8, types.Float, types.Complex, type(types.bfloat16)))(
        for_what_numba_refuses
    )
    rule.__name__ = name
    return device_function(rule)


shuffle = _define_shuffle("shuffle", cuda.shfl_sync)
shuffle_up = _define_shuffle("shuffle_up", cuda.shfl_up_sync)
shuffle_down = _define_shuffle("shuffle_down", cuda.shfl_down_sync)
shuffle_xor = _define_shuffle("shuffle_xor", cuda.shfl_xor_sync)


@device_function
def accumulator(value: Any) -> Plan:
    """The value, but float32 for a narrower scalar, whose arithmetic Numba leaves to C++."""
    require_plain_data("a reduction or scan", value)
    format = format_of(value)
    if format is None or isinstance(value, Packed) or not format.is_narrow_float:
        return Plan(types.unliteral(value), lambda value: value.llvm)
    return Plan(types.float32, lambda value: convert(value.registers(), format.widened))


@device_function
def cast_like(value: Any, like: Any) -> Plan:
    return Plan(like, lambda value, _: value.cast(like))


@device_function
def combine(operation: Any, a: Any, b: Any) -> Plan:
    """operation(a, b) in a's type, which Numba would widen from int32, or by a literal."""
    plan = plan_call(operation, a, b)

    def emit(_: Value, a: Value, b: Value) -> ir.Value:
        if a.context.typing_context.can_convert(plan.result, a.type) is None:
            raise refuse(f"the operation takes two {a.type} and must return one, not {plan.result}")
        return a.beside(plan.result, plan.emit(a, b)).cast(a.type)

    return Plan(a, emit)


@device_function
def shared_slots(like: Any, count: Any) -> Plan:
    """A shared array of values of any type, which `cuda.shared.array` does not make."""
    array_type = types.Array(like, 1, "C")

    def emit(like: Value, _: Value) -> ir.Value:
        context, builder, element = (
            like.context,
            like.builder,
            like.context.get_data_type(like.type),
        )
        storage, name = (
            ir.ArrayType(element, count.literal_value),
            f"devkit_slots{next(serial_numbers)}",
        )
        variable = cgutils.add_global_variable(builder.module, storage, name, SHARED_SPACE)
        variable.linkage = "internal"  # Numba may link one module in twice.
        variable.align, variable.initializer = 16, storage(ir.Undefined)
        array, size = (
            context.make_array(array_type)(context, builder),
            context.get_abi_sizeof(element),
        )
        context.populate_array(
            array,
            data=builder.addrspacecast(variable, element.as_pointer()),
            shape=[context.get_constant(types.intp, count.literal_value)],
            strides=[context.get_constant(types.intp, size)],
            itemsize=size,
            meminfo=None,
        )
        return array._getvalue()

    return Plan(array_type, emit)


def _word_pointers(words: Value, first: Value) -> Iterator[ir.Value]:
    place = first.cast(types.int64)
    array = words.context.make_array(words.type)(words.context, words.builder, words.llvm)
    while True:
        yield cgutils.get_item_pointer(words.context, words.builder, words.type, array, [place])
        place = words.builder.add(place, place.type(1))


def _visit(value: Value, visit: Callable[[ir.Value], Any]) -> None:
    map_words(value.builder, value.llvm, lambda word: (visit(word), word)[1])


@device_function
def word_count(value: Any) -> Plan:
    def emit(value: Value) -> ir.Value:
        words: list[ir.Value] = []
        _visit(value, words.append)
        return value.context.get_constant(types.int64, len(words))

    return Plan(types.int64, emit)


@device_function
def write_words(words: Any, first: Any, value: Any) -> Plan:
    def emit(words: Value, first: Value, value: Value) -> None:
        pointers = _word_pointers(words, first)
        _visit(value, lambda word: words.builder.store(word, next(pointers)))

    return Plan(types.none, emit)


@device_function
def read_words(words: Any, first: Any, like: Any) -> Plan:
    """Past the L1 cache, since another block wrote them."""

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
