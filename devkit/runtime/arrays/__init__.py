"""Reading each library's arrays, and making results of the same kind."""

from .array import Array, Buffer, moved, row_major_strides
from .reading import (
    ArrayLike,
    ArrayT,
    DTypeLike,
    class_name,
    derives_from,
    describe,
    is_array,
    numpy_dtype,
    outline,
    require,
    shape_of,
)

__all__ = [
    "Array",
    "ArrayLike",
    "ArrayT",
    "Buffer",
    "DTypeLike",
    "class_name",
    "derives_from",
    "describe",
    "is_array",
    "moved",
    "numpy_dtype",
    "outline",
    "require",
    "row_major_strides",
    "shape_of",
]
