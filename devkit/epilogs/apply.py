"""`apply`, which runs an epilog over a whole array."""

import functools

from numba import cuda

from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.hints import DeviceArray, DeviceEpilog, Index
from typing_ext.memory.access import load, store
from typing_ext.memory.position import grid_index, regular_position
from typing_ext.memory.regular import edges_of

from ..runtime.arrays import Array, ArrayT, DTypeLike
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import (
    Use,
    block_for_stencil,
    cover,
    is_inside,
    locate,
    matrices_of,
    runs_of,
)
from .chain import Epilog, EpilogLike, require_epilog
from .fusion import declare_epilog, has_regular_operands, widened

BYTES_A_THREAD = 16


@functools.cache
def _kernel(lanes: int) -> CUDADispatcher:
    @cuda.jit
    def apply_epilog(
        x: DeviceArray, epilog: DeviceEpilog, out: DeviceArray, extents: Index
    ) -> None:
        place = locate(x, extents, lanes)
        if is_inside(x, extents, *place):
            index = grid_index(x.shape, *place)
            store(out, index, epilog(load(x, index, lanes), index, edges_of(x)))

    return apply_epilog


@functools.cache
def _stencil_kernel(lanes: int) -> CUDADispatcher:
    """Return the kernel for regular arrays and operands, in which loads check only the edges."""

    @cuda.jit
    def apply_stencil(
        x: DeviceArray, epilog: DeviceEpilog, out: DeviceArray, extents: Index
    ) -> None:
        place = locate(x, extents, lanes)
        if is_inside(x, extents, *place):
            index = grid_index(x.shape, *place)
            at = regular_position(index, lanes, x.shape[-1])
            store(out, index, epilog(load(x, index, lanes), at))

    return apply_stencil


def _lanes(x: Array) -> int:
    return max(2, BYTES_A_THREAD // x.dtype.itemsize)


def add_epilog_pass(plan: LaunchPlan, x: Array, epilog: Epilog, out: Array) -> None:
    """Add the launches that write epilog(x) to `out`."""
    lanes = _lanes(x)
    args = Use(x, lanes), epilog, Use(out, lanes, is_written=True)
    threads = runs_of(matrices_of(x.shape), lanes)
    if not (x.size and any("near" in slot.uses for slot, _ in epilog._arrays())):
        return cover(plan, _kernel(lanes), args, threads)
    is_regular = all(Use(array, lanes).is_regular() for array in (x, out))
    is_trusted = is_regular and has_regular_operands((epilog,), x.shape, lanes)
    kernel = (_stencil_kernel if is_trusted else _kernel)(lanes)
    return cover(plan, kernel, args, threads, block_for_stencil(threads))


def plan_apply(
    target: Target, x: Array, epilog: Epilog, out: Array | None, dtype: DTypeLike | None
) -> LaunchPlan:
    plan = LaunchPlan(target)
    given = format_of_dtype(plan.declare("x", x).dtype, "the dtype of x")
    computed = declare_epilog(plan, epilog, given, _lanes(x), x.shape)
    natural = max(given, computed, key=lambda f: f.real.is_float + bool(f.part))
    result = plan.output(out, x.shape, dtype, natural)
    add_epilog_pass(plan, x, widened(epilog, computed, result), result)
    return plan


def apply(
    x: ArrayT, epilog: EpilogLike, out: ArrayT | None = None, dtype: DTypeLike | None = None
) -> ArrayT:
    """Run an epilog over an array, in one pass.

    Args:
        x: A NumPy, Numba, CuPy or torch array of any shape and strides.
        epilog: The stages. The built-in ones after the last of your own compute at least as wide
            as the result.
        out: An array of x's shape that gets the result. It may be `x` itself.
        dtype: The result's dtype. It defaults to out's, or else to x's, except that what the
            epilog turns from integer to float, or to complex, stays so.

    Returns:
        `out`, or a new array of x's kind.

    Raises:
        ValueError: An operand or `out` has the wrong shape, the arrays lie on different devices,
            or they overlap in a way that cannot work. Nothing has been written.
        TypeError: An argument is no array or no epilog, or has a dtype that is not supported.

    Example:
        y = dk.apply(x, dk.bias(b) | dk.gelu, dtype=np.float32)
    """
    return run(plan_apply, (x, require_epilog("epilog", epilog), out), (dtype,), out)
