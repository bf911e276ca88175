"""`apply`: an epilog over a whole array."""

import functools
from typing import Any

from numba import cuda

from typing_ext.access import load, store
from typing_ext.formats import format_of_dtype
from typing_ext.position import grid_index
from typing_ext.regular import edges_of

from ..runtime import arrays, checks
from ..runtime.replay import Outcome, produce
from ..runtime.tiling import Use, cover, is_inside, locate
from .chain import require_epilog
from .fusion import check_fusion

BYTES_A_THREAD = 16


@functools.cache
def _kernel(lanes: int) -> Any:
    @cuda.jit
    def apply_epilog(x: Any, out: Any, epilog: Any, plan: Any) -> None:
        place = locate(x, plan, lanes)
        if is_inside(x, plan, *place):
            index = grid_index(x.shape, *place)
            store(out, index, epilog(load(x, index, lanes), index, edges_of(x)))

    return apply_epilog


def _apply(x: Any, epilog: Any, dtype: Any, out: Any = None) -> Outcome:
    source = arrays.require("x", x)
    target = None if out is None else arrays.require("out", out)
    format = None if dtype is None else format_of_dtype(arrays.numpy_dtype(dtype))
    if target:
        checks.require_output("out", target, source.shape)
        stored = format_of_dtype(target.dtype, "the dtype of out")
        if format not in (None, stored):
            raise ValueError(f"dtype is {format}, and out has dtype {stored}")
    given = format_of_dtype(source.dtype, "the dtype of x")
    lanes = max(2, BYTES_A_THREAD // given.dtype.itemsize)
    computed = check_fusion(epilog, source, lanes, target)
    if target is None:
        stored = format or max(given, computed, key=lambda f: f.real.is_float + bool(f.part))
        target = arrays.empty_beside(source, source.shape, stored)
    uses = Use(source, lanes), Use(target, lanes, is_written=True)
    return Outcome(source, [(target, stored)], cover(_kernel(lanes), uses, epilog))


def apply(x: Any, epilog: Any, out: Any = None, dtype: Any = None) -> Any:
    """Run `epilog` over `x` in one pass, and return an array of x's kind.

    The result has `dtype`, or out's, or x's; what the epilog turns from integer to float, or to
    complex, stays so. `out` may be `x` itself.
    """
    epilog = require_epilog("epilog", epilog)
    if out is None:
        return produce(_apply, x, epilog, dtype)[0]
    _apply(x, epilog, dtype, out)
    return out
