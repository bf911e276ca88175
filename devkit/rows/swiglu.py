"""SwiGLU, which is one stage in front of the caller's epilog."""

import numpy as np

from typing_ext.core.hints import DeviceArray, Position, Vector
from typing_ext.language.widening import precise
from typing_ext.memory.access import load

from ..epilogs.activations import silu
from ..epilogs.apply import plan_apply
from ..epilogs.chain import Epilog, EpilogLike, builtin, optional_epilog
from ..mx.array import MXArray
from ..mx.formats import LibraryArray
from ..mx.quantize import plan_quantize
from ..mx.target import ResultType, mx_dtype
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.recording import known_to_torch


@builtin
def times_silu(v: Vector, at: Position, up: DeviceArray) -> Vector:
    return load(up, at) * silu(precise(v, at))


def _plan(
    target: Target,
    gate: Array,
    up: Array,
    epilog: Epilog,
    out: Array | MXArray | None,
    dtype: ResultType,
) -> LaunchPlan:
    shape, other = arrays.require("gate", gate).shape, arrays.require("up", up).shape
    if shape != other:
        raise ValueError(f"up has shape {other}, and gate has shape {shape}")
    stages = times_silu(up) | epilog
    if mx := mx_dtype(out, dtype):
        options = mx.format, mx.rounding, mx.layout, -1, mx.block
        return plan_quantize(target, gate, stages, np.uint64(0), out, *options)  # type: ignore[arg-type]
    return plan_apply(target, gate, stages, out, dtype)  # type: ignore[arg-type]


@known_to_torch
def swiglu(
    gate: ArrayLike,
    up: ArrayLike,
    *,
    epilog: EpilogLike | None = None,
    out: ArrayLike | MXArray | None = None,
    dtype: ResultType = None,
) -> LibraryArray | MXArray:
    """Return epilog(silu(gate) * up), in one pass.

    Args:
        gate: An array of any shape.
        up: An array of the same shape. The two may be halves of one array.
        epilog: Stages that run on the product.
        out: An array or an `MXArray` of that shape that gets the result.
        dtype: The result's dtype, which defaults to out's or to gate's, or an `mx.DType`.

    Returns:
        `out`, or a new array of gate's kind, or an `MXArray` for an `mx.DType`.

    Raises:
        ValueError: The shapes differ, or as for `apply`.

    Example:
        y = dk.swiglu(h[:, :n], h[:, n:])
    """
    return run(_plan, (gate, up, optional_epilog(epilog), out), (dtype,), out)
