"""A weight of a checkpoint, as a description and a way to read it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import ArrayLike, moved
from ...runtime.arrays.array import HostArray, Shape
from .. import files
from ..array import MXArray
from ..formats import BLOCK, BlockShape, Fields, Scheme, scheme_of
from ..layout import scales_shape, tiled_offset
from ..placement import placed, placed_blocks
from .shards import Shard, Tensor

_FP8, _FLOATS = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}, ("F32", "BF16", "F16", "F8_E8M0")


class Weight(NamedTuple):
    """`read(gpu)` returns the array. `nbytes` is what its tensors take in their files."""

    shape: Shape
    format: str
    nbytes: int
    read: Callable[[int | None], MXArray | ArrayLike]
    is_quantized: bool = False


def plain(tensor: Tensor) -> Weight:
    return Weight(
        tensor.shape, tensor.dtype.name, tensor.nbytes, lambda gpu: placed(tensor.read(), gpu)
    )


def of_devkit(shard: Shard, name: str, entry: files.Entry) -> Weight:
    """Return an array of a file that `save_file` wrote."""

    def tensor(key: str) -> Tensor:
        if key not in shard.tensors:
            raise ValueError(f"{shard.file}: the array {name} has lost its tensor {key}")
        return shard.tensors[key]

    def fetch(key: str, code: str) -> HostArray:
        if tensor(key).code != code:
            raise tensor(key).error(f"is {tensor(key).code}, not {code}")
        return tensor(key).read()

    read = functools.partial(files.read_entry, fetch, name, entry)
    if isinstance(entry, files.PlainEntry):
        stored = tensor(entry.tensor)
        shape = stored.shape if entry.dtype in files.CODES else stored.shape[:-1]
        return Weight(shape, entry.dtype, stored.nbytes, read)
    scheme = scheme_of(entry.fields.format, entry.fields.block)
    parts = ["data", "scales"] + ["tensor_scale"] * scheme.has_tensor_scale
    data, scales, *_ = tensors = [tensor(f"{name}.{part}") for part in parts]
    shape = *data.shape[:-1], entry.length
    _require_shape(scales, [scales_shape(shape, entry.layout, scheme)], shape, scheme)
    return Weight(
        moved(shape, -1, entry.axis), str(scheme), sum(x.nbytes for x in tensors), read, True
    )


def _require_shape(scales: Tensor, allowed: list[Shape], shape: Shape, scheme: Scheme) -> None:
    if scales.shape not in allowed:
        raise scales.error(
            f"has shape {scales.shape}, and the scales of a {shape} weight in {scheme} have "
            f"shape {allowed[0]}"
        )


@dataclass(frozen=True)
class Parts:
    """Another library's tensors for one weight, and what its files say about them.

    The tensor scale `outer` multiplies, unless it `divides`. `element` names codes that the dtype
    does not. With no `block`, the shape of float scales tells it.
    """

    data: Tensor
    scales: Tensor
    outer: Tensor | None = None
    divides: bool = False
    is_tiled: bool = False
    element: str | None = None
    block: BlockShape | None = None


def _scheme_for(parts: Parts) -> Scheme:
    data, scales = parts.data, parts.scales
    element = parts.element or {**_FP8, "U8": "e2m1"}.get(data.code)
    if element == "e2m1" and scales.code == "F8_E4M3":
        return scheme_of("nvfp4")
    if element and scales.code in ("U8", "F8_E8M0") and parts.block in (None, (1, BLOCK)):
        return scheme_of(element)
    if element is None or element not in _FP8.values() or scales.code not in _FLOATS:
        raise data.error(f"is {data.code} with {scales.code} scales, which devkit does not support")
    if parts.block not in (None, (1, 128), (128, 128)):
        raise data.error(f"has blocks of {parts.block}, and devkit takes (1, 128) or (128, 128)")
    is_by_rows = scales.shape[:-1] == data.shape[:-1]
    return scheme_of(element, parts.block or (1 if is_by_rows else 128, 128))


def _untiled(tiles: HostArray, shape: Shape) -> HostArray:
    """Return scales in rows, from torchao's tiles, which span all the rows of a batch."""
    rows, blocks = np.ogrid[: math.prod(shape[:-1]), : shape[-1]]
    return tiles.ravel()[tiled_offset(rows, blocks * BLOCK, shape[-1] * BLOCK)].reshape(shape)


def quantized(parts: Parts) -> Weight:
    """Check a weight's tensors against each other, and return it."""
    data, scales, outer, scheme = parts.data, parts.scales, parts.outer, _scheme_for(parts)
    if len(data.shape) < 2:
        raise data.error(f"has shape {data.shape}, and a quantised weight is a matrix")
    shape = *data.shape[:-1], data.shape[-1] * scheme.element.packing
    wanted, single = scales_shape(shape, "rows", scheme), (*shape[:-2], 1, 1)
    if parts.is_tiled:
        size = scales_shape((math.prod(shape[:-1]), shape[-1]), "tiled", scheme)
        _require_shape(replace(scales, shape=(math.prod(scales.shape),)), [size], shape, scheme)
    else:  # One scale for each row, or for all, is repeated for each block.
        coarser = [(*shape[:-1], 1), single, (1,), ()] * bool(scheme.block and not parts.block)
        _require_shape(scales, [wanted, *coarser], shape, scheme)
    if outer and not scheme.has_tensor_scale:
        raise outer.error(f"is a tensor scale, and {scheme} has none")
    if outer and (outer.code not in _FLOATS or outer.shape not in ((), (1,), shape[:-2], single)):
        raise outer.error(f"is {outer.code} of shape {outer.shape}, and not one float a matrix")

    def read(gpu: int | None) -> MXArray:
        found = _untiled(scales.read(), wanted) if parts.is_tiled else scales.read()
        if scheme.block:
            found = np.broadcast_to(found, wanted).astype(np.float32, order="C")
        factor = outer.read().astype(np.float32) if outer else np.ones(1, np.float32)
        factor = (np.reciprocal(factor) if parts.divides else factor).reshape(
            single if factor.size > 1 else 1
        )
        fields = Fields(scheme.format, "rows", -1, shape[-1], scheme.block)  # type: ignore[arg-type]
        held = data.read().view(np.uint8), found.view(scheme.held_scale.dtype)
        return placed_blocks(fields, *held, factor if scheme.has_tensor_scale else None, gpu)

    return Weight(shape, str(scheme), sum(x.nbytes for x in (data, scales, outer) if x), read, True)
