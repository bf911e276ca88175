"""Names for the vector types: `float32x4`, and its Numba type `float32x4_type`."""

import re

from typing_ext.core.formats import BOOL, COMPLEX, FORMATS
from typing_ext.core.types import LANE_COUNTS
from typing_ext.vectors.classes import Complex, vector

_FORMATS = {str(format): format for format in (*FORMATS, *COMPLEX.values()) if format is not BOOL}
_CLASSES = {str(format): Complex(part.dtype) for part, format in COMPLEX.items()} | {
    f"{name}x{lanes}": vector(format.dtype, lanes)
    for name, format in _FORMATS.items()
    for lanes in (2, 3, 4, 8, 16, 32)
}
_CLASSES |= {"half2": _CLASSES["float16x2"], "half4": _CLASSES["float16x4"]}

NAMED: dict[str, object] = _CLASSES | {f"{name}_type": c.numba_type for name, c in _CLASSES.items()}
NAMED |= {f"np_{name}": _CLASSES[name].dtype for name in ("float16x2", "float16x4")}


def named(name: str) -> object:
    """Return the type for a name with any lane count, so that an import need not make them all."""
    match = re.fullmatch(r"(\w+)x([1-9][0-9]?)(_type)?", name)
    if not (match and match[1] in _FORMATS and int(match[2]) in LANE_COUNTS):
        raise AttributeError(f"module 'devkit' has no attribute {name!r}")
    made = vector(_FORMATS[match[1]].dtype, int(match[2]))
    return made.numba_type if match[3] else made
