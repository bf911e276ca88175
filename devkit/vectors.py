"""Names for the usual types: `float32x4`, and its Numba type `float32x4_type`."""

from typing_ext.core.formats import BOOL, COMPLEX, FORMATS
from typing_ext.core.types import LANE_COUNTS
from typing_ext.vectors.classes import Complex, vector

_CLASSES = {str(format): Complex(part.dtype) for part, format in COMPLEX.items()} | {
    f"{format}x{lanes}": vector(format.dtype, lanes)
    for format in (*FORMATS, *COMPLEX.values())
    if format is not BOOL
    for lanes in LANE_COUNTS
}
_CLASSES |= {"half2": _CLASSES["float16x2"], "half4": _CLASSES["float16x4"]}

NAMED: dict[str, object] = _CLASSES | {f"{name}_type": c.numba_type for name, c in _CLASSES.items()}
NAMED |= {f"np_{name}": _CLASSES[name].dtype for name in ("float16x2", "float16x4")}
