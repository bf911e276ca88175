"""From sums to the result: the gate, the epilog and the store."""

import functools
from typing import Any

from typing_ext.codegen.define import inlined, specialised
from typing_ext.compat import types
from typing_ext.memory.access import store
from typing_ext.memory.position import contains, regular_position
from typing_ext.memory.regular import RegularArray


@specialised
def finished(stages: Any, v: Any, w: Any, at: Any, shape: Any = None) -> Any:
    """`stages` is the epilog alone, or the scaling of `v` and of `w`, the gate and the epilog."""
    if len(stages) == 1:
        return lambda stages, v, at, shape: stages[0](v, at, shape)

    def gated(stages: Any, v: Any, w: Any, at: Any, shape: Any) -> Any:
        opening = stages[2](stages[0](v, at, shape), at, shape)
        return stages[3](opening * stages[1](w, at, shape), at, shape)

    return gated


@functools.cache
def run_writer(trusts: bool) -> Any:
    """Gives `write(out, index, stages, v, w)`, for runs anywhere, even outside the result."""

    @specialised
    def write(out: Any, index: Any, stages: Any, v: Any, w: Any) -> Any:
        def anywhere(out: Any, index: Any, stages: Any, v: Any, w: Any) -> None:
            store(out, index, finished(stages, v, w, index, out.shape))

        def whole_runs(out: Any, index: Any, stages: Any, v: Any, w: Any) -> None:
            if contains(out.shape, index):
                store(out, index, finished(stages, v, w, locate(index, len(v), out.shape[-1])))

        is_regular = isinstance(out if isinstance(out, types.Array) else out[0], RegularArray)
        return whole_runs if is_regular else anywhere

    locate = regular_position if trusts else _index_alone
    return write


_index_alone = inlined(lambda index, lanes, length: index)
