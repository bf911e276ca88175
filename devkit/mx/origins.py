"""The format of the uint8 codes that devkit has made.

`apply_mxfp8_scale(q.data, q.scales)` must equal `q.dequantize()`, and bytes do not tell e5m2
from e4m3. Not every kind of array takes attributes, so this goes by identity.
"""

import weakref

Origin = tuple[str, int | None]
_known: dict[int, tuple[str, int]] = {}


def remember(data: object, format: str, length: int) -> None:
    if format != "e4m3":
        _known[id(data)] = format, length
        weakref.finalize(data, _known.pop, id(data), None)


def recall(data: object) -> Origin:
    """Return the format, and the length of the blocked axis if that is known."""
    return _known.get(id(data), ("e4m3", None))
