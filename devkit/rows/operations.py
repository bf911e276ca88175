"""RMSNorm, LayerNorm and softmax along the last axis."""

import math
from typing import Any

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import Format, format_of_dtype

from ..epilogs.apply import plain_target
from ..epilogs.chain import optional_epilog
from ..epilogs.fusion import check_fusion
from ..mx.array import MXArray
from ..mx.formats import DType
from ..mx.layout import covered
from ..mx.target import given_blocks, named_parts, new_blocks, wrapped
from ..runtime import arrays, checks
from ..runtime.arrays import Array
from ..runtime.replay import Outcome, produce
from ..runtime.tiling import THREADS, Use, cover, matrices_of
from .kernel import MOST_THREADS, WARP, Sharing, row_kernel
from .recipes import LAYER_NORM, RMS_NORM, SOFTMAX, Recipe

_BYTES_HELD = 256  # by a thread: half the registers that the largest block allows it
_FEWEST_THREADS = 4  # a row: they hold an MX block, or fill two sectors


def mx_dtype(out: Any, dtype: Any) -> DType | None:
    """What `out` or `dtype` asks for, if that is MX."""
    if dtype is DType or (isinstance(dtype, str) and dtype.lower().startswith("mx")):
        raise DTypeError('for an MX result, dtype is an instance such as mx.DType("e4m3")')
    if dtype is None and isinstance(out, MXArray):
        return DType(out.format, layout=out.layout)
    if isinstance(dtype, DType) and dtype.rounding == "stochastic":
        raise ValueError("dtype has rounding 'stochastic', which only mx.quantize takes")
    return dtype if isinstance(dtype, DType) else None


def _floats(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    array = arrays.require(name, value)
    if not format_of_dtype(array.dtype, f"the dtype of {name}").is_float:
        raise DTypeError(f"{name} must hold floats, not {array.dtype}")
    if shape not in (None, array.shape):
        raise ValueError(f"{name} has shape {array.shape}, and must have shape {shape}")
    return array


def _share_rows(
    x: Array, lanes: int, precision: Format, may_skew: bool
) -> tuple[Sharing, tuple[int, int, int]]:
    """With the block."""
    is_skewed = may_skew and not Use(x, lanes).is_regular()
    runs = max(-(-x.shape[-1] // lanes) + is_skewed, _FEWEST_THREADS)
    most_turns = _BYTES_HELD // (lanes * precision.dtype.itemsize)
    turns = min(most_turns, 1 << (runs // _FEWEST_THREADS).bit_length() - 1)
    threads = -(-runs // turns)
    sharing = Sharing(lanes, turns, threads > MOST_THREADS, is_skewed)
    if threads > WARP:
        return sharing, (min(-(-threads // WARP) * WARP, MOST_THREADS), 1, 1)
    width = 1 << (threads - 1).bit_length()
    return sharing, (width, THREADS // width, 1)


def _normalize(
    x: Any,
    residual: Any,
    weight: Any,
    bias: Any,
    epilog: Any,
    residual_out: Any,
    out: Any,
    recipe: Recipe,
    eps: float,
    dtype: Any,
) -> Outcome:
    source = _floats("x", x)
    if not (shape := source.shape):
        raise ValueError("x must have at least one axis")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")
    optional = {
        "residual": (residual, shape),
        "weight": (weight, shape[-1:]),
        "bias": (bias, shape[-1:]),
    }
    read = {"x": source} | {n: _floats(n, *a) for n, a in optional.items() if a[0] is not None}
    mx, written = mx_dtype(out, dtype), {}
    if residual_out is not None:
        if residual is None:
            raise ValueError("residual_out needs a residual")
        written["residual_out"] = _floats("residual_out", residual_out)
    if out is not None and not mx:
        written["out"] = _floats("out", out)
    for name, array in written.items():
        checks.require_output(name, array, shape)
    blocks = given_blocks(out, shape, mx, -1) if mx and out is not None else None
    lanes = 16 if mx else 8  # 128-bit stores, of FP8 or of 16-bit floats
    check_fusion(epilog, lanes, read, written | (named_parts(blocks) if blocks else {}))

    given = format_of_dtype(source.dtype)
    target: Any
    if mx:
        target, results = (blocks, []) if blocks else new_blocks(source, mx, -1)
    else:
        array, results = plain_target(source, written.get("out"), dtype, given)
        target = Use(array, lanes, is_written=True)
    # Blocks and stages both need columns that are multiples of the lanes.
    sharing, block = _share_rows(source, lanes, given.widened, not (mx or epilog._stages))
    kernel = row_kernel(recipe, given.widened, sharing, bool(mx))
    inputs = [Use(read[name], lanes) if name in read else () for name in ("x", *optional)]
    sums = Use(written["residual_out"], lanes, True) if "residual_out" in written else ()
    count, rows, columns = covered(shape, mx.layout) if mx else matrices_of(shape)
    args = *inputs, epilog, sums, target, given.widened.dtype.type(eps)
    return Outcome(source, results, cover(kernel, args, (count, rows, min(columns, 1)), block))


def _run(
    recipe: Recipe,
    inputs: tuple[Any, ...],
    epilog: Any,
    sums: Any,
    out: Any,
    eps: float,
    dtype: Any,
) -> Any:
    made = produce(_normalize, inputs, optional_epilog(epilog), (), (sums, out), recipe, eps, dtype)
    if out is not None:
        return out
    if isinstance(dtype, DType):
        return wrapped(made[0], made[1], dtype, -1, arrays.shape_of(inputs[0])[-1])
    return made[0]


def rms_norm(
    x: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    residual_out: Any = None,
    epilog: Any = None,
    out: Any = None,
    dtype: Any = None,
) -> Any:
    """epilog(h / sqrt(mean(h^2) + eps) * weight) for each row of h = x + residual, in one pass.

    `residual_out` gets h. The result has `dtype`, or out's, or x's; for an `mx.DType` it is MX.
    """
    return _run(RMS_NORM, (x, residual, weight, None), epilog, residual_out, out, eps, dtype)


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    residual: Any = None,
    residual_out: Any = None,
    epilog: Any = None,
    out: Any = None,
    dtype: Any = None,
) -> Any:
    """As `rms_norm`, for epilog((h - mean(h)) / sqrt(var(h) + eps) * weight + bias)."""
    return _run(LAYER_NORM, (x, residual, weight, bias), epilog, residual_out, out, eps, dtype)


def softmax(x: Any, *, epilog: Any = None, out: Any = None, dtype: Any = None) -> Any:
    """As `rms_norm`, for epilog(exp(x) / sum(exp(x)))."""
    return _run(SOFTMAX, (x, None, None, None), epilog, None, out, 0.0, dtype)
