"""Checks `matmul`'s arguments, and turns them into a job."""

from typing import NamedTuple

import numpy as np

from ..epilogs import stages
from ..epilogs.chain import Epilog, identity
from ..epilogs.fusion import declare_epilog
from ..mx.argument import Blocks
from ..mx.array import MXArray
from ..mx.layout import covered
from ..mx.per_tensor import FP8Array
from ..mx.target import ResultType, any_output, mx_dtype
from ..runtime.arrays import ArrayLike
from ..runtime.arrays.array import Shape
from ..runtime.device.target import Target
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import matrices_of
from . import gating
from .job import Job, Settings, repacked_bytes
from .operands import Factor, Operand, natural_format, operand, sums_format, tensor_format
from .scaling import Scaling, addition, by_lines, without_axes

_TYPED_LANES = 8


class Product(NamedTuple):
    """The arguments of a product that hold arrays or numbers."""

    a: Factor
    b: Factor
    epilog: Epilog
    out: ArrayLike | MXArray | None = None
    scaling: Scaling | None = None
    gate: Epilog | None = None


def _product_shape(a: Operand, b: Operand, a_shape: Shape, b_shape: Shape) -> Shape:
    """Return the shape of a @ b, with an axis for a vector's missing one."""
    described = f"a has shape {a_shape} and b has shape {b_shape}"
    if a.depth != b.depth:
        raise ValueError(f"{described}: a's last axis must match b's rows")
    try:
        return *np.broadcast_shapes(a_shape[:-2], b_shape[:-2]), a.lines, b.lines
    except ValueError:
        raise ValueError(f"{described}, whose batches do not broadcast") from None


def _stages(
    given: Product, product: Shape, dropped: list[int], pairs: gating.Pairs
) -> tuple[Epilog, ...]:
    """Return the chains as `finish.finished` takes them."""
    scaling = given.scaling or Scaling()
    own_a, own_b = (x.scale if isinstance(x, FP8Array) else None for x in (given.a, given.b))
    by_rows = by_lines("a_scale", [own_a, scaling.a_scale], -2, product)
    by_rows |= identity if scaling.factor is None else stages.scale(scaling.factor)
    by_columns = by_lines("b_scale", [own_b, scaling.b_scale], -1, product)
    by_columns |= addition(scaling, product, dropped)
    if given.gate is None:
        return (by_rows | by_columns | given.epilog,)
    sides = (by_rows | gating.side_of_stages(by_columns, pairs, side) for side in (0, 1))
    return *sides, given.gate, given.epilog


def checked_job(
    target: Target, given: Product, dtype: ResultType, pairs: gating.Pairs, settings: Settings
) -> Job:
    """Check the arguments, declare them in a new plan, and return a job with no launches yet."""
    plan, is_gated = LaunchPlan(target, allocator=settings.allocator), given.gate is not None
    (a, a_shape), (b, b_shape) = operand("a", given.a), operand("b", given.b)
    for name, array in (a.named_arrays() | b.named_arrays()).items():
        plan.declare(name, array, Role.SOURCE)
    product, natural = _product_shape(a, b, a_shape, b_shape), natural_format(a, b)
    if is_gated and (b.lines % 2 or len(b_shape) == 1):
        raise ValueError(f"a gate needs an even number of columns, and b has shape {b_shape}")
    shape = *product[:-1], b.lines // 2 if is_gated else b.lines
    dropped = [axis for axis, extents in ((-2, a_shape), (-1, b_shape)) if len(extents) == 1]
    if dropped and mx_dtype(given.out, dtype):
        raise ValueError("an MX result needs matrices as a and b, not a vector")

    chains = _stages(given, product, dropped, pairs)
    results = [declare_epilog(plan, c, sums_format(a, b), _TYPED_LANES, shape) for c in chains]
    natural = results[-1] if results[-1].part and not natural.part else natural
    out = any_output(plan, given.out, without_axes(shape, dropped), dtype, natural)
    if not isinstance(out, Blocks):
        out = out.with_axes_added(dropped)
    elif (
        given.out is None
        and out.layout == "tiled"
        and covered(shape, "tiled") != matrices_of(shape)
    ):
        plan.zero(out.scales)  # No kernel here writes the padding of the tiles.
    job = Job(plan, a, (b,), chains, out, settings)
    if is_gated and all(shape):
        _cut_for_gate(job, pairs)
    return job


def _cut_for_gate(job: Job, pairs: gating.Pairs) -> None:
    b = job.b
    if not gating.can_cut(b, pairs):
        format = tensor_format(job.a, b) or sums_format(job.a, b)
        if (needed := repacked_bytes(b, format)) > job.room:
            raise ValueError(
                f"a gate needs {needed} bytes to dequantise b, which is more than memory_limit; "
                'with blocks along K and layout "rows" it needs none'
            )
        b = job.repack(b, format)
    job.sides = gating.side_of(b, pairs, 0), gating.side_of(b, pairs, 1)
