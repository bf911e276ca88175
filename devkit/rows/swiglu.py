"""SwiGLU, which is one stage in front of the caller's epilog."""

from typing import Any

from typing_ext.memory.access import load

from ..epilogs.activations import silu
from ..epilogs.apply import apply
from ..epilogs.chain import epilog, optional_epilog
from ..mx.quantize import quantize
from ..runtime import arrays
from .operations import mx_dtype


@epilog
def _swiglu(v: Any, at: Any, up: Any) -> Any:
    return load(up, at) * silu(v)


def swiglu(gate: Any, up: Any, *, epilog: Any = None, out: Any = None, dtype: Any = None) -> Any:
    """epilog(silu(gate) * up), in one pass. `out` and `dtype` are as for `rms_norm`."""
    shape, other = arrays.require("gate", gate).shape, arrays.require("up", up).shape
    if shape != other:
        raise ValueError(f"up has shape {other}, and gate has shape {shape}")
    stages = _swiglu(up) | optional_epilog(epilog)
    if mx := mx_dtype(out, dtype):
        return quantize(gate, mx.format, mx.rounding, mx.layout, epilog=stages, out=out)
    return apply(gate, stages, out, dtype)
