"""How threads share a row, and how each reads, combines and writes its runs of it."""

import functools
import operator
from typing import NamedTuple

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
from typing_ext.vectors.classes import vector

from ..mx.access import with_column
from ..runtime.device.geometry import Team

MOST_THREADS = 512
OptionalArray = DeviceArray | tuple[()]  # An array that was not given comes as an empty tuple.
Result = DeviceArray | DeviceMXArray


class Sharing(NamedTuple):
    """A thread holds `turns` runs of `lanes`. The rest of a long row is read again at each pass.

    With a `team`, several blocks share each row.
    """

    lanes: int
    turns: int
    is_long: bool
    team: Team | None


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
def holder(precision: Format, lanes: int, turns: int) -> DeviceFunction:
    """Make the function that fills `held` with as many runs as `read` would give, `step` apart."""
    values = vector(precision.dtype, lanes)

    @specialised
    def hold(
        held: types.Type, x: types.Type, residual: types.Type, index: types.Type, step: types.Type
    ) -> DeviceFunction:
        has_residual = isinstance(residual, types.Array)

        def fill(
            held: DeviceArray, x: DeviceArray, residual: OptionalArray, index: Index, step: int
        ) -> None:
            runs = load_runs(x, index, lanes, step, turns)
            if has_residual:
                others = load_runs(residual, index, lanes, step, turns)
            for turn in unroll(turns):
                held[turn] = values(runs[turn])
                if has_residual:
                    held[turn] += values(others[turn])

        return fill

    return hold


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
