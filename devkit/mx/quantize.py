"""`quantize`: a whole array into MX, behind an epilog."""

import operator
from typing import Any

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import Format, format_of_dtype

from ..epilogs.chain import optional_epilog
from ..epilogs.fusion import check_fusion
from ..runtime import arrays
from ..runtime.arrays import Array
from ..runtime.replay import Outcome, produce
from ..runtime.tiling import Launches, Use, cover, runs_of
from . import kernels
from .argument import Blocks
from .array import MXArray
from .formats import BLOCK, ELEMENTS, DType, dtype_of
from .layout import axis_from_the_end, covered
from .target import given_blocks, named_parts, new_blocks, wrapped

# Sixteen lanes make one 128-bit store, which suits memory best. With an epilog or a narrow format
# the kernel is short of instruction slots instead, and a whole block halves what indexing takes.
_LANES, _LANES_WHEN_BUSY = 16, BLOCK
_LANES_A_BLOCK = 2048  # of threads
_NO_SEED = np.uint64(0)


def require_floats(computed: Format) -> None:
    if not computed.is_float:
        raise DTypeError(f"x must hold floats, and its values are {computed}")


def _along_rows(x: Array, epilog: Any, seed: Any, q: Blocks, lanes: int) -> Launches:
    threads = runs_of(covered(q.shape, q.layout), lanes)
    return cover(
        kernels.along_rows(lanes),
        (Use(x, lanes), epilog, seed, q),
        threads,
        _LANES_A_BLOCK // lanes,
    )


def _down_columns(
    x: Array, epilog: Any, seed: Any, axis: int, down: Blocks, across: Blocks | None = None
) -> Launches:
    given, lanes = format_of_dtype(x.dtype), BLOCK if across else kernels.PANEL_LANES
    kernel = kernels.down_columns(
        lanes, axis % len(x.shape), given, bool(epilog._stages), bool(across)
    )
    count, columns, rows = covered(down.shape, down.layout)
    panels = -(-rows // kernels.PANEL_ROWS), -(-columns // kernels.PANEL_COLUMNS)
    args = Use(x, lanes), epilog, seed, down, across or ()
    threads = kernels.PANEL_THREADS
    return cover(kernel, args, (count, panels[0], panels[1] * threads), (threads, 1, 1))


def _quantize(x: Any, epilog: Any, seed: Any, out: Any, dtype: DType, axis: Any) -> Outcome:
    source = arrays.require("x", x)
    axis = axis_from_the_end("x", source.shape, axis)
    given = None if out is None else given_blocks(out, source.shape, dtype, axis)
    lanes = _LANES_WHEN_BUSY if epilog._stages or ELEMENTS[dtype.format].is_coded else _LANES
    require_floats(check_fusion(epilog, lanes, {"x": source}, named_parts(given) if given else {}))
    q, results = (given, []) if given else new_blocks(source, dtype, axis)
    view = source
    if not epilog._stages:  # Then no index is seen, and the axes can go in memory's order.
        view, axis = source.moveaxis(axis, -1), -1
        if view.shape[-2:-1] > (1,) and 0 < abs(view.strides[-2]) < abs(view.strides[-1]):
            view, axis = view.moveaxis(-1, -2), -2
    if axis == -1:
        return Outcome(source, results, _along_rows(view, epilog, seed, q, lanes))
    return Outcome(source, results, _down_columns(view, epilog, seed, axis, q))


def _quantize_both(x: Any, epilog: Any, seed: Any, dtype: DType) -> Outcome:
    source = arrays.require("x", x)
    if len(source.shape) < 2:
        raise ValueError(f"x must have at least two axes, and has shape {source.shape}")
    require_floats(check_fusion(epilog, BLOCK, {"x": source}, {}))
    (across, first), (down, second) = (new_blocks(source, dtype, axis) for axis in (-1, -2))
    return Outcome(source, first + second, _down_columns(source, epilog, seed, -2, down, across))


def _seed_for(rounding: str, seed: Any) -> np.uint64:
    if (rounding == "stochastic") != (seed is not None):
        raise ValueError("give a seed exactly when rounding is 'stochastic'")
    if seed is None:
        return _NO_SEED
    if not 0 <= operator.index(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    return np.uint64(seed)


def quantize(
    x: Any,
    format: str = "e4m3",
    rounding: str = "rceil",
    layout: str = "rows",
    axis: int = -1,
    epilog: Any = None,
    seed: int | None = None,
    out: MXArray | None = None,
) -> MXArray:
    """`x`, after `epilog` if one is given, in blocks of 32 along `axis`. One pass.

    `out` supplies the format, layout and axis that are left at their defaults.
    """
    if isinstance(out, MXArray):
        format = out.format if format == "e4m3" else format
        layout, axis = out.layout if layout == "rows" else layout, out.axis if axis == -1 else axis
    dtype, numbers = dtype_of(format, rounding, layout), (_seed_for(rounding, seed),)
    made = produce(_quantize, (x,), optional_epilog(epilog), numbers, (out,), dtype, axis)
    if out is not None:
        return out
    shape = arrays.shape_of(x)
    return wrapped(made[0], made[1], dtype, axis % len(shape) - len(shape), shape[axis])


def quantize_both_axes(
    x: Any,
    format: str = "e4m3",
    rounding: str = "rceil",
    layout: str = "rows",
    epilog: Any = None,
    seed: int | None = None,
) -> tuple[MXArray, MXArray]:
    """What `quantize` gives for axis -1 and for axis -2, from one read of `x`."""
    dtype, numbers = dtype_of(format, rounding, layout), (_seed_for(rounding, seed),)
    made = produce(_quantize_both, (x,), optional_epilog(epilog), numbers, (), dtype)
    *_, rows, columns = arrays.shape_of(x)
    return wrapped(made[0], made[1], dtype, -1, columns), wrapped(made[2], made[3], dtype, -2, rows)
