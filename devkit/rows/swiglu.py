"""SwiGLU, which is one stage in front of the caller's epilog."""

from typing import Any

import numpy as np

from typing_ext.core.hints import DeviceArray, Position, Vector
from typing_ext.language.widening import precise
from typing_ext.memory.access import load

from ..epilogs.activations import silu
from ..epilogs.apply import plan_apply
from ..epilogs.chain import Epilog, EpilogLike, builtin, optional_epilog
from ..mx.array import MXArray
from ..mx.quantize import plan_quantize
from ..mx.target import ResultType, mx_dtype
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan


@builtin
def _swiglu(v: Vector, at: Position, up: DeviceArray) -> Vector:
    return load(up, at) * silu(precise(v, at))


def _plan(
    target: Target, gate: Array, up: Array, epilog: Epilog, out: Any, dtype: ResultType
) -> LaunchPlan:
    shape, other = arrays.require("gate", gate).shape, arrays.require("up", up).shape
    if shape != other:
        raise ValueError(f"up has shape {other}, and gate has shape {shape}")
    stages = _swiglu(up) | epilog
    if mx := mx_dtype(out, dtype):
        return plan_quantize(
            target, gate, stages, np.uint64(0), out, mx.format, mx.rounding, mx.layout, -1
        )
    return plan_apply(target, gate, stages, out, dtype)  # type: ignore[arg-type]


def swiglu(
    gate: ArrayLike,
    up: ArrayLike,
    *,
    epilog: EpilogLike | None = None,
    out: ArrayLike | MXArray | None = None,
    dtype: ResultType = None,
) -> Any:
    """Return epilog(silu(gate) * up), in one pass. `out` and `dtype` are as for `rms_norm`."""
    return run(_plan, (gate, up, optional_epilog(epilog), out), (dtype,), out)
