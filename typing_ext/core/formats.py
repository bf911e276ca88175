"""The table of lane formats."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ..compat import Conversion, TypingContext, types
from ..compat.extensions import add_dtype
from .errors import DTypeError


class Float8(types.Type):
    """The Numba type of one FP8 element. It computes by converting to a wider float."""

    def can_convert_to(self, context: TypingContext, other: types.Type) -> Conversion | None:
        widening = {types.float32: Conversion.promote, types.float64: Conversion.safe}
        return widening.get(other)

    def can_convert_from(self, context: TypingContext, other: types.Type) -> Conversion | None:
        if isinstance(other, (types.Float, types.Integer, Float8)):
            return Conversion.unsafe
        return None


@dataclass(frozen=True, eq=False)
class Format:
    """How one lane is stored. `kind` is "float", "int", "uint", "bool" or "complex".

    `scalar` is the Numba type of one element, and `ptx` is the format's suffix in instructions. A
    complex format's `part` is the format of its real and imaginary halves.
    """

    dtype: np.dtype[Any]
    kind: str
    scalar: types.Type
    ptx: str
    part: "Format | None" = None

    def __str__(self) -> str:
        return f"complex{self.bits}" if self.part else self.dtype.name

    def __reduce__(self) -> tuple[object, ...]:
        return format_of_dtype, (self.dtype,)

    @cached_property
    def bits(self) -> int:
        return 1 if self.kind == "bool" else 8 * self.dtype.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.bits < 32

    @cached_property
    def widened(self) -> "Format":
        """The format that a lane has once it is read out, or enters an epilog."""
        if self.part:
            return COMPLEX[self.part.widened]
        return FLOAT32 if self.is_narrow_float else self

    @cached_property
    def real(self) -> "Format":
        return self.part or self

    @cached_property
    def limits(self) -> Any:
        return ml_dtypes.finfo(self.dtype) if self.is_float else np.iinfo(self.dtype)

    @cached_property
    def has_infinity(self) -> bool:
        return self.is_float and bool(np.isinf(self.dtype.type(np.inf)))

    @cached_property
    def llvm(self) -> ir.Type:
        """The LLVM type of one lane. Narrow floats are integers, as NVVM lacks most of them."""
        if self.part is FLOAT64:
            return ir.VectorType(ir.DoubleType(), 2)
        if self.is_float and self.bits >= 32:
            return ir.FloatType() if self.bits == 32 else ir.DoubleType()
        return ir.IntType(self.bits)


def opaque_dtype(name: str, size: int) -> np.dtype[Any]:
    """Return a dtype for an element type that NumPy lacks. It equals no dtype of a user's."""
    return np.dtype([(f"devkit.{name}", f"V{size}")])


def _integer(kind: str, bits: int) -> Format:
    name, letter = f"{kind}{bits}", "s" if kind == "int" else "u"
    return Format(np.dtype(name), kind, getattr(types, name), f"{letter}{bits}")


BOOL = Format(np.dtype(bool), "bool", types.boolean, "pred")
E4M3 = Format(np.dtype(ml_dtypes.float8_e4m3fn), "float", Float8("float8_e4m3fn"), "e4m3")
E5M2 = Format(np.dtype(ml_dtypes.float8_e5m2), "float", Float8("float8_e5m2"), "e5m2")
FLOAT16 = Format(np.dtype(np.float16), "float", types.float16, "f16")
BFLOAT16 = Format(np.dtype(ml_dtypes.bfloat16), "float", types.bfloat16, "bf16")
FLOAT32 = Format(np.dtype(np.float32), "float", types.float32, "f32")
FLOAT64 = Format(np.dtype(np.float64), "float", types.float64, "f64")
INTEGERS = {(k, bits): _integer(k, bits) for bits in (8, 16, 32, 64) for k in ("int", "uint")}
UINT8, UINT32 = INTEGERS["uint", 8], INTEGERS["uint", 32]
INT32, INT64 = INTEGERS["int", 32], INTEGERS["int", 64]
FORMATS = (BOOL, *INTEGERS.values(), E4M3, E5M2, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)

COMPLEX = {
    FLOAT16: Format(opaque_dtype("complex32", 4), "complex", None, "c32", FLOAT16),
    FLOAT32: Format(np.dtype(np.complex64), "complex", types.complex64, "c64", FLOAT32),
    FLOAT64: Format(np.dtype(np.complex128), "complex", types.complex128, "c128", FLOAT64),
}

_BY_DTYPE = {format.dtype: format for format in (*FORMATS, *COMPLEX.values())}
_BY_SCALAR = {format.scalar: format for format in _BY_DTYPE.values()}
SUPPORTED = "bool, integers, float8_e4m3fn, float8_e5m2, bfloat16, float16 to 64 and complex"

for _format in (E4M3, E5M2, BFLOAT16):
    add_dtype(_format.dtype, _format.scalar)


def format_of_scalar(numba_type: types.Type) -> Format | None:
    return _BY_SCALAR.get(types.unliteral(numba_type))


def format_of_dtype(dtype: DTypeLike | types.Type, name: str = "dtype") -> Format:
    """Return the format that a NumPy dtype, its name, or a Numba scalar type stands for.

    Raises DTypeError for anything else, and calls the argument `name` in the message.
    """
    format: Format | None
    if isinstance(dtype, np.dtype) and (format := _BY_DTYPE.get(dtype)):
        return format
    if getattr(dtype, "is_complex_number", False):  # It is one of our types, or its class.
        format = dtype.format  # type: ignore[assignment, union-attr]
    elif isinstance(dtype, types.Type):
        format = format_of_scalar(dtype)
    else:
        try:
            format = _BY_DTYPE.get(np.dtype(dtype).newbyteorder("="))
        except TypeError:
            format = None
    if format is None or dtype is None:
        shown = getattr(dtype, "__name__", dtype)
        raise DTypeError(f"{name} is {shown}, which is not supported; use one of {SUPPORTED}")
    return format
