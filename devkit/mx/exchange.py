"""Converting between the arrays of an `MXArray` and the types of ml_dtypes, torch and torchao."""

import importlib
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime import arrays
from ..runtime.arrays import ArrayLike, moved
from ..runtime.arrays.array import HostArray, Shape
from ..runtime.arrays.results import restrided, to_host
from ..runtime.device import driver
from .formats import BLOCK, ELEMENTS, SCALE_DTYPE, Element, Fields, Scheme, scheme_of
from .layout import TILE_ROWS, padded_to_tiles

if TYPE_CHECKING:
    import torch

_TORCH_NAMES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn_x2"}


def unpacked_dtype(data: ArrayLike, element: Element) -> ArrayLike:
    """Return torch's pairs of e2m1, which NumPy has no name for, as bytes."""
    is_pairs = element.packing > 1 and str(getattr(data, "dtype", "")) == "torch.float4_e2m1fn_x2"
    return data.view(importlib.import_module("torch").uint8) if is_pairs else data  # type: ignore[union-attr]


def _scale_dtype(scheme: Scheme) -> np.dtype[Any]:
    return SCALE_DTYPE if scheme.is_mx else scheme.scale.dtype


def to_numpy(data: ArrayLike, scales: ArrayLike, scheme: Scheme) -> tuple[HostArray, HostArray]:
    element = scheme.element
    codes, powers = (to_host(arrays.require("", part)) for part in (data, scales))
    codes = codes.view(element.dtype if element.packing == 1 else np.uint8)
    return codes, powers.view(_scale_dtype(scheme))


def in_torch(part: ArrayLike) -> "torch.Tensor":
    """Return a tensor on the same memory, of uint8 if its elements are single bytes."""
    import torch

    array = arrays.require("", part)
    is_bytes = array.dtype.itemsize == 1
    if array.kind == "torch":
        return array.owner.view(torch.uint8) if is_bytes else array.owner
    view = restrided(replace(array, dtype=np.dtype(np.uint8)) if is_bytes else array)
    if array.device is None:
        return torch.from_numpy(view)
    tensor = torch.as_tensor(view, device=f"cuda:{array.device}")
    if array.stream != (stream := torch.cuda.current_stream(array.device).cuda_stream):
        with driver.on_device(array.device):
            driver.order_after(stream, array.stream)
    return tensor


def to_torch(
    data: ArrayLike, scales: ArrayLike, scheme: Scheme
) -> "tuple[torch.Tensor, torch.Tensor]":
    import torch

    codes = in_torch(data).view(getattr(torch, _TORCH_NAMES.get(scheme.element.name, "uint8")))
    return codes, in_torch(scales).view(getattr(torch, _scale_dtype(scheme).name))


def _torchao_formats() -> "dict[str, torch.dtype | str]":
    import torch

    named = {format: getattr(torch, name) for format, name in _TORCH_NAMES.items()}
    return {format: named.get(format, f"fp6_{format}") for format in ELEMENTS}


def _require_same_tiles(shape: tuple[int, ...], advice: str) -> None:
    if len(shape) < 2 or (math.prod(shape[:-2]) > 1 and shape[-2] % TILE_ROWS):
        raise ValueError(
            f"torchao's tiles are devkit's only for one matrix, or for rows that are a multiple of "
            f"{TILE_ROWS}, and the shape is {shape}; {advice}"
        )


def to_torchao(
    data: ArrayLike, scales: ArrayLike, q: Fields, shape: Shape, dtype: "torch.dtype | None"
) -> "torch.Tensor":
    """Make an MXTensor of arrays whose blocked axis is last. `shape` is the one the user sees."""
    import torch
    from torchao.prototype.mx_formats.mx_tensor import KernelPreference, MXTensor

    if not (scheme := scheme_of(q.format, q.block)).is_mx:
        raise ValueError(f"an MXTensor holds only the MX formats, and this array is {scheme}")
    if q.length % BLOCK or (q.axis != -1 and len(shape) != 2):
        raise ValueError(
            "torchao needs whole blocks along the last axis, or down one matrix, "
            f"and this has shape {shape} and axis {q.axis}"
        )
    (codes, powers), shape = to_torch(data, scales, scheme), moved(shape, q.axis, -1)
    if q.layout == "tiled":
        _require_same_tiles(shape, "use with_layout('rows')")
        _, height, width = padded_to_tiles(shape)
        powers = powers.view(*shape[:-2], height // 4, width // 8)
    codes = codes.view(torch.uint8) if ELEMENTS[q.format].is_coded else codes
    fields = _torchao_formats()[q.format], BLOCK, dtype or torch.bfloat16, KernelPreference.EMULATED
    tensor = MXTensor(codes, powers, *fields, None, q.layout == "tiled")
    return tensor if q.axis == -1 else tensor.t()


def fields_of_torchao(tensor: "torch.Tensor") -> tuple[Any, ...]:
    module = "torchao.prototype.mx_formats.mx_tensor"
    if not arrays.derives_from(type(tensor), module, "MXTensor"):
        raise TypeError(f"tensor must be a torchao MXTensor, not {type(tensor).__name__}")
    if tensor.block_size != BLOCK:
        raise ValueError(f"tensor has blocks of {tensor.block_size}, and MX has {BLOCK}")
    format = {theirs: ours for ours, theirs in _torchao_formats().items()}[tensor.elem_dtype]
    data, scales = tensor.qdata, tensor.scale
    axis = -2 if data.ndim > 1 and data.stride(-2) < data.stride(-1) else -1
    if not tensor.is_swizzled_scales:
        return data, scales, format, "rows", axis
    _require_same_tiles(tuple(data.movedim(axis, -1).shape), "make it without swizzled scales")
    return data, scales.movedim(axis, -1).flatten(), format, "tiled", axis
