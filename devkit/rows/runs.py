"""How threads share a row, and how each reads, combines and writes its runs of it."""

import functools
import operator
from typing import NamedTuple

from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.formats import Format
from typing_ext.core.hints import (
    Combiner,
    Data,
    DeviceArray,
    DeviceEpilog,
    DeviceMXArray,
    Index,
    Vector,
)
from typing_ext.memory.access import load, store
from typing_ext.memory.edges import readable_column
from typing_ext.memory.regular import edges_of
from typing_ext.threads.combining import combine
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.classes import vector

from ..mx.access import with_column
from ..reduce.block import block_reduce

MOST_THREADS, WARP = 512, 32
OptionalArray = DeviceArray | tuple[()]  # An array that was not given comes as an empty tuple.
Result = DeviceArray | DeviceMXArray


class Sharing(NamedTuple):
    """A thread holds `turns` runs of `lanes`. The rest of a long row is read again at each pass.

    Skewed runs start where memory is aligned, and so before the row does.
    """

    lanes: int
    turns: int
    is_long: bool
    is_skewed: bool


def _with_optional(operation: Combiner[Vector]) -> DeviceFunction:
    """Make the function that combines `v` with a run of an array, if that array was given."""

    @specialised
    def with_optional(v: types.Type, array: types.Type, index: types.Type) -> DeviceFunction:
        if not isinstance(array, types.Array):
            return lambda v: v
        return lambda v, array, index: operation(v, v.dtype(load(array, index, len(v))))

    return with_optional


_plus, _times = _with_optional(operator.add), _with_optional(operator.mul)


@specialised
def store_optional(array: types.Type, index: types.Type, v: types.Type) -> DeviceFunction:
    if not isinstance(array, types.Array):
        return lambda v: None
    return lambda array, index, v: store(array, index, v)


@inlined
def across_row(value: Data, operation: Combiner[Data]) -> Data:
    """Combine the values of a row's threads. Short rows share a warp, with a power of two each."""
    if cuda.blockDim.x > WARP:
        return block_reduce(value, operation)
    distance = 1
    while distance < cuda.blockDim.x:
        value = combine(operation, value, shuffle_xor(value, distance))
        distance *= 2
    return value


@functools.cache
def reader(precision: Format, lanes: int) -> DeviceFunction:
    """Make the function that returns x + residual at a column of the row of `index`."""
    values = vector(precision.dtype, lanes)

    @inlined
    def read(x: DeviceArray, residual: OptionalArray, index: Index, column: int) -> Vector:
        place = with_column(index, readable_column(x, column, lanes))
        return _plus(values(load(x, place, lanes)), residual, place)

    return read


@functools.cache
def writer(is_skewed: bool) -> DeviceFunction:
    """Make the function that takes a normalised run through the weight, bias and epilog."""

    @inlined
    def write(
        v: Vector,
        x: DeviceArray,
        weight: OptionalArray,
        bias: OptionalArray,
        epilog: DeviceEpilog,
        out: Result,
        index: Index,
    ) -> None:
        v = _plus(_times(v, weight, index[-1]), bias, index[-1])
        if is_skewed:  # Then there are no stages.
            store(out, index, v)
        else:
            store(out, index, epilog(v, index, edges_of(x)))

    return write
