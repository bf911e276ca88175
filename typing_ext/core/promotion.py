"""The format to which operands of mixed formats are promoted."""

from functools import reduce

import numpy as np

from .formats import BOOL, COMPLEX, FLOAT16, FLOAT32, FLOAT64, INT64, Format, format_of_dtype


def holds(wide: Format, narrow: Format) -> bool:
    """Return whether every value of `narrow` is a value of the float format `wide`."""
    if not wide.is_float:
        return False
    if not narrow.is_float:
        return bool(narrow.bits <= wide.limits.nmant + 1)
    return bool(wide.limits.nmant >= narrow.limits.nmant and wide.limits.nexp >= narrow.limits.nexp)


def promote(a: Format, b: Format) -> Format:
    """Return the common format by NumPy's rule, extended to the formats that NumPy lacks."""
    if a.part or b.part:
        return COMPLEX.get(promote(promote(a.real, b.real), FLOAT16), COMPLEX[FLOAT32])
    if not (a.is_float or b.is_float):
        return format_of_dtype(np.promote_types(a.dtype, b.dtype))
    return next((f for f in (a, b, FLOAT16, FLOAT32) if holds(f, a) and holds(f, b)), FLOAT64)


def common_format(vectors: list[Format], scalars: list[Format]) -> Format:
    """Return an operation's format. Scalars take the vectors' unless they are of a higher kind."""
    if not vectors:
        return reduce(promote, scalars).widened
    format = reduce(promote, vectors)
    if not format.real.is_float and any(scalar.is_float for scalar in scalars):
        return FLOAT32
    if format is BOOL and any(scalar.is_integer for scalar in scalars):
        return INT64
    return format
