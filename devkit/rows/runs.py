"""How threads share a row, and how each reads, combines and writes its runs of it."""

import functools
import operator
from typing import Literal, NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.formats import Format
from typing_ext.core.hints import (
    Combiner,
    DeviceArray,
    DeviceEpilog,
    DeviceMXArray,
    Index,
    Vector,
)
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.edges import load_runs, readable_column
from typing_ext.memory.position import position
from typing_ext.memory.regular import index_into
from typing_ext.memory.shared_memory import load_shared, shared_address, store_shared
from typing_ext.vectors.classes import vector

from ..mx.access import with_column
from ..reduce.warp import block_size, thread_rank
from ..runtime.device.geometry import Team

MOST_THREADS = 512  # of a block that holds rows in registers
SHARED_THREADS = 256  # of one that holds them in shared memory
_BYTES_IN_FLIGHT = 64
OptionalArray = DeviceArray | tuple[()]  # An array that was not given comes as an empty tuple.
Result = DeviceArray | DeviceMXArray


class Sharing(NamedTuple):
    """A thread holds `turns` runs of `lanes` in registers.

    Each pass reads any `rest` of the row again, from the thread's slots in shared memory or from
    global memory. With a `team`, several blocks share each row. The slots have the format `held`.
    """

    lanes: int
    turns: int
    rest: Literal["shared", "global"] | None
    team: Team | None
    held: Format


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
def holder(held: Format, lanes: int, turns: int) -> DeviceFunction:
    """Make the function that fills a local array with runs of x + residual, `step` apart."""
    values = vector(held.dtype, lanes)

    @specialised
    def hold(
        runs: types.Type, x: types.Type, residual: types.Type, index: types.Type, step: types.Type
    ) -> DeviceFunction:
        has_residual = isinstance(residual, types.Array)

        def fill(
            runs: DeviceArray, x: DeviceArray, residual: OptionalArray, index: Index, step: int
        ) -> None:
            own = load_runs(x, index, lanes, step, turns)
            if has_residual:
                others = load_runs(residual, index, lanes, step, turns)
            for turn in unroll(turns):
                runs[turn] = values(own[turn])
                if has_residual:
                    runs[turn] += values(others[turn])

        return fill

    return hold


def turns_in_flight(held: Format, lanes: int) -> int:
    """Return how many runs a thread loads at once on their way into shared memory."""
    return max(1, _BYTES_IN_FLIGHT // (lanes * held.dtype.itemsize))


class Rereading(NamedTuple):
    """`start(x, residual, index, step, end)` comes first, and `read(x, residual, index, turn)` then
    gives the run at `index`, which is the thread's `turn`-th of the row's rest."""

    start: DeviceFunction
    read: DeviceFunction


@functools.cache
def from_global(precision: Format, lanes: int) -> Rereading:
    read = reader(precision, lanes)
    return Rereading(
        inlined(lambda x, residual, index, step, end: None),
        inlined(lambda x, residual, index, turn: read(x, residual, index, index[-1])),
    )


@functools.cache
def from_shared(precision: Format, held: Format, lanes: int) -> Rereading:
    """Each thread has slots of its own in the dynamic shared memory, so it needs no barrier."""
    values = vector(precision.dtype, lanes)
    kept = vector(held.dtype, lanes)
    size = held.dtype.itemsize
    batch = turns_in_flight(held, lanes)
    hold = holder(held, lanes, batch)

    @inlined
    def slot(turn: int) -> int:
        thread, threads = thread_rank(), block_size()
        return shared_address(np.uint32(turn * threads + thread) * lanes * size)

    @inlined
    def start(x: DeviceArray, residual: OptionalArray, index: Index, step: int, end: int) -> None:
        runs, column, first = cuda.local.array(batch, kept), index_into(x, index[-1]), np.int32(0)
        while column < end:
            hold(runs, x, residual, with_column(index, column), step)
            for turn in unroll(batch):
                store_shared(slot(first + turn), runs[turn])
            column, first = index_into(x, column + batch * step), np.int32(first + batch)

    return Rereading(
        start, inlined(lambda x, residual, index, turn: values(load_shared(slot(turn), kept)))
    )


@inlined
def write(
    v: Vector,
    weight: OptionalArray,
    bias: OptionalArray,
    epilog: DeviceEpilog,
    out: Result,
    index: Index,
) -> None:
    """Take a normalised run through the weight, bias and epilog."""
    v = _plus(_times(v, weight, index[-1]), bias, index[-1])
    store(out, index, epilog(v, position(index, len(v), out.shape[-1])))
