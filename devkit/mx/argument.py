"""An MX array as one argument of a kernel."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from typing_ext.compat import types
from typing_ext.memory.bundle import Bundle

from ..runtime.arguments import type_of
from ..runtime.arrays import Array
from ..runtime.fingerprints import READERS
from ..runtime.hints import ArrayHint
from ..runtime.tiling import Use, is_small
from .formats import BLOCK, Element


class MXType(Bundle):
    """`rounding` is what a store uses unless told otherwise. `access` adds the two functions."""

    def __init__(self, element: Element, layout: str, rounding: str, *parts: Any) -> None:
        self.element, self.layout, self.rounding = element, layout, rounding
        names = "data", "scales", "shape"
        super().__init__(
            f"MXArray_{element.name}_{layout}_{rounding}", dict(zip(names, parts, strict=True))
        )
        self.rank = len(parts[2])


_type = functools.lru_cache(maxsize=1024)(MXType)


@dataclass(frozen=True)
class Blocks:
    """With the blocked axis last. `data` may be longer than `shape` says, if that is padding."""

    data: Array
    scales: Array
    shape: tuple[int, ...]
    element: Element
    layout: str
    rounding: str = "rceil"
    is_written: bool = False

    @property
    def _numba_type_(self) -> MXType:
        parts = (
            type_of(self.data),
            type_of(self.scales),
            types.UniTuple(types.int64, len(self.shape)),
        )
        return _type(self.element, self.layout, self.rounding, *parts)

    def _parts(self) -> tuple[Any, ...]:
        return self.data, self.scales, self.shape

    def _plain_parts(self) -> tuple[Any, ...]:
        return ArrayHint(self.data), ArrayHint(self.scales), self.shape

    def _fingerprint(self, key: list[Any], values: list[Any]) -> None:
        key += self.element.name, self.layout, self.rounding
        READERS[tuple](self._parts(), key, values)

    def _uses(self) -> tuple[Use, Use]:
        items = BLOCK // self.element.packing
        return Use(self.data, items, self.is_written), Use(self.scales, 1, self.is_written)

    def is_regular(self) -> bool:
        return is_small(self.shape) and all(map(Use.is_regular, self._uses()))

    def argument(self, layout: str) -> "Blocks":
        data, scales = (use.argument(layout) for use in self._uses())
        return replace(self, data=data, scales=scales)
