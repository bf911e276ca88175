"""From `matmul`'s arguments to a checked job."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..epilogs.apply import plain_target
from ..epilogs.chain import Epilog
from ..epilogs.fusion import check_epilog
from ..mx.argument import Blocks
from ..mx.formats import DType
from ..mx.layout import covered
from ..mx.target import given_blocks, named_parts, new_blocks
from ..runtime import arrays, checks
from ..runtime.arrays import Array
from ..runtime.replay import Results
from ..runtime.tiling import matrices_of
from . import gating
from .job import Job, Settings, repacked_bytes
from .operands import Operand, natural_format, operand, sums_format, tensor_format
from .scaling import Chains

_TYPED_LANES = 8


class Request(NamedTuple):
    """What is the same in every repetition of a call. `kinds` are as `operand` takes them."""

    kinds: tuple[Any, Any]
    dtype: Any
    pairs: str | None
    settings: Settings


def _product_shape(a: Operand, b: Operand, shapes: Any) -> tuple[int, ...]:
    """With an axis for a vector's missing one."""
    described = f"a has shape {shapes[0]} and b has shape {shapes[1]}"
    if a.depth != b.depth:
        raise ValueError(f"{described}: a's last axis must match b's rows")
    try:
        return *np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2]), a.lines, b.lines
    except ValueError:
        raise ValueError(f"{described}, whose batches do not broadcast") from None


def _mx_target(like: Array, dtype: DType) -> tuple[Blocks, Results]:
    has_padding = covered(like.shape, dtype.layout)[1:] != matrices_of(like.shape)[1:]
    return new_blocks(like, dtype, -1, zeroes_scales=has_padding and dtype.layout == "tiled")


def plan(
    a_data: Any,
    a_scales: Any,
    b_data: Any,
    b_scales: Any,
    epilog: Epilog | Chains,
    out: Any,
    request: Request,
) -> tuple[Job, Array, Results]:
    """With the array that results are made beside, and those results."""
    (a, a_shape), (b, b_shape) = (
        operand("a", a_data, a_scales, request.kinds[0]),
        operand("b", b_data, b_scales, request.kinds[1]),
    )
    product, natural, pairs = (
        _product_shape(a, b, (a_shape, b_shape)),
        natural_format(a, b),
        request.pairs,
    )
    if pairs and (b.lines % 2 or len(b_shape) == 1):
        raise ValueError(f"a gate needs an even number of columns, and b has shape {b_shape}")
    shape = *product[:-1], b.lines // 2 if pairs else b.lines
    dropped = [axis for axis, given in ((-2, a_shape), (-1, b_shape)) if len(given) == 1]
    shown = tuple(n for axis, n in enumerate(shape, -len(shape)) if axis not in dropped)

    read, mx = a.named_arrays() | b.named_arrays(), isinstance(request.dtype, DType)
    if mx and dropped:
        raise ValueError("an MX result needs matrices as a and b, not a vector")
    given: Any = None
    written: dict[str, Array] = {}
    if out is not None and mx:
        written = named_parts(given := given_blocks(out, shape, request.dtype, -1))
    elif out is not None:
        checks.require_output("out", given := arrays.require("out", out), shown)
        written = {"out": given.with_axes_added(dropped)}

    stages = epilog.arranged(product, dropped, pairs) if isinstance(epilog, Chains) else (epilog,)
    format = sums_format(a, b)
    for chain in stages:
        result = check_epilog(chain, format, _TYPED_LANES, shape, read, written, in_place=())
    if result.part and not natural.part:
        natural = result

    like = arrays.require("a", a_data)
    target: Any
    if mx:
        target, results = (
            (given, []) if given else _mx_target(replace(like, shape=shape), request.dtype)
        )
    else:
        target, results = plain_target(replace(like, shape=shown), given, request.dtype, natural)
        target = target.with_axes_added(dropped)
    job = Job(a, (b,), stages, target, request.settings)
    if pairs and math.prod(shape):
        _cut_for_gate(job, pairs)
    return job, like, results


def _cut_for_gate(job: Job, pairs: str) -> None:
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
