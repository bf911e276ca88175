"""`MXArray`, which holds elements together with their scales."""

import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import UINT8, format_of_dtype

from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, DTypeLike, checks
from ..runtime.arrays.array import HostArray
from ..runtime.arrays.results import copy_beside, restrided
from ..runtime.arrays.tensors import is_tracing
from ..runtime.arrays.trees import Composite, arrays_in
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from . import conversions, exchange, views
from .argument import Blocks, MXType
from .formats import (
    SCALE_DTYPE,
    BlockShape,
    Fields,
    FormatName,
    LayoutName,
    LibraryArray,
    Scheme,
    block_shape,
    scheme_of,
)
from .layout import axis_from_the_end

if TYPE_CHECKING:
    import torch

_BYTE = np.dtype(np.uint8)


def as_scale_bytes(name: str, scales: ArrayLike, dtype: np.dtype[Any] = SCALE_DTYPE) -> Array:
    array = arrays.require(name, scales)
    if array.dtype not in (_BYTE, dtype):
        raise DTypeError(f"{name} has dtype {array.dtype}, and must be uint8 or {dtype}")
    return replace(array, dtype=_BYTE)


def _held_scales(scales: ArrayLike, scheme: Scheme) -> Array:
    if scheme.held_scale is UINT8:
        return as_scale_bytes("scales", scales, SCALE_DTYPE if scheme.is_mx else scheme.scale.dtype)
    if (array := arrays.require("scales", scales)).dtype != scheme.scale.dtype:
        raise DTypeError(f"scales has dtype {array.dtype}, and must be {scheme.scale}")
    checks.require_aligned("scales", array)
    return array


@dataclass(frozen=True, eq=False, repr=False)
class MXArray(Composite):
    """An array in a block-scaled format: MX, NVFP4 or block FP8. It wraps arrays without a copy.

    Indexing it with integers and slices gives a view, as long as no block is cut.

    Args:
        data: The elements, as FP8 or as uint8 codes. FP4 has two codes a byte.
        scales: One for each block. MX has e8m0 and NVFP4 e4m3, which may both come as uint8, and
            block FP8 has float32.
        format: "e4m3", "e5m2", "e2m3", "e3m2", "e2m1" or "nvfp4".
        layout: How the scales lie: "rows" or "tiled".
        axis: The axis that the blocks run along.
        length: The extent of that axis. Only FP4 with an odd extent needs it.
        block: (1, 128) or (128, 128) for block FP8. The second extent lies along `axis`.
        tensor_scale: NVFP4's float32 array with one scale for all, or of shape (..., 1, 1).

    Raises:
        ValueError: An option is unknown, or the arrays' shapes or dtypes do not fit it.

    Example:
        values = dk.mx.MXArray(codes, scale_bytes, "e2m1").dequantize()
    """

    __array_ufunc__ = None  # NumPy would take it for a scalar, and blame the shapes in `x @ q`.

    data: LibraryArray
    scales: LibraryArray
    format: FormatName = "e4m3"
    layout: LayoutName = "rows"
    axis: int = -1
    length: int = None  # type: ignore[assignment]  # It is filled in from data's shape.
    block: BlockShape | None = None
    tensor_scale: LibraryArray = None

    def __post_init__(self) -> None:
        if is_tracing() and self.length is not None:  # The compiled call makes the checks.
            return
        scheme, fields = scheme_of(self.format, block_shape(self.block), self.layout), vars(self)
        element, fields["block"] = scheme.element, scheme.block
        data = arrays.require("data", exchange.unpacked_dtype(self.data, element))
        is_recast = element.is_coded and data.dtype == element.dtype and element.packing == 1
        fields["data"] = restrided(replace(data, dtype=_BYTE)) if is_recast else data.owner
        if scheme.is_mx and arrays.require("scales", self.scales).dtype != _BYTE:
            fields["scales"] = restrided(as_scale_bytes("scales", self.scales))
        fields["axis"] = axis = axis_from_the_end("data", data.shape, self.axis)
        most = data.shape[axis] * element.packing
        fields["length"] = most if self.length is None else operator.index(self.length)
        if isinstance(self.tensor_scale, numbers.Real):
            fields["tensor_scale"] = copy_beside(data, np.array([self.tensor_scale], np.float32))
        self._blocks()

    @classmethod
    def _of_checked(cls, *fields: object) -> "MXArray":
        """Skip the checks, which would cost a repeated `quantize` most of its time on the host."""
        if is_tracing():
            return cls(*fields)  # type: ignore[arg-type]
        made = object.__new__(cls)
        vars(made).update(zip(_FIELD_NAMES, fields, strict=False))
        return made

    @property
    def _parts(self) -> tuple[Any, ...]:
        fields = self.format, self.layout, self.axis, self.length, self.block
        return fields, self.data, self.scales, self.tensor_scale

    @classmethod
    def _of_parts(
        cls, fields: tuple[Any, ...], data: Array, scales: Array, tensor_scale: Array | None
    ) -> "MXArray":
        return cls._of_checked(data, scales, *fields, tensor_scale)

    @property
    def _fields(self) -> Fields:
        return Fields(*self._parts[0])

    @property
    def _scheme(self) -> Scheme:
        return scheme_of(self.format, self.block)

    def _blocks(self) -> Blocks:
        """Check the arrays as they are now, since they can change in place."""
        scheme, data = self._scheme, arrays.require("data", self.data)
        element = scheme.element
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
        if scheme.has_tensor_scale != (self.tensor_scale is not None):
            wanted = "needs a" if scheme.has_tensor_scale else "has no"
            raise ValueError(f"{self.format} {wanted} tensor_scale")
        scales = _held_scales(self.scales, scheme)
        q = conversions.blocks_of(data, scales, scheme, self.layout, self.axis, self.length)
        if not scheme.has_tensor_scale:
            return q
        outer = arrays.require("tensor_scale", self.tensor_scale)
        checks.require_usable_together({"data": data, "tensor_scale": outer})
        return replace(q, tensor_scale=conversions.for_each_matrix(outer, q.shape, self.axis))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        shape = list(self.data.shape if is_tracing() else arrays.shape_of(self.data))
        shape[self.axis] = self.length
        return tuple(shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements and all their scales take."""
        return sum(array.size * array.dtype.itemsize for array in arrays_in(self))

    def __repr__(self) -> str:
        data, scheme = arrays.require("data", self.data), self._scheme
        return (
            f"<MXArray {self.format} of shape {self.shape}, blocks of {scheme.rows} x "
            f"{scheme.length} along axis {self.axis}, {self.layout!r} scales, {self.nbytes} bytes "
            f"of {data.kind} on {data.place}>"
        )

    def __getitem__(self, index: views.Index) -> "MXArray":
        return replace(self, **views.sliced(self, index))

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
        scheme_of(self.format, self.block, layout)
        if layout == self.layout:
            return self
        return replace(self, scales=run(_plan_relayout, (self,), (layout,)), layout=layout)

    def with_axis(self, axis: SupportsIndex) -> "MXArray":
        """Return the same memory with the blocked axis moved there, which transposes a matrix."""
        axis = axis_from_the_end("the array", self.shape, axis)
        if axis < -2 and (self.block or self.tensor_scale is not None):
            return replace(self._moved(self.axis, axis, axis))  # This runs the checks.
        return self._moved(self.axis, axis, axis)

    def _moved(self, source: int, destination: int, axis: int) -> "MXArray":
        def moved(array: LibraryArray) -> ArrayLike:
            if hasattr(array, "movedim"):  # torch can trace its own method.
                return array.movedim(source, destination)
            return restrided(arrays.require("", array).moveaxis(source, destination))

        scales = moved(self.scales) if self.layout == "rows" else self.scales
        fields = self._fields._replace(axis=axis)
        return self._of_checked(moved(self.data), scales, *fields, self.tensor_scale)

    @property
    def T(self) -> "MXArray":
        """A matrix's transpose, on the same memory."""
        if self.ndim != 2:
            raise ValueError(f"T is for matrices, not shape {self.shape}; use mT or with_axis()")
        return self.mT

    @property
    def mT(self) -> "MXArray":
        """The same memory, with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs two or more axes, not shape {self.shape}")
        if self.axis < -2 and self.layout == "tiled":
            raise ValueError("tiled scales have no such view; use with_layout('rows') first")
        return self._moved(-1, -2, self.axis if self.axis < -2 else -3 - self.axis)

    def to_numpy(self) -> tuple[HostArray, HostArray]:
        """Return data and scales with ml_dtypes' types: views on the host, copies from a GPU."""
        return exchange.to_numpy(self.data, self.scales, self._scheme)

    def to_torch(self) -> "tuple[torch.Tensor, torch.Tensor]":
        """Return data and scales as tensors of torch's FP8, FP4 and e8m0 types, without a copy."""
        return exchange.to_torch(self.data, self.scales, self._scheme)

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
