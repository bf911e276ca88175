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
from .formats import BLOCK, Element, Scheme


class MXType(Bundle):
    """The Numba type of an MX array. A store uses its `rounding` unless it is told otherwise."""

    def __init__(self, scheme: Scheme, layout: str, rounding: str, *parts: types.Type) -> None:
        self.scheme, self.element = scheme, scheme.element
        self.layout, self.rounding = layout, rounding
        names = "data", "scales", "shape", "tensor_scale"
        super().__init__(
            f"MXArray_{scheme}_{layout}_{rounding}", dict(zip(names, parts, strict=False))
        )
        self.rank = len(parts[2])


_type = functools.lru_cache(maxsize=1024)(MXType)


@dataclass(frozen=True)
class Blocks(Composite):
    """An MX array with its blocked axis last. `data` is longer than `shape` if it has padding.

    A `tensor_scale` has data's axes, with one element for each matrix. Without one it counts as 1.
    """

    data: Array
    scales: Array
    shape: Shape
    scheme: Scheme
    layout: str
    rounding: str = "rceil"
    is_written: bool = False
    tensor_scale: Array | None = None

    @property
    def element(self) -> Element:
        return self.scheme.element

    @property
    def _parts(self) -> tuple[Any, ...]:
        fields = self.shape, self.scheme, self.layout, self.rounding, self.is_written
        return fields, self.data, self.scales, self.tensor_scale

    @classmethod
    def _of_parts(
        cls, fields: tuple[Any, ...], data: Array, scales: Array, tensor_scale: Array | None
    ) -> "Blocks":
        return replace(cls(data, scales, *fields), tensor_scale=tensor_scale)

    @property
    def _numba_type_(self) -> MXType:
        extents = types.UniTuple(types.int64, len(self.shape))
        parts = (type_of(x) if isinstance(x, Array) else extents for x in self._members())
        return _type(self.scheme, self.layout, self.rounding, *parts)

    def _members(self) -> tuple[Array | Shape, ...]:
        return self.data, self.scales, self.shape, *filter(None, [self.tensor_scale])

    def _plain_parts(self) -> tuple[ArrayHint | Shape, ...]:
        return tuple(ArrayHint(x) if isinstance(x, Array) else x for x in self._members())

    def _uses(self) -> tuple[Use, Use]:
        items = max(BLOCK, self.scheme.length) // self.element.packing
        return Use(self.data, items, self.is_written), Use(self.scales, 1, self.is_written)

    def is_ragged(self) -> bool:
        return is_small(self.shape) and all(map(Use.is_ragged, self._uses()))

    def is_regular(self) -> bool:
        return is_small(self.shape) and all(map(Use.is_regular, self._uses()))

    def argument(self, layout: Layout) -> "Blocks":
        data, scales = (use.argument(layout) for use in self._uses())
        outer = self.tensor_scale and Use(self.tensor_scale, 1).argument("A")
        return replace(self, data=data, scales=scales, tensor_scale=outer)
