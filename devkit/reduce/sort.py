"""`block_sort`: a stable sort of any keys, made of sorts of 32-bit words.

Each round sorts words that hold a digit of a key above the key's place, which keeps equal digits in
order, and then fetches keys and values from those places. Rounds go from the lowest digit up.
"""

import functools

import numpy as np
from llvmlite import ir
from numba import cuda

from typing_ext.codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    inlined,
    plan_call,
)
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.errors import refuse
from typing_ext.core.formats import BOOL, Format
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector, constant, count_of, describe, format_of
from typing_ext.threads.faults import require_block
from typing_ext.threads.planes import map_planes
from typing_ext.threads.words import require_plain_data
from typing_ext.vectors.convert import convert
from typing_ext.vectors.rearrange import reinterpret

from .. import signatures
from .bitonic import Network, steps_of
from .sort_keys import bits_format, coding_of, word_format

_MOST_THREADS = 1024
_MOST_KEYS = 8192  # Twice as many would not fit in a kernel's 48 KB of static shared memory.


@functools.cache
def _sorter(network: Network, format: Format, has_values: bool) -> DeviceFunction:
    sort_words, own_slots, fetch = steps_of(network)
    encode, decode, loses_bits = coding_of(format)
    place_bits = max(1, network.slot(network.size - 1).bit_length())
    key_bits, digit_bits, places = format.bits, 32 - place_bits, np.uint32(2**place_bits - 1)
    may_decode, is_float = not has_values and key_bits <= 32, format.is_float
    may_skip, digit = not (is_float or may_decode) and key_bits > digit_bits, 2**digit_bits - 1

    def sort(
        bits: hints.Vector, values: hints.Data, descending: bool
    ) -> tuple[hints.Vector, hints.Data]:
        # Equal keys with equal bits need no places, so one round sorts their whole codes.
        decodes = may_decode
        if may_decode and is_float:
            decodes = cuda.syncthreads_or(np.int32(loses_bits(bits))) == 0
        for shift in range(0, key_bits, digit_bits):
            # Small integers have no high digits to sort by.
            if may_skip and not cuda.syncthreads_or(np.int32((bits >> shift & digit).any())):
                continue
            digits = (encode(bits, descending) >> shift).astype(np.uint32)
            words = sort_words(digits if decodes else digits << place_bits | own_slots(digits))
            if decodes:
                return decode(bits.dtype(words), descending), values
            bits, values = map_planes(fetch, (bits, values), words & places)
        return bits, values

    return inlined(sort)


def _checked_network(size: types.Type, lanes: int) -> Network:
    count = constant("the size of block_sort()", size)
    if not isinstance(size, types.IntegerLiteral) or count < 1:
        raise refuse(f"the size of block_sort() must be a positive integer, not {count!r}")
    if count > _MOST_KEYS:
        raise refuse(f"block_sort() has shared memory for at most {_MOST_KEYS} keys, not {count}")
    if count % lanes:
        raise refuse(f"block_sort() needs a lane count that divides the size {count}, not {lanes}")
    if count // lanes > _MOST_THREADS:
        raise refuse(
            f"block_sort() of size {count} with {lanes} lanes needs {count // lanes} threads, and "
            f"a block has at most {_MOST_THREADS}"
        )
    return Network(count // lanes, lanes)


def _require_lanes(values: types.Type, lanes: int) -> None:
    if isinstance(values, types.BaseTuple):
        for item in values:
            _require_lanes(item, lanes)
    elif count_of(values) != lanes:
        raise refuse(
            f"block_sort() needs a value for each of a thread's {lanes} keys, and "
            f"{describe(values)} has {count_of(values)}"
        )


@called_as(signatures.block_sort)
@device_function
def block_sort(
    keys: types.Type, size: types.Type, values: types.Type = None, descending: types.Type = False
) -> Plan:
    """Sort the lanes of a block's threads. Every thread of the block must make the call.

    The sort is stable, -0.0 equals 0.0, and NaN comes last in either direction. The block must be
    `size // len(keys)` threads along x. Any other stops the kernel with an error.

    Args:
        keys: Elements `threadIdx.x * len(keys)` onward, as a vector of any real type. A scalar
            counts as one lane.
        size: The number of keys in the block, a constant of up to 8192.
        values: A vector of any type with a lane for each key, or a tuple of such vectors.
        descending: Whether the largest key comes first.

    Returns:
        The same elements of the sorted keys, or (keys, values) if there are values.

    Raises:
        KernelTypeError: The keys are not real, the values have another lane count, or the size is
            not a constant multiple of the lane count that one block can hold.

    Example:
        keys, places = dk.block_sort(dk.load(x, i, 4), 512, values=dk.int32x4(0, 1, 2, 3) + i)
    """
    format, lanes = format_of(keys), count_of(keys)
    if format is None or format.part:
        raise refuse(f"block_sort() takes keys that are real numbers, not {describe(keys)}")
    if not isinstance(descending, (types.Boolean, types.Integer)):
        raise refuse(f"descending must be True or False, not {describe(descending)}")
    network, has_values = _checked_network(size, lanes), values != types.none
    keys, carried = (
        types.unliteral(keys),
        types.unliteral(values) if has_values else types.Tuple(()),
    )
    require_plain_data("the `values` of block_sort()", carried)
    _require_lanes(carried, lanes)
    held = Vector(word_format(format), lanes)
    call = plan_call(_sorter(network, format, has_values), held, carried, types.boolean)
    result = types.BaseTuple.from_types([keys, carried]) if has_values else keys

    def emit(given: Value, _: Value, values: Value, descending: Value) -> ir.Value:
        context, builder, v = given.context, given.builder, given.registers()
        require_block(given, "block_sort", (network.threads, 1, 1), "which is (size / lanes, 1, 1)")
        if not has_values:
            values = given.beside(carried, context.make_tuple(builder, carried, []))
        v = convert(v if format is BOOL else reinterpret(v, bits_format(format)), held.format)
        pair = given.beside(call.result, call.emit(given.beside(held, v), values, descending))
        bits, values = pair.items()
        v = convert(bits.registers(), BOOL if format is BOOL else bits_format(format))
        ordered = given.beside(keys, v if format is BOOL else reinterpret(v, format)).llvm
        return (
            context.make_tuple(builder, result, [ordered, values.llvm]) if has_values else ordered
        )

    return Plan(result, emit)
