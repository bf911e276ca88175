"""Indexing an `MXArray`, which cuts its elements and its scales at the same blocks."""

import math
import operator
from dataclasses import replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, SupportsIndex

from ..memory.sizes import ceil_div
from ..runtime import arrays
from ..runtime.arrays import ArrayLike, moved
from ..runtime.arrays.array import Shape
from ..runtime.arrays.results import restrided
from .layout import TILE_ROWS, scales_shape

if TYPE_CHECKING:
    from .array import MXArray

_Item = SupportsIndex | slice | EllipsisType
Index = _Item | tuple[_Item, ...]
Cut = int | range  # An integer drops its axis.


def _cuts(index: Index, shape: Shape) -> list[Cut]:
    """Return what the index takes of each axis."""
    items: list[object] = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, item in enumerate(items) if item is ...] or [len(items)]
    before, after = items[: gaps[0]], items[gaps[0] + 1 :]
    if len(gaps) > 1 or (spare := len(shape) - len(before) - len(after)) < 0:
        raise IndexError(f"{index!r} is too many indices for an array of shape {shape}")

    def cut(axis: int, item: Any) -> Cut:
        if isinstance(item, slice):
            return range(shape[axis])[item]
        if isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "ndim", 0) > 0:
            raise IndexError(f"an MXArray takes integers, slices and ..., not {item!r:.60}")
        if not -shape[axis] <= operator.index(item) < shape[axis]:
            raise IndexError(f"index {item} is outside axis {axis} of shape {shape}")
        return operator.index(item) % shape[axis]

    return [cut(*pair) for pair in enumerate([*before, *[slice(None)] * spare, *after])]


def _in_blocks(cut: Cut, extent: int, size: int, axis: int) -> Cut:
    """Return the blocks of `size` that make up a cut."""
    if size == 1:
        return cut
    if isinstance(cut, range) and not cut:
        return range(0)
    if (
        isinstance(cut, int)
        or cut.step != 1
        or cut.start % size
        or cut.stop % size * (cut.stop < extent)
    ):
        shown = cut if isinstance(cut, int) else f"{cut.start}:{cut.stop}:{cut.step}"
        raise ValueError(f"{shown} on axis {axis} cuts a block, and blocks there are {size} long")
    return range(cut.start // size, ceil_div(cut.stop, size))


def _view(given: ArrayLike, cuts: list[Cut]) -> ArrayLike:
    array = arrays.require("", given)
    pairs = list(zip(cuts, array.strides, strict=True))
    kept = [(cut, stride) for cut, stride in pairs if isinstance(cut, range)]
    shape, strides = tuple(len(cut) for cut, _ in kept), tuple(cut.step * n for cut, n in kept)
    offset = sum((cut if isinstance(cut, int) else cut.start) * n for cut, n in pairs) * all(shape)
    if array.kind != "numpy" and any(cut.step < 0 for cut, _ in kept):
        raise ValueError("only an MXArray of NumPy arrays can be sliced with a negative step")
    return restrided(replace(array, address=array.address + offset, shape=shape, strides=strides))


def _tiles(q: "MXArray", cuts: list[Cut]) -> ArrayLike:
    """Return the tiled scales of a cut, if they are a run of q's: whole matrices or bands."""
    *batch, rows, columns = moved(q.shape, q.axis, -1) if q.ndim > 1 else (1, q.length)
    order = moved(tuple(range(q.ndim)), q.axis, -1)
    *matrices, down, across = [range(1)] * (q.ndim == 1) + [cuts[axis] for axis in order]
    is_banded = isinstance(down, range) and down.step == 1 and down.start % TILE_ROWS == 0
    if isinstance(down, range) and is_banded and across == range(columns):
        bands = range(down.start // TILE_ROWS, ceil_div(down.stop, TILE_ROWS))
        runs = [range(cut, cut + 1) if isinstance(cut, int) else cut for cut in (*matrices, bands)]
        extents = *batch, ceil_div(rows, TILE_ROWS)
        first, last = (
            sum(run[end] * math.prod(extents[axis + 1 :]) for axis, run in enumerate(runs) if run)
            for end in (0, -1)
        )
        count, (size,) = math.prod(map(len, runs)), scales_shape((1, columns), "tiled", q._scheme)
        if not count or (last - first + 1 == count and all(run.step > 0 for run in runs)):
            return _view(q.scales, [range(first * size, (first + count) * size)])
    raise ValueError(
        f"tiled scales can be cut only into runs of whole matrices or of {TILE_ROWS} rows; "
        "use with_layout('rows') first"
    )


def sliced(q: "MXArray", index: Index) -> dict[str, Any]:
    """Return the fields in which `q[index]` differs from q."""
    scheme, shape, axis = q._scheme, q.shape, q.axis % q.ndim
    cuts, sizes = _cuts(index, shape), [1] * q.ndim
    if scheme.rows > 1:
        sizes[-3 - q.axis] = scheme.rows
    sizes[axis] = scheme.length
    blocks = list(map(_in_blocks, cuts, shape, sizes, range(q.ndim)))
    along, packed = cuts[axis], list(cuts)
    assert isinstance(along, range)
    packed[axis] = _in_blocks(along, q.length, scheme.element.packing, axis)
    fields = {
        "data": _view(q.data, packed),
        "scales": _tiles(q, cuts) if q.layout == "tiled" else _view(q.scales, blocks),
        "axis": -sum(isinstance(cut, range) for cut in cuts[axis:]),
        "length": len(along),
    }
    if q.tensor_scale is not None and math.prod(arrays.shape_of(q.tensor_scale)) != 1:
        if len(arrays.shape_of(fields["data"])) > 1 and any(
            isinstance(cut, int) for cut in cuts[-2:]
        ):
            raise ValueError("each matrix has a tensor scale, so take its line with a slice")
        whole = [range(1) if isinstance(cut, range) else 0 for cut in cuts[-2:]]
        fields["tensor_scale"] = _view(q.tensor_scale, [*cuts[:-2], *whole])
    return fields
