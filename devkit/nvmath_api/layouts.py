"""How results lie in memory. As in nvmath-python, they follow the operands."""

import math
from dataclasses import replace

from typing_ext.core.formats import Format

from ..gemm.scaling import without_axes
from ..runtime.arrays import Array, row_major_strides
from ..runtime.arrays.array import Shape
from ..runtime.arrays.results import Allocation
from ..runtime.operations.plan import LaunchPlan
from .enums import MatmulEpilog
from .problem import Problem


def transposed(array: Array) -> Array:
    return array.moveaxis(-1, -2)


def repeated(array: Array, batch: Shape) -> Array:
    """Return a view of matrices that is broadcast over a batch."""
    pairs = zip(array.shape[:-2], array.strides, strict=False)
    steps = [0] * (len(batch) + 2 - len(array.shape)) + [step * (n > 1) for n, step in pairs]
    return replace(array, shape=(*batch, *array.shape[-2:]), strides=(*steps, *array.strides[-2:]))


def is_column_major(problem: Problem) -> bool:
    """Return whether the result is: with an epilog, or if c is, or with no c if a is."""
    if problem.recipe.epilog != MatmulEpilog.DEFAULT:
        return True
    if 1 in problem.shape[-2:]:  # Both orders give the same addresses.
        return False
    leader = problem.operands.a if problem.operands.c is None else problem.operands.c
    return bool(leader.strides[-2] == leader.dtype.itemsize)


def _batch_order(problem: Problem) -> list[int]:
    """Return the batch axes from the slowest to the fastest, as a whole operand has them."""
    batch = problem.shape[:-2]
    for operand in (problem.operands.a, problem.operands.b):
        if operand.shape[:-2] == batch and all(operand.strides[:-2]):
            return sorted(range(len(batch)), key=lambda axis: -abs(operand.strides[axis]))
    return list(range(len(batch)))


def add_result(
    plan: LaunchPlan,
    problem: Problem,
    matrix: Shape,
    format: Format,
    by_columns: bool = True,
    dropped: tuple[int, ...] = (),
) -> Array:
    """Add a dense batch of matrices as a result, which the caller sees without `dropped` axes."""
    shape, itemsize = (*problem.shape[:-2], *matrix), format.dtype.itemsize
    order = _batch_order(problem) + ([-1, -2] if by_columns else [-2, -1])
    steps = [0] * len(shape)
    for place, axis in enumerate(order):
        steps[axis] = itemsize * math.prod(shape[faster] for faster in order[place + 1 :])
    shown, strides = (without_axes(items, list(dropped)) for items in (shape, tuple(steps)))
    if shown and strides == row_major_strides(shown, itemsize):
        allocation = Allocation(shown, format)
    else:
        allocation = Allocation((math.prod(shape),), format, (shown, strides))
    return replace(plan.result(allocation), shape=shape, strides=tuple(steps))
