"""Takes sums to the result, through the gate, the epilog and the store."""

import functools

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.hints import Index, Position, Shape, Vector
from typing_ext.memory.access import store
from typing_ext.memory.position import contains, regular_position
from typing_ext.memory.regular import RegularArray

from .hints import Matrix, Stages


@specialised
def finished(
    stages: types.Type, v: types.Type, w: types.Type, at: types.Type, shape: types.Type = None
) -> DeviceFunction:
    """Return the result's lanes for the sums `v`, and for the sums `w` that a gate pairs with them.

    `stages` is the epilog alone, or the scaling of `v`, that of `w`, the gate and the epilog.
    """
    if len(stages) == 1:
        return lambda stages, v, at, shape: stages[0](v, at, shape)

    def gated(
        stages: Stages, v: Vector, w: Vector, at: Index | Position, shape: Shape | None
    ) -> Vector:
        opening = stages[2](stages[0](v, at, shape), at, shape)
        return stages[3](opening * stages[1](w, at, shape), at, shape)

    return gated


@functools.cache
def run_writer(trusts: bool) -> DeviceFunction:
    """Return `write(out, index, stages, v, w)`, which finishes a run and stores what is inside."""

    @specialised
    def write(
        out: types.Type, index: types.Type, stages: types.Type, v: types.Type, w: types.Type
    ) -> DeviceFunction:
        def anywhere(out: Matrix, index: Index, stages: Stages, v: Vector, w: Vector) -> None:
            store(out, index, finished(stages, v, w, index, out.shape))

        def whole_runs(out: Matrix, index: Index, stages: Stages, v: Vector, w: Vector) -> None:
            if contains(out.shape, index):
                store(out, index, finished(stages, v, w, locate(index, len(v), out.shape[-1])))

        is_regular = isinstance(out if isinstance(out, types.Array) else out[0], RegularArray)
        return whole_runs if is_regular else anywhere

    locate = regular_position if trusts else _index_alone
    return write


_index_alone = inlined(lambda index, lanes, length: index)
