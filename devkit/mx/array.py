"""`MXArray`: elements with their scales."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from typing_ext.core.errors import DTypeError

from ..runtime import arrays, checks
from ..runtime.arrays import Array
from ..runtime.fingerprints import READERS
from ..runtime.results import restrided
from . import conversions, exchange
from .argument import Blocks
from .formats import ELEMENTS, LAYOUTS, SCALE_DTYPE
from .layout import axis_from_the_end

_BYTE = np.dtype(np.uint8)


def as_scale_bytes(name: str, scales: Any) -> Array:
    array = arrays.require(name, scales)
    if array.dtype not in (_BYTE, SCALE_DTYPE):
        raise DTypeError(f"{name} has dtype {array.dtype}, and must be uint8 or {SCALE_DTYPE}")
    return replace(array, dtype=_BYTE)


@dataclass(frozen=True, eq=False)
class MXArray:
    """An array in an MX format, in blocks of 32 along `axis`. It wraps arrays without a copy.

    `data` holds the elements, as FP8 or as uint8 codes; `scales` holds a byte a block. e2m1 has
    two codes a byte, and needs the axis's `length` if that is odd.
    """

    data: Any
    scales: Any
    format: str = "e4m3"
    layout: str = "rows"
    axis: int = -1
    length: Any = None

    def __post_init__(self) -> None:
        checks.require_choice("format", self.format, ELEMENTS)
        checks.require_choice("layout", self.layout, LAYOUTS)
        element, fields = ELEMENTS[self.format], vars(self)
        data = arrays.require("data", exchange.unpacked_dtype(self.data, element))
        accepted = (_BYTE,) if element.packing > 1 else (element.dtype, _BYTE)
        if data.dtype not in accepted:
            needed = " or ".join(map(str, accepted)) + ", with two codes a byte" * (
                element.packing > 1
            )
            raise DTypeError(f"data has dtype {data.dtype}; {self.format} needs {needed}")
        is_recast = element.is_coded and data.dtype != _BYTE
        fields["data"] = restrided(replace(data, dtype=_BYTE)) if is_recast else data.owner
        if arrays.require("scales", self.scales).dtype != _BYTE:
            fields["scales"] = restrided(as_scale_bytes("scales", self.scales))
        fields["axis"] = axis = axis_from_the_end("data", data.shape, self.axis)
        most = data.shape[axis] * element.packing
        fields["length"] = most if self.length is None else operator.index(self.length)
        if not max(most - element.packing, -1) < self.length <= most:
            raise ValueError(f"length is {self.length}, and data holds {most} along axis {axis}")
        self._blocks()

    @classmethod
    def _of_checked(cls, *fields: Any) -> "MXArray":
        """Checking again would cost a repeated `quantize` half of its time on the host."""
        made = object.__new__(cls)
        vars(made).update(zip(cls.__dataclass_fields__, fields, strict=True))
        return made

    def _blocks(self) -> Blocks:
        return conversions.blocks_of(self.data, self.scales, *self._description())

    def _description(self) -> tuple[Any, ...]:
        return ELEMENTS[self.format], self.layout, self.axis, self.length

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        shape = list(self.data.shape)
        shape[self.axis] = self.length
        return tuple(shape)

    def dequantize(self, dtype: Any = np.float32) -> Any:
        """The values, as an array of data's kind, with stride 1 along `axis`."""
        return conversions.dequantize(self.data, self.scales, *self._description(), dtype)

    def with_layout(self, layout: str) -> "MXArray":
        """The same data, with its scales in that layout."""
        checks.require_choice("layout", layout, LAYOUTS)
        if layout == self.layout:
            return self
        scales = conversions.relaid_scales(self._blocks(), layout, self.axis)
        return self._of_checked(self.data, scales, self.format, layout, self.axis, self.length)

    def with_axis(self, axis: int) -> "MXArray":
        """The same memory, with the blocked axis moved there: for a matrix, its transpose."""
        axis = axis_from_the_end("the array", self.shape, axis)

        def moved(array: Any) -> Any:
            return restrided(arrays.require("", array).moveaxis(self.axis, axis))

        scales = moved(self.scales) if self.layout == "rows" else self.scales
        fields = self.format, self.layout, axis, self.length
        return self._of_checked(moved(self.data), scales, *fields)

    @property
    def T(self) -> "MXArray":
        """A matrix's transpose, on the same memory."""
        if len(self.shape) != 2:
            raise ValueError(f"T is for matrices, not shape {self.shape}; use with_axis()")
        return self.with_axis(-3 - self.axis)

    def to_numpy(self) -> tuple[Any, Any]:
        """Data and scales with ml_dtypes' types: views on the host, copies from a GPU."""
        return exchange.to_numpy(self)

    def to_torch(self) -> tuple[Any, Any]:
        """Data and scales as tensors of torch's FP8, FP4 and e8m0 types, without a copy."""
        return exchange.to_torch(self)

    def to_torchao(self, dtype: Any = None) -> Any:
        """A torchao MXTensor on the same memory, which stands for `dtype`, or for bfloat16."""
        return exchange.to_torchao(self, dtype)

    @classmethod
    def from_torchao(cls, tensor: Any) -> "MXArray":
        """On the same memory as a torchao MXTensor."""
        return cls(*exchange.fields_of_torchao(tensor))

    # As an argument of a kernel.

    def _argument(self) -> Blocks:
        if self.axis != -1:
            raise ValueError(
                f"a kernel takes an MXArray blocked along its last axis, not axis {self.axis}; "
                "pass its with_axis(-1)"
            )
        return self._blocks()

    @property
    def _numba_type_(self) -> Any:
        return self._argument()._numba_type_

    def _parts(self) -> tuple[Any, ...]:
        return self._argument()._parts()

    def _plain_parts(self) -> tuple[Any, ...]:
        return self._argument()._plain_parts()

    def _fingerprint(self, key: list[Any], values: list[Any]) -> None:
        key += self.format, self.layout, self.axis
        READERS[tuple]((self.data, self.scales, self.shape), key, values)
