"""An MX array as one argument of a kernel."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from typing_ext.compat import types
from typing_ext.memory.bundle import Bundle

from ..runtime.arrays.array import Array, Layout, Shape
from ..runtime.arrays.hints import ArrayHint
from ..runtime.arrays.trees import Composite
from ..runtime.launch.signatures import type_of
from ..runtime.operations.tiling import Use, is_small
from .formats import BLOCK, Element


class MXType(Bundle):
    """The Numba type of an MX array. A store uses its `rounding` unless it is told otherwise."""

    def __init__(self, element: Element, layout: str, rounding: str, *parts: types.Type) -> None:
        self.element, self.layout, self.rounding = element, layout, rounding
        names = "data", "scales", "shape"
        super().__init__(
            f"MXArray_{element.name}_{layout}_{rounding}", dict(zip(names, parts, strict=True))
        )
        self.rank = len(parts[2])


_type = functools.lru_cache(maxsize=1024)(MXType)


@dataclass(frozen=True)
class Blocks(Composite):
    """An MX array with its blocked axis last. `data` is longer than `shape` if it has padding."""

    data: Array
    scales: Array
    shape: Shape
    element: Element
    layout: str
    rounding: str = "rceil"
    is_written: bool = False

    @property
    def _parts(self) -> tuple[Any, ...]:
        fields = self.shape, self.element, self.layout, self.rounding, self.is_written
        return fields, self.data, self.scales

    @classmethod
    def _of_parts(cls, fields: tuple[Any, ...], data: Array, scales: Array) -> "Blocks":
        return cls(data, scales, *fields)

    @property
    def _numba_type_(self) -> MXType:
        parts = (
            type_of(self.data),
            type_of(self.scales),
            types.UniTuple(types.int64, len(self.shape)),
        )
        return _type(self.element, self.layout, self.rounding, *parts)

    def _members(self) -> tuple[Array, Array, Shape]:
        return self.data, self.scales, self.shape

    def _plain_parts(self) -> tuple[ArrayHint, ArrayHint, Shape]:
        return ArrayHint(self.data), ArrayHint(self.scales), self.shape

    def _uses(self) -> tuple[Use, Use]:
        items = BLOCK // self.element.packing
        return Use(self.data, items, self.is_written), Use(self.scales, 1, self.is_written)

    def is_ragged(self) -> bool:
        return is_small(self.shape) and all(map(Use.is_ragged, self._uses()))

    def is_regular(self) -> bool:
        return is_small(self.shape) and all(map(Use.is_regular, self._uses()))

    def argument(self, layout: Layout) -> "Blocks":
        data, scales = (use.argument(layout) for use in self._uses())
        return replace(self, data=data, scales=scales)
