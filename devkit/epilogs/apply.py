"""`apply`: an epilog over a whole array."""

import functools
from typing import Any

from numba import cuda

from typing_ext.core.formats import Format, format_of_dtype
from typing_ext.memory.access import load, store
from typing_ext.memory.position import grid_index
from typing_ext.memory.regular import edges_of

from ..runtime import arrays, checks
from ..runtime.arrays import Array
from ..runtime.replay import Outcome, Results, produce
from ..runtime.results import Allocation, empty_beside
from ..runtime.tiling import Use, cover, is_inside, locate, matrices_of, runs_of
from .chain import require_epilog
from .fusion import check_fusion

BYTES_A_THREAD = 16


@functools.cache
def _kernel(lanes: int) -> Any:
    @cuda.jit
    def apply_epilog(x: Any, epilog: Any, out: Any, plan: Any) -> None:
        place = locate(x, plan, lanes)
        if is_inside(x, plan, *place):
            index = grid_index(x.shape, *place)
            store(out, index, epilog(load(x, index, lanes), index, edges_of(x)))

    return apply_epilog


def plain_target(
    source: Array, out: Array | None, dtype: Any, natural: Format
) -> tuple[Array, Results]:
    """Where a result of the source's shape goes: `out`, or a new array of `dtype` or `natural`."""
    format = None if dtype is None else format_of_dtype(arrays.numpy_dtype(dtype))
    if out is None:
        allocation = Allocation(source.shape, format or natural)
        return (target := empty_beside(source, allocation)), [(target, allocation)]
    if format not in (None, stored := format_of_dtype(out.dtype, "the dtype of out")):
        raise ValueError(f"dtype is {format}, and out has dtype {stored}")
    return out, []


def _apply(x: Any, epilog: Any, out: Any, dtype: Any) -> Outcome:
    source = arrays.require("x", x)
    outputs = {} if out is None else {"out": arrays.require("out", out)}
    given = format_of_dtype(source.dtype, "the dtype of x")
    lanes = max(2, BYTES_A_THREAD // given.dtype.itemsize)
    for name, output in outputs.items():
        checks.require_output(name, output, source.shape)
    computed = check_fusion(epilog, lanes, {"x": source}, outputs)
    natural = max(given, computed, key=lambda f: f.real.is_float + bool(f.part))
    target, results = plain_target(source, outputs.get("out"), dtype, natural)
    args = Use(source, lanes), epilog, Use(target, lanes, is_written=True)
    threads = runs_of(matrices_of(source.shape), lanes)
    return Outcome(source, results, cover(_kernel(lanes), args, threads))


def apply(x: Any, epilog: Any, out: Any = None, dtype: Any = None) -> Any:
    """Run `epilog` over `x` in one pass, and return an array of x's kind.

    The result has `dtype`, or out's, or x's; what the epilog turns from integer to float, or to
    complex, stays so. `out` may be `x` itself.
    """
    made = produce(_apply, (x,), require_epilog("epilog", epilog), (), (out,), dtype)
    return made[0] if made else out
