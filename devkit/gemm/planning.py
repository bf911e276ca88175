"""Checks `matmul`'s arguments, and turns them into a job."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from typing_ext.core.formats import FLOAT32, UINT8, Format
from typing_ext.core.hints import Position, Vector

from ..epilogs import stages
from ..epilogs.chain import Epilog, builtin, identity
from ..epilogs.fusion import declare_epilog
from ..mx.argument import Blocks
from ..mx.array import MXArray
from ..mx.conversions import write_scales
from ..mx.layout import covered, scales_shape
from ..mx.per_tensor import FP8Array
from ..mx.target import ResultType, any_output, mx_dtype
from ..runtime.arrays import Array, ArrayLike
from ..runtime.arrays.array import Shape
from ..runtime.device.target import Target
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import WORKSPACE_ALIGNMENT, LaunchPlan
from ..runtime.operations.tiling import matrices_of
from . import gating, groups
from .job import Job, Settings, repacked_bytes
from .operands import Factor, Operand, natural_format, operand, sums_format, tensor_format
from .scaling import Scaling, addition, by_lines, without_axes

_TYPED_LANES = 8


class Product(NamedTuple):
    """The arguments of a product that hold arrays or numbers.

    For gradients, `depths` gives each matrix of the result its own stretch of K: see `pieces`.
    """

    a: Factor
    b: Factor
    epilog: Epilog
    out: ArrayLike | MXArray | None = None
    scaling: Scaling | None = None
    gate: Epilog | None = None
    groups: ArrayLike | None = None
    depths: ArrayLike | None = None


def _product_shape(a: Operand, b: Operand, a_shape: Shape, b_shape: Shape) -> Shape:
    """Return the shape of a @ b, with an axis for a vector's missing one."""
    described = f"a has shape {a_shape} and b has shape {b_shape}"
    if a.depth != b.depth:
        raise ValueError(f"{described}: a's last axis must match b's rows")
    try:
        return *np.broadcast_shapes(a_shape[:-2], b_shape[:-2]), a.lines, b.lines
    except ValueError:
        raise ValueError(f"{described}, whose batches do not broadcast") from None


@builtin
def _as_floats(v: Vector, at: Position) -> Vector:
    return v.astype(np.float32)


def _own_scale(x: Factor) -> ArrayLike | None:
    return (
        x.scale if isinstance(x, FP8Array) else x.tensor_scale if isinstance(x, MXArray) else None
    )


def _scalings(
    given: Product, product: Shape, dropped: list[int], sums: Format
) -> tuple[Epilog, Epilog]:
    """Return the stages that scale the rows, and those that scale the columns and add `c`."""
    scaling = given.scaling or Scaling()
    own_a, own_b = _own_scale(given.a), _own_scale(given.b)
    by_rows = _as_floats() if sums.is_integer and not scaling.is_whole else identity
    by_rows |= by_lines("a_scale", [own_a, scaling.a_scale], -2, product)
    by_rows |= identity if scaling.factor is None else stages.scale(scaling.factor)
    by_columns = by_lines("b_scale", [own_b, scaling.b_scale], -1, product)
    return by_rows, by_columns | addition(scaling, product, dropped)


def _floats_for(plan: LaunchPlan, q: Blocks, given: Product, settings: Settings) -> Array:
    """Return the workspace for a result that is quantised in a pass of its own."""
    floats = plan.workspace(q.shape, FLOAT32)
    if (
        settings.memory_limit is not None
        and floats.span()[1] + 2 * WORKSPACE_ALIGNMENT > settings.memory_limit
    ):
        raise ValueError(
            f"a result in {q.scheme} goes through {floats.span()[1]} bytes of workspace and a few "
            "more, which memory_limit does not allow"
        )
    if given.groups is not None:
        if given.out is not None:
            raise ValueError(
                f"groups may leave rows unwritten, so out cannot be {q.scheme}; give dtype instead"
            )
        plan.zero(floats)
    return floats


def checked_job(
    target: Target, given: Product, dtype: ResultType, pairs: gating.Pairs, settings: Settings
) -> Job:
    """Check the arguments, declare them in a new plan, and return a job with no launches yet."""
    plan, is_gated = LaunchPlan(target, allocator=settings.allocator), given.gate is not None
    (a, a_shape), (b, b_shape) = operand("a", given.a), operand("b", given.b)
    for name, array in (a.named_arrays() | b.named_arrays()).items():
        plan.declare(name, array, Role.SOURCE)
    ends = None if given.groups is None else plan.declare("groups", given.groups, Role.SOURCE)
    if ends:
        groups.check_shapes(ends, a_shape, b_shape)
    # With groups, the product's first axis is theirs. The scales and c see it; the result lacks it.
    product = _product_shape(a, b, a_shape, b_shape)
    natural = natural_format(a, b)
    sums = sums_format(a, b)
    if is_gated and (b.lines % 2 or len(b_shape) == 1):
        raise ValueError(f"a gate needs an even number of columns, and b has shape {b_shape}")
    scaled = *product[:-1], b.lines // 2 if is_gated else b.lines
    shape = scaled[bool(ends) :]
    dropped = [axis for axis, extents in ((-2, a_shape), (-1, b_shape)) if len(extents) == 1]
    if dropped and mx_dtype(given.out, dtype):
        raise ValueError("an MX result needs matrices as a and b, not a vector")

    by_rows, by_columns = _scalings(given, product, dropped, sums)
    sides = (
        [gating.side_of_stages(by_columns, pairs, n) for n in (0, 1)] if is_gated else [by_columns]
    )
    sides, computed = [by_rows | side for side in sides], sums
    for side in sides:
        computed = declare_epilog(plan, side, sums, _TYPED_LANES, scaled)
    for chain in filter(None, (given.gate, given.epilog)):
        computed = declare_epilog(plan, chain, computed, _TYPED_LANES, shape)
    chains = (*sides, given.gate, given.epilog) if given.gate else (sides[0] | given.epilog,)
    if computed.part and not natural.part:
        natural = computed
    elif computed.is_float and natural.is_integer:
        natural = FLOAT32
    out = any_output(plan, given.out, without_axes(shape, dropped), dtype, natural)
    quantized = None
    if not isinstance(out, Blocks):
        out = out.with_axes_added(dropped)
    elif not out.scheme.is_mx:
        quantized, out = out, _floats_for(plan, out, given, settings)
    elif (
        given.out is None
        and out.layout == "tiled"
        and covered(shape, "tiled", out.scheme) != matrices_of(shape)
    ):
        plan.zero(out.scales)  # No kernel here writes the padding of the tiles.
    job = Job(plan, a, (b,), chains, out, settings, ends, quantized)
    job.depths = None if given.depths is None else plan.declare("depths", given.depths, Role.SOURCE)
    if is_gated and all(shape):
        _cut_for_gate(job, pairs)
    return job


def _cut_for_gate(job: Job, pairs: gating.Pairs) -> None:
    b = job.b
    if isinstance(b.stored, Blocks) and b.is_k_major and b.stored.layout == "tiled":
        shape = scales_shape(b.stored.shape, "rows", b.stored.scheme)
        if math.prod(shape) <= job.room:
            scales = job.plan.workspace(shape, UINT8)
            write_scales(job.plan, b.stored, scales, "rows")
            b = replace(b, stored=replace(b.stored, scales=scales, layout="rows"))
    if not gating.can_cut(b, pairs):
        format = tensor_format(job.a, b) or sums_format(job.a, b)
        if (needed := repacked_bytes(b, format)) > job.room:
            raise ValueError(
                f"a gate needs {needed} bytes to dequantise b, which is more than memory_limit; "
                'with blocks along K and layout "rows" it needs none'
            )
        b = job.repack(b, format)
    job.sides = gating.side_of(b, pairs, 0), gating.side_of(b, pairs, 1)
