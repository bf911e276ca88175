"""The launches that quantise an array into NVFP4 or block FP8.

What cannot be done in one pass along rows goes through workspace first.
"""

from dataclasses import replace

import numpy as np

from typing_ext.core.formats import FLOAT32, format_of_dtype
from typing_ext.core.hints import DeviceArray, Position, Vector
from typing_ext.language.totals import reductions_of

from ..cache.compiled import result_format
from ..epilogs.chain import Epilog, builtin, identity
from ..epilogs.fusion import fitted
from ..epilogs.passes import Pass, add_epilog_pass, contiguous_axis
from ..epilogs.reductions import reduce_into
from ..memory.sizes import ceil_div
from ..runtime.arrays import Array
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use, cover, matrices_of
from . import kernels
from .argument import Blocks
from .float_scales import tensor_scale_for
from .formats import BLOCK, Scheme
from .layout import covered

NO_SEED = np.uint64(0)


@builtin
def largest_into(v: Vector, at: Position, amax: DeviceArray) -> Vector:
    reduce_into(amax, at, abs(v.astype(np.float32)), "max")
    return v


@builtin
def _scale_of_the_tensor(v: Vector, at: Position, amax: DeviceArray) -> Vector:
    return v.dtype(tensor_scale_for(amax[0]))


def has_reductions(epilog: Epilog) -> bool:
    return any(reductions_of(slot) for slot, _ in epilog._arrays())


def takes_one_pass(scheme: Scheme, epilog: Epilog) -> bool:
    """Threads that share a block must not meet at the shuffles of a reduction instead."""
    return not (scheme.has_tensor_scale or has_reductions(epilog))


def _add_tensor_scale(plan: LaunchPlan, x: Array, outer: Array) -> None:
    amax = plan.workspace((1,), FLOAT32)
    measure, settle = largest_into(amax), _scale_of_the_tensor(amax)
    for chain in measure, settle:
        result_format(chain._numba_type_, FLOAT32, 2, 1)  # This finds how each uses its array.
    plan.zero(amax)
    add_epilog_pass(plan, x, measure, None)
    outer = outer if any(outer.strides) else replace(outer, shape=(1,), strides=(4,))
    add_epilog_pass(plan, outer, settle, outer)


def add_quantizing(plan: LaunchPlan, x: Array, epilog: Epilog, q: Blocks, axis: int = -1) -> None:
    """Add the launches that write epilog(x) to q, whose last axis is x's `axis`."""
    scheme = q.scheme
    if not epilog._steps:
        x, axis = x.moveaxis(axis, -1), -1
    is_along_rows = axis == -1 and contiguous_axis(x) is None
    if not is_along_rows or (epilog._steps and not takes_one_pass(scheme, epilog)):
        staged = plan.workspace(q.shape, FLOAT32 if epilog._steps else format_of_dtype(x.dtype))
        add_epilog_pass(plan, x, epilog, staged.moveaxis(-1, axis))
        x, epilog = staged, identity
    if q.tensor_scale:
        _add_tensor_scale(plan, x, q.tensor_scale)
    if scheme.rows == 1:
        lanes = BLOCK if scheme.element.is_coded else kernels.SQUARE_LANES
        sink, reach = kernels.into_blocks(scheme), covered(q.shape, q.layout, scheme)
        return Pass(plan, x, epilog, (q, NO_SEED), lanes, sink, reach).add()
    lanes, threads = kernels.SQUARE_LANES, kernels.SQUARE_THREADS
    count, rows, columns = matrices_of(q.shape)
    grid = count, ceil_div(rows, scheme.rows), ceil_div(columns, scheme.length) * threads
    kernel = kernels.in_squares(scheme, format_of_dtype(x.dtype), bool(epilog._steps))
    args = Use(x, lanes), fitted(epilog, x.shape, lanes), q
    return cover(plan, kernel, args, grid, (threads, 1, 1))
