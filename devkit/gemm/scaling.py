"""alpha, the operands' scales and beta C, as stages in front of the gate and the epilog."""

import numbers
from typing import Any

from ..epilogs import stages
from ..epilogs.chain import Epilog, PythonFloat, identity
from ..runtime import arrays, checks
from ..runtime.fingerprints import READERS
from . import gating


def _number(name: str, value: Any) -> Any:
    if isinstance(value, (float, int, numbers.Real)):
        return float(value)
    if isinstance(value, numbers.Complex):
        return complex(value)
    raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def _operand(number: Any) -> Any:
    return PythonFloat.of(number) if type(number) is float else number


def _scaling(name: str, scales: tuple[Any, ...], axis: int, product: tuple[int, ...]) -> Epilog:
    chain, lines = (
        identity,
        (*product[:-2], *((product[-2], 1) if axis == -2 else (1, product[-1]))),
    )
    for scale in scales:
        array = arrays.require(name, scale)
        is_batch = len(array.shape) > 1 and checks.broadcasts(array.shape, lines)
        if not (array.size == 1 or array.shape == (product[axis],) or is_batch):
            raise ValueError(
                f"{name} has shape {array.shape}; it holds one scale, or one for each "
                f"{'row of a' if axis == -2 else 'column of b'}: {(product[axis],)} or {lines}"
            )
        chain |= stages.unchecked_scale(scale, array.shape, axis)
    return chain


class Chains:
    """Stands in for the epilog in a repeated call, which need not make stages of its parts."""

    def __init__(
        self,
        a_scales: list[Any],
        b_scales: list[Any],
        alpha: Any,
        c: Any,
        beta: Any,
        gate: Epilog,
        epilog: Epilog,
    ) -> None:
        factor = _number("alpha", alpha)
        kept: tuple[list[Any], list[Any]] = [], []
        for given, side in zip((a_scales, b_scales), kept, strict=True):
            for scale in given:
                if getattr(scale, "shape", None) or not isinstance(scale, numbers.Number):
                    side.append(scale)
                else:
                    factor *= _number("a scale", scale)
        self._a_scales, self._b_scales = map(tuple, kept)
        self._factor = None if factor == 1 else _operand(factor)
        self._c, self._beta = c, None if c is None or beta == 0 else _operand(_number("beta", beta))
        self._gate, self._epilog = gate, epilog
        self._stages = gate._stages, epilog._stages

    def _fingerprint(self, key: list[Any], values: list[Any]) -> None:
        parts = self._a_scales, self._b_scales, self._factor, self._c, self._beta
        READERS[tuple]((*parts, self._gate, self._epilog), key, values)

    def _values(self) -> list[Any]:
        return [
            *self._a_scales,
            *self._b_scales,
            self._c,
            *self._gate._values(),
            *self._epilog._values(),
        ]

    def _has_side_outputs(self) -> bool:
        return self._gate._has_side_outputs() or self._epilog._has_side_outputs()

    def _addition(self, product: tuple[int, ...], dropped: list[int]) -> Epilog:
        if self._c is None:
            return identity
        c = given = arrays.require("c", self._c)
        if len(c.shape) == len(product) - len(dropped):
            c = c.with_axes_added(dropped)
        if not checks.broadcasts(c.shape, product):
            raise ValueError(f"c has shape {given.shape}, which does not broadcast to {product}")
        return identity if self._beta is None else stages.add(c, self._beta)

    def arranged(
        self, product: tuple[int, ...], dropped: list[int], pairs: str | None
    ) -> tuple[Epilog, ...]:
        """As `finish.finished` takes them. The result lacks the product's `dropped` axes."""
        by_rows = _scaling("a_scale", self._a_scales, -2, product)
        by_rows |= identity if self._factor is None else stages.by_number(self._factor)
        by_columns = _scaling("b_scale", self._b_scales, -1, product) | self._addition(
            product, dropped
        )
        if not pairs:
            return (by_rows | by_columns | self._epilog,)
        sides = (by_rows | gating.side_of_stages(by_columns, pairs, side) for side in (0, 1))
        return *sides, self._gate, self._epilog
