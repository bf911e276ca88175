"""RMSNorm, LayerNorm and softmax along the last axis."""

import math
from dataclasses import replace

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, UINT8, format_of_dtype

from ..cache.compiled import result_format
from ..epilogs.chain import Epilog, EpilogLike, identity, optional_epilog
from ..epilogs.fusion import declare_epilog, fitted, takes_lanes, widened
from ..epilogs.passes import add_epilog_pass
from ..memory.sizes import round_up
from ..mx.argument import Blocks
from ..mx.array import MXArray
from ..mx.formats import BLOCK, LibraryArray, Scheme
from ..mx.layout import covered
from ..mx.passes import add_quantizing, has_reductions, takes_one_pass
from ..mx.target import ResultType, any_output, mx_dtype
from ..runtime.arrays import Array, ArrayLike, checks
from ..runtime.arrays.array import Shape
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use, cover, is_small, matrices_of
from ..runtime.recording import known_to_torch
from .kernel import row_kernel
from .recipes import LAYER_NORM, MEAN, RMS_NORM, SOFTMAX, Recipe
from .sharing import Work, share_rows
from .teams import POST_BYTES, ROUNDS

_FEWEST_FOR_PADDING, _ROWS_FOR_PADDING = 1 << 23, 16  # elements, and rows
_BYTES_AHEAD = 6_000_000  # Rows that wait in shared memory ask the L2 cache for a row so far on.


def _require_floats(name: str, array: Array) -> None:
    if not format_of_dtype(array.dtype, f"the dtype of {name}").is_float:
        raise DTypeError(f"{name} must hold floats, not {array.dtype}")


def _lanes(x: Array, epilog: Epilog, is_mx: bool) -> int:
    """Return enough lanes for 128-bit stores, or twice that where realigning each run costs."""
    if is_mx:  # Threads that share a block must not meet at the shuffles of a reduction instead.
        result_format(epilog._numba_type_, format_of_dtype(x.dtype), 16, len(x.shape))
        return BLOCK if has_reductions(epilog) else 16
    is_ragged = x.dtype.itemsize < 4 and not Use(x, 8).is_regular()
    return 16 if is_ragged and takes_lanes(epilog, x, 16) else 8


def _is_fused(scheme: Scheme, epilog: Epilog) -> bool:
    """Return whether a row's threads can quantise it. Otherwise it goes through workspace."""
    return scheme.is_mx or (scheme.rows == 1 and takes_one_pass(scheme, epilog))


def _padded(plan: LaunchPlan, use: Use | tuple[()], x: Array) -> Use | Array | tuple[()]:
    """Copy a weight or bias into whole runs, if so many rows would each have to realign it."""
    is_worth_it = x.size >= _FEWEST_FOR_PADDING and x.size >= _ROWS_FOR_PADDING * x.shape[-1]
    if not (use and is_worth_it and is_small(x.shape)) or use.is_regular():
        return use
    padded = plan.workspace((round_up(x.shape[-1], BLOCK),), format_of_dtype(use.array.dtype))
    add_epilog_pass(plan, use.array, identity, replace(padded, shape=use.shape))
    return Use(padded, use.lanes).argument("regular")


def plan_rows(
    target: Target,
    x: Array,
    residual: Array | None,
    weight: Array | None,
    bias: Array | None,
    epilog: Epilog,
    residual_out: Array | None,
    out: Array | MXArray | None,
    statistics: Array | None,
    recipe: Recipe,
    eps: float | None,
    dtype: ResultType,
) -> LaunchPlan:
    plan, is_mx = LaunchPlan(target), bool(mx_dtype(out, dtype))
    _require_floats("x", plan.declare("x", x))
    if not (shape := x.shape):
        raise ValueError("x must have at least one axis")
    if residual is None and residual_out is not None:
        raise ValueError("residual_out needs a residual")
    given = format_of_dtype(x.dtype)
    precision, lanes = given.widened, _lanes(x, epilog, is_mx)
    eps = float(precision.limits.eps) if eps is None else eps
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")

    def optional(
        name: str, array: Array | None, expected: Shape, role: Role = Role.INPUT
    ) -> Use | tuple[()]:
        if array is None:
            return ()
        _require_floats(name, plan.declare(name, array, role))
        if role.is_written:
            checks.require_output(name, array, expected)
        elif array.shape != expected:
            raise ValueError(f"{name} has shape {array.shape}, and must have shape {expected}")
        return Use(array, lanes, role.is_written)

    inputs = (
        optional("residual", residual, shape),
        _padded(plan, optional("weight", weight, shape[-1:]), x),
        _padded(plan, optional("bias", bias, shape[-1:]), x),
    )
    sums = optional("residual_out", residual_out, shape, Role.OUTPUT)
    computed = declare_epilog(plan, epilog, given, lanes, shape)
    result: Array | Blocks | Use = any_output(plan, out, shape, dtype, given)
    epilog = widened(epilog, computed, result)
    later, together = None, 0
    if isinstance(result, Blocks) and not _is_fused(result.scheme, epilog):
        later, result = result, plan.workspace(shape, FLOAT32)
    count, rows, columns = matrices_of(shape)
    if isinstance(result, Blocks):
        count, rows, columns = covered(shape, result.layout, result.scheme)
        together = result.scheme.length
    if isinstance(result, Array):
        if out is not None:
            _require_floats("out", result)
        result = Use(result, lanes, is_written=True)
    is_light = not recipe.centre and Use(x, lanes).is_regular()
    work: Work = "light" if is_light else "heavy" if recipe.centre is MEAN else "usual"
    held = given if residual is None else precision
    sharing, block, blocks, shared = share_rows(
        target, shape, lanes, precision, held, work, together
    )
    workspace: Array | tuple[()] = ()
    if sharing.team == "memory":
        workspace = plan.workspace((*matrices_of(shape)[:2], ROUNDS * blocks * POST_BYTES), UINT8)
        plan.zero(workspace)
    stages, rounded_eps = fitted(epilog, shape, lanes), precision.dtype.type(eps)
    kept = (
        Use(plan.declare("statistics", statistics, Role.OUTPUT), 1, True).argument("A")
        if statistics
        else ()
    )
    ahead = np.uint32(-(-_BYTES_AHEAD // (shape[-1] * x.dtype.itemsize)) if shared else 0)
    args = Use(x, lanes), *inputs, stages, sums, result, kept, rounded_eps, workspace, ahead
    kernel = row_kernel(recipe, precision, sharing, together, residual_out is not None)
    cover(plan, kernel, args, (count, rows, blocks * block[0] if columns else 0), block, shared)
    if later and isinstance(result, Use):
        add_quantizing(plan, result.array, identity, later)
    return plan


@known_to_torch
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float | None = 1e-6,
    residual: ArrayLike | None = None,
    residual_out: ArrayLike | None = None,
    epilog: EpilogLike | None = None,
    out: ArrayLike | MXArray | None = None,
    dtype: ResultType = None,
) -> LibraryArray | MXArray:
    """Return epilog(h / sqrt(mean(h^2) + eps) * weight) for each row of h = x + residual.

    It takes one pass, in float32 or in float64 if `x` is that. No finite row overflows.

    Args:
        x: An array of floats, whose rows run along the last axis.
        weight: A 1-D array with a factor for each column.
        eps: A number that is not negative. None means the machine epsilon of the type that the sums
            run in, as in torch.
        residual: An array of x's shape that is added first.
        residual_out: An array that gets h. It may be `x` or `residual`.
        epilog: Stages that run on the normalised values.
        out: An array or an `MXArray` of x's shape that gets the result. It may be `x`.
        dtype: The result's dtype, which defaults to out's or to x's, or an `mx.DType`.

    Returns:
        `out`, or a new array of x's kind, or an `MXArray` for an `mx.DType`.

    Raises:
        ValueError: An array has the wrong shape, lies on another device, or overlaps in a way that
            cannot work. Nothing has been written.
        TypeError: An array does not hold floats.

    Example:
        y = dk.rms_norm(x, weight, residual=h, residual_out=h)
    """
    arguments = x, residual, weight, None, optional_epilog(epilog), residual_out, out, None
    return run(plan_rows, arguments, (RMS_NORM, eps, dtype), out)


@known_to_torch
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float | None = 1e-5,
    residual: ArrayLike | None = None,
    residual_out: ArrayLike | None = None,
    epilog: EpilogLike | None = None,
    out: ArrayLike | MXArray | None = None,
    dtype: ResultType = None,
) -> LibraryArray | MXArray:
    """Return epilog((h - mean(h)) / sqrt(var(h) + eps) * weight + bias) for h = x + residual.

    It takes one pass, in float32 or in float64 if `x` is that. No finite row overflows, and a
    constant one gives exactly the bias.

    Args:
        x: An array of floats, whose rows run along the last axis.
        weight: A 1-D array with a factor for each column.
        bias: A 1-D array with a term for each column.
        eps: A number that is not negative. None means the machine epsilon of the type that the sums
            run in, as in torch.
        residual: An array of x's shape that is added first.
        residual_out: An array that gets h. It may be `x` or `residual`.
        epilog: Stages that run on the normalised values.
        out: An array or an `MXArray` of x's shape that gets the result. It may be `x`.
        dtype: The result's dtype, which defaults to out's or to x's, or an `mx.DType`.

    Returns:
        `out`, or a new array of x's kind, or an `MXArray` for an `mx.DType`.

    Raises:
        ValueError: An array has the wrong shape, lies on another device, or overlaps in a way that
            cannot work. Nothing has been written.
        TypeError: An array does not hold floats.

    Example:
        y = dk.layer_norm(x, weight, bias)
    """
    arguments = x, residual, weight, bias, optional_epilog(epilog), residual_out, out, None
    return run(plan_rows, arguments, (LAYER_NORM, eps, dtype), out)


@known_to_torch
def softmax(
    x: ArrayLike,
    *,
    epilog: EpilogLike | None = None,
    out: ArrayLike | MXArray | None = None,
    dtype: ResultType = None,
) -> LibraryArray | MXArray:
    """Return epilog(exp(x) / sum(exp(x))) for each row, in one pass.

    Args:
        x: An array of floats, whose rows run along the last axis.
        epilog: Stages that run on the normalised values.
        out: An array or an `MXArray` of x's shape that gets the result. It may be `x`.
        dtype: The result's dtype, which defaults to out's or to x's, or an `mx.DType`.

    Returns:
        `out`, or a new array of x's kind, or an `MXArray` for an `mx.DType`.

    Raises:
        ValueError: An array has the wrong shape, lies on another device, or overlaps in a way that
            cannot work. Nothing has been written.
        TypeError: An array does not hold floats.

    Example:
        probabilities = dk.softmax(logits, dtype=np.float32)
    """
    arguments = x, None, None, None, optional_epilog(epilog), None, out, None
    return run(plan_rows, arguments, (SOFTMAX, 0.0, dtype), out)
