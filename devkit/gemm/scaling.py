"""alpha, the operands' scales and beta C, as stages in front of the gate and the epilog."""

import numbers
from typing import Any

from ..epilogs import stages
from ..epilogs.chain import Epilog, identity
from ..runtime import arrays
from . import gating


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    fits = all(n in (1, m) for n, m in zip(given[::-1], shape[::-1], strict=False))
    return fits and len(given) <= len(shape)


def _number(name: str, value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, numbers.Complex):
        return complex(value)
    raise TypeError(f"{name} must be a number, not {type(value).__name__}")


class Chains(Epilog):
    """All of a product's stages as one chain, which knows its parts."""

    def __init__(
        self,
        scales: dict[str, list[Any]],
        alpha: Any,
        c: Any,
        beta: Any,
        gate: Epilog,
        epilog: Epilog,
    ) -> None:
        """`scales` has those of "a_scale" and of "b_scale"."""
        factor, self._named = _number("alpha", alpha), []
        parts = {"a_scale": identity, "b_scale": identity}
        for (name, given), axis in zip(scales.items(), (-2, -1), strict=True):
            for scale in given:
                if isinstance(scale, numbers.Number):
                    factor *= _number(name, scale)
                else:
                    self._named.append((name, array := arrays.require(name, scale), axis))
                    parts[name] |= stages.unchecked_scale(scale, array.shape, axis)
        self._by_rows = parts["a_scale"] | (identity if factor == 1 else stages.scale(factor))
        self._by_columns, self._c, self._beta = parts["b_scale"], c, _number("beta", beta)
        self._added = identity if c is None or self._beta == 0 else stages.add(c, self._beta)
        self._gate, self._epilog = gate, epilog
        whole = self._by_rows | self._by_columns | self._added | gate | epilog
        super().__init__(whole._stages, whole._operands, whole._checks)

    def _check_scales(self, product: tuple[int, ...]) -> None:
        for name, array, axis in self._named:
            lines = (*product[:-2], *((product[-2], 1) if axis == -2 else (1, product[-1])))
            if (
                array.size != 1
                and array.shape != (product[axis],)
                and not (len(array.shape) > 1 and _broadcasts(array.shape, lines))
            ):
                raise ValueError(
                    f"{name} has shape {array.shape}; it holds one scale, or one for each "
                    f"{'row of a' if axis == -2 else 'column of b'}: {(product[axis],)} or {lines}"
                )

    def arranged(
        self, product: tuple[int, ...], dropped: list[int], pairs: str | None
    ) -> tuple[Epilog, ...]:
        """As `finish.finished` takes them. The result lacks the product's `dropped` axes."""
        self._check_scales(product)
        added = self._added
        if self._c is not None:
            c = given = arrays.require("c", self._c)
            if len(c.shape) == len(product) - len(dropped):
                for axis in sorted(dropped, reverse=True):
                    c = c.with_axis_added(axis)
            if not _broadcasts(c.shape, product):
                raise ValueError(
                    f"c has shape {given.shape}, which does not broadcast to {product}"
                )
            if added._stages:
                added = Epilog(added._stages, (stages.add(c)._operands[0], *added._operands[1:]))
        if not pairs:
            return (self._by_rows | self._by_columns | added | self._epilog,)
        sides = (gating.side_of_stages(self._by_columns | added, pairs, side) for side in (0, 1))
        return *(self._by_rows | side for side in sides), self._gate, self._epilog
