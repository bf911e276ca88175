"""Turns alpha, the operands' scales and beta C into stages in front of the gate and the epilog."""

import numbers
from typing import Any, NamedTuple, cast

import numpy as np

from ..epilogs import stages
from ..epilogs.chain import Epilog, identity
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, checks
from ..runtime.arrays.array import Scalar, Shape

Scale = complex | np.number[Any] | ArrayLike


def _number(name: str, value: object) -> complex:
    if isinstance(value, (float, int, numbers.Real)):
        return float(value)
    if isinstance(value, numbers.Complex):
        return complex(value)
    wanted = "a number or an array" if name.endswith("scale") else "a number"
    raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def as_int32(x: complex | None) -> complex | None:
    """Return a float that an int32 holds as that, and anything else as it is."""
    if isinstance(x, float) and x.is_integer() and abs(x) < 2**31:
        return cast(int, np.int32(x))
    return x


class Scaling(NamedTuple):
    """The arrays and numbers that scale a product or add to it. What has no effect is None."""

    a_scale: ArrayLike | None = None
    b_scale: ArrayLike | None = None
    factor: complex | None = None
    c: ArrayLike | None = None
    beta: complex | None = None

    @property
    def is_whole(self) -> bool:
        """Return whether these specs hold only integers, so that integer sums stay exact."""
        given = cast(list[Array | Scalar], [x for x in self if x is not None])
        kinds = (x.dtype if isinstance(x, Array) else np.dtype(x.kind) for x in given)
        return all(dtype.kind in "iub" for dtype in kinds)

    @classmethod
    def of(
        cls,
        alpha: complex,
        a_scale: Scale | None,
        b_scale: Scale | None,
        c: ArrayLike | None,
        beta: complex,
    ) -> "Scaling":
        """Fold the scales that are numbers into alpha."""
        factor = _number("alpha", alpha)
        scales: list[Any] = [a_scale, b_scale]
        for side, scale in enumerate(scales):
            if not (scale is None or arrays.is_array(scale)):
                factor, scales[side] = factor * _number("ab"[side] + "_scale", scale), None
        weight = None if c is None or beta == 0 else _number("beta", beta)
        return cls(scales[0], scales[1], None if factor == 1 else factor, c, weight)


def by_lines(name: str, scales: list[Scale | None], axis: int, product: Shape) -> Epilog:
    """Return the stages that scale the product's rows (axis -2) or columns (axis -1)."""
    chain = identity
    lines = (*product[:-2], *((product[-2], 1) if axis == -2 else (1, product[-1])))
    for array in (arrays.require(name, scale) for scale in scales if scale is not None):
        is_batch = len(array.shape) > 1 and checks.broadcasts(array.shape, lines)
        if not (array.size == 1 or array.shape == (product[axis],) or is_batch):
            raise ValueError(
                f"{name} has shape {array.shape}; it holds one scale, or one for each "
                f"{'row of a' if axis == -2 else 'column of b'}: {(product[axis],)} or {lines}"
            )
        chain |= stages.scale(array, axis)
    return chain


def addition(scaling: Scaling, product: Shape, dropped: list[int]) -> Epilog:
    """Return the stage that adds beta C. The caller's result lacks the product's `dropped` axes."""
    if scaling.c is None:
        return identity
    c, shown = arrays.require("c", scaling.c), without_axes(product, dropped)
    if checks.broadcasts(c.shape, shown):
        c = c.with_axes_added(dropped)
    elif not checks.broadcasts(c.shape, product):
        raise ValueError(f"c has shape {c.shape}, which does not broadcast to {shown}")
    return identity if scaling.beta is None else stages.add(c, scaling.beta)


def without_axes(shape: Shape, dropped: list[int]) -> Shape:
    return tuple(n for axis, n in enumerate(shape, -len(shape)) if axis not in dropped)
