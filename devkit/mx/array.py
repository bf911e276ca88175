"""`MXArray`, which holds elements together with their scales."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import format_of_dtype

from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, DTypeLike, checks
from ..runtime.arrays.array import HostArray
from ..runtime.arrays.results import restrided
from ..runtime.arrays.trees import Composite
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from . import conversions, exchange
from .argument import Blocks, MXType
from .formats import ELEMENTS, LAYOUTS, SCALE_DTYPE, Fields, FormatName, LayoutName, LibraryArray
from .layout import axis_from_the_end

if TYPE_CHECKING:
    import torch

_BYTE = np.dtype(np.uint8)


def as_scale_bytes(name: str, scales: ArrayLike) -> Array:
    array = arrays.require(name, scales)
    if array.dtype not in (_BYTE, SCALE_DTYPE):
        raise DTypeError(f"{name} has dtype {array.dtype}, and must be uint8 or {SCALE_DTYPE}")
    return replace(array, dtype=_BYTE)


@dataclass(frozen=True, eq=False)
class MXArray(Composite):
    """An array in an MX format, in blocks of 32 along one axis. It wraps arrays without a copy.

    Args:
        data: The elements, as FP8 or as uint8 codes. e2m1 has two codes a byte.
        scales: One byte for each block, as uint8 or e8m0.
        format: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1".
        layout: How the scales lie: "rows" or "tiled".
        axis: The axis that the blocks run along.
        length: The extent of that axis. Only e2m1 with an odd extent needs it.

    Raises:
        ValueError: An option is unknown, or the arrays' shapes or dtypes do not fit it.

    Example:
        values = dk.mx.MXArray(codes, scale_bytes, "e2m1").dequantize()
    """

    data: LibraryArray
    scales: LibraryArray
    format: FormatName = "e4m3"
    layout: LayoutName = "rows"
    axis: int = -1
    length: int = None  # type: ignore[assignment]  # It is filled in from data's shape.

    def __post_init__(self) -> None:
        checks.require_choice("format", self.format, ELEMENTS)
        checks.require_choice("layout", self.layout, LAYOUTS)
        element, fields = ELEMENTS[self.format], vars(self)
        data = arrays.require("data", exchange.unpacked_dtype(self.data, element))
        is_recast = element.is_coded and data.dtype == element.dtype and element.packing == 1
        fields["data"] = restrided(replace(data, dtype=_BYTE)) if is_recast else data.owner
        if arrays.require("scales", self.scales).dtype != _BYTE:
            fields["scales"] = restrided(as_scale_bytes("scales", self.scales))
        fields["axis"] = axis = axis_from_the_end("data", data.shape, self.axis)
        most = data.shape[axis] * element.packing
        fields["length"] = most if self.length is None else operator.index(self.length)
        self._blocks()

    @classmethod
    def _of_checked(cls, *fields: object) -> "MXArray":
        """Skip the checks, which would cost a repeated `quantize` most of its time on the host."""
        made = object.__new__(cls)
        vars(made).update(zip(_FIELD_NAMES, fields, strict=False))
        return made

    @property
    def _parts(self) -> tuple[Any, ...]:
        return (self.format, self.layout, self.axis, self.length), self.data, self.scales

    @classmethod
    def _of_parts(cls, fields: tuple[Any, ...], data: Array, scales: Array) -> "MXArray":
        return cls._of_checked(data, scales, *fields)

    @property
    def _fields(self) -> Fields:
        return Fields(*self._parts[0])

    def _blocks(self) -> Blocks:
        """Check the arrays as they are now, since they can change in place."""
        element, data = ELEMENTS[self.format], arrays.require("data", self.data)
        accepted = (_BYTE,) if element.packing > 1 else (element.dtype, _BYTE)
        if data.dtype not in accepted:
            needed = " or ".join(map(str, accepted))
            needed += ", with two codes a byte" * (element.packing > 1)
            raise DTypeError(f"data has dtype {data.dtype}; {self.format} needs {needed}")
        most = data.shape[axis_from_the_end("data", data.shape, self.axis)] * element.packing
        if not max(most - element.packing, -1) < self.length <= most:
            raise ValueError(
                f"length is {self.length}, and data holds {most} along axis {self.axis}"
            )
        scales = as_scale_bytes("scales", self.scales)
        return conversions.blocks_of(data, scales, element, self.layout, self.axis, self.length)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        shape = list(arrays.shape_of(self.data))
        shape[self.axis] = self.length
        return tuple(shape)

    def dequantize(self, dtype: DTypeLike = np.float32) -> LibraryArray:
        """Return the values as a new array of data's kind, with stride 1 along `axis`.

        Args:
            dtype: A float type. float16 and bfloat16 give their largest finite value for the first
                power of two that they lack, since their own largest values are quantised to it.

        Raises:
            TypeError: `dtype` is no float type.

        Example:
            y = dk.mx.quantize(x).dequantize(x.dtype)
        """
        return run(_plan_dequantize, (self,), (dtype,))

    def with_layout(self, layout: LayoutName) -> "MXArray":
        """Return the same data, with its scales in that layout."""
        checks.require_choice("layout", layout, LAYOUTS)
        if layout == self.layout:
            return self
        scales = run(_plan_relayout, (self,), (layout,))
        return self._of_checked(self.data, scales, self.format, layout, self.axis, self.length)

    def with_axis(self, axis: SupportsIndex) -> "MXArray":
        """Return the same memory with the blocked axis moved there, which transposes a matrix."""
        axis = axis_from_the_end("the array", self.shape, axis)

        def moved(array: ArrayLike) -> ArrayLike:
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

    def to_numpy(self) -> tuple[HostArray, HostArray]:
        """Return data and scales with ml_dtypes' types: views on the host, copies from a GPU."""
        return exchange.to_numpy(self.data, self.scales, self.format)

    def to_torch(self) -> "tuple[torch.Tensor, torch.Tensor]":
        """Return data and scales as tensors of torch's FP8, FP4 and e8m0 types, without a copy."""
        return exchange.to_torch(self.data, self.scales, self.format)

    def to_torchao(self, dtype: "torch.dtype | None" = None) -> "torch.Tensor":
        """Return a torchao MXTensor on the same memory, which stands for `dtype` or bfloat16."""
        rows = self.with_axis(-1)
        return exchange.to_torchao(rows.data, rows.scales, self._fields, self.shape, dtype)

    @classmethod
    def from_torchao(cls, tensor: "torch.Tensor") -> "MXArray":
        """Return an array on the same memory as a torchao MXTensor."""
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
    def _numba_type_(self) -> MXType:
        return self._argument()._numba_type_

    def _members(self) -> Sequence[object]:
        return self._argument()._members()

    def _plain_parts(self) -> Sequence[object]:
        return self._argument()._plain_parts()


_FIELD_NAMES = tuple(MXArray.__dataclass_fields__)


def _plan_dequantize(target: Target, q: MXArray, dtype: DTypeLike) -> LaunchPlan:
    format = format_of_dtype(arrays.numpy_dtype(dtype))
    if not format.is_float:
        raise DTypeError(f"dtype must be a float type, not {format}")
    blocks = q._blocks()
    return conversions.plan_values(
        target, blocks, conversions.values_allocation(blocks, q.axis, format)
    )


def _plan_relayout(target: Target, q: MXArray, layout: LayoutName) -> LaunchPlan:
    return conversions.plan_scales(target, q._blocks(), layout, q.axis)
