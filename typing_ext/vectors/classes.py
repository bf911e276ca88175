"""The vector and complex types as users name them, and their values on the host."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import ArrayLike, DTypeLike

from ..codegen.define import Plan, declare
from ..codegen.models import pack
from ..codegen.registers import Registers
from ..compat import BaseContext, lowering_registry, types
from ..compat.extensions import marshal_in_plain_launches
from ..core import types as ours
from ..core.errors import DTypeError
from ..core.formats import BOOL, COMPLEX, E4M3, E5M2, FLOAT16, Format, format_of_dtype, opaque_dtype
from .construct import ClassType

ELEMENT_TYPES: dict[np.dtype[Any], ours.Packed] = {}  # by the dtype that a view of them has


def _rounded(values: ArrayLike, format: Format) -> np.ndarray[Any, Any]:
    """Convert numbers to an array of `format`, as a constructor in a kernel would."""
    given = np.asarray(values)
    if not format.is_float:
        if format.dtype.kind in "iu" and given.dtype.kind in "iu":  # NumPy 1 would wrap them.
            bounds = format.limits
            if not all(bounds.min <= n <= bounds.max for n in given.ravel().tolist()):
                raise OverflowError(f"{values!r} is out of bounds for {format}")
        return np.array(given.tolist(), format.dtype)
    if given.dtype.kind in "cOSU":
        raise TypeError(f"the lanes of {format} are real numbers, not {values!r}")
    exact, limits = given.astype(np.float64), format.limits
    with np.errstate(all="ignore"):
        step = np.maximum(np.frexp(exact)[1] - 1, limits.minexp) - limits.nmant
        nearest = np.ldexp(np.rint(np.ldexp(exact, -step)), step)
        largest = float(limits.max) if format.bits == 8 else np.inf
        return np.asarray(np.clip(nearest, -largest, largest), format.dtype)


class Constant:
    """A vector or complex value on the host, to pass to a kernel. It has no arithmetic.

    A kernel may take it as an argument, or name it as a global.
    """

    def __init__(self, numba_type: ours.Packed, components: np.ndarray[Any, Any]) -> None:
        self._numba_type_, self._components = numba_type, components

    def _lanes(self) -> list[Any]:
        values = self._components.astype(self._numba_type_.format.real.widened.dtype).tolist()
        if isinstance(self._numba_type_, ours.Vector) and self._numba_type_.format.part:
            return list(map(complex, values[::2], values[1::2]))
        return list(values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._lanes())

    def __getitem__(self, index: int) -> Any:
        return self._lanes()[index]

    def __len__(self) -> int:
        return len(self._lanes())

    def __getattr__(self, name: str) -> Any:
        place = {"x": 0, "y": 1, "z": 2, "w": 3, "real": 0, "imag": 1}.get(name)
        is_number = place is not None and isinstance(self._numba_type_, ours.Complex)
        if place is None or place >= len(self) or (len(name) > 1 and not is_number):
            raise AttributeError(name)
        return self[place]

    def __repr__(self) -> str:
        return f"{class_of(self._numba_type_)!r}{tuple(self)}"


class _Class:
    """A type as users name it. Calling it makes a value, inside a kernel or on the host."""

    numba_type: ours.Packed

    def _set_up(self, numba_type: ours.Packed, dtype: np.dtype[Any]) -> None:
        self.numba_type, self._numba_type_ = numba_type, ClassType(numba_type)
        self.format, self.count = numba_type.format, numba_type.count
        self.dtype, self.real_dtype = dtype, self.format.real.dtype.type
        self.element_dtype = opaque_dtype(numba_type.name.removeprefix("devkit."), dtype.itemsize)
        ELEMENT_TYPES[self.element_dtype] = numba_type

    def __repr__(self) -> str:
        return f"devkit.{self.numba_type.name.removeprefix('devkit.')}"

    def __reduce__(self) -> tuple[object, ...]:
        return class_of, (self.numba_type,)

    def __getitem__(self, axes: slice | tuple[slice, ...]) -> types.Array:
        """Return an array type for a signature, as in float32x4[:, ::1]."""
        return self.numba_type[axes]

    def __call__(self, *given: "complex | np.generic | Constant") -> Constant:
        lanes: list[Any] = [x for g in given for x in (g if isinstance(g, Constant) else [g])]
        is_number, is_complex = isinstance(self, Complex), bool(self.format.part)
        if len(lanes) == 1 and (
            is_number or (self.count == 2 and np.iscomplexobj(lanes[0]) and not is_complex)
        ):
            lanes = [np.real(lanes[0]), np.imag(lanes[0])]
        lanes *= self.count if len(lanes) == 1 else 1
        if len(lanes) != (wanted := 2 if is_number else self.count):
            raise TypeError(f"{self!r}() takes {wanted} numbers or one, and got {len(lanes)}")
        if is_complex and not is_number:
            lanes = [part for z in lanes for part in (np.real(z), np.imag(z))]
        return Constant(self.numba_type, _rounded(lanes, self.format.real))


def _fields(dtype: np.dtype[Any], count: int) -> np.dtype[Any]:
    names = "xyzw"[:count] if count <= 4 else [f"s{i}" for i in range(count)]
    return np.dtype([(name, dtype) for name in names], align=True)


def host_dtype(format: Format) -> np.dtype[Any]:
    """Return the NumPy dtype of one lane. NumPy has no complex32, so that is two fields."""
    return _fields(FLOAT16.dtype, 2) if format.part is FLOAT16 else format.dtype


class Vector(_Class):
    """The vector type with `size` lanes of `real_dtype`."""

    size: int

    def __new__(cls, real_dtype: DTypeLike | types.Type, size: int) -> "Vector":
        return vector(real_dtype, size)


class Complex(_Class):
    """The complex type whose parts are `real_dtype`: float16, float32 or float64."""

    is_complex_number = True

    def __new__(cls, real_dtype: DTypeLike | types.Type) -> "Complex":
        format = COMPLEX.get(format_of_dtype(real_dtype, "real_dtype"))
        if format is None:
            raise DTypeError(f"real_dtype must be float16, float32 or float64, not {real_dtype}")
        return class_of(ours.Complex(format))  # type: ignore[no-any-return]


@functools.cache
def class_of(numba_type: ours.Packed) -> Any:
    """Return the one `Vector` or `Complex` by which users name this Numba type."""
    dtype = host_dtype(numba_type.format)
    if isinstance(numba_type, ours.Complex):
        number = object.__new__(Complex)
        number._set_up(numba_type, dtype)
        return number
    made = object.__new__(Vector)
    made._set_up(numba_type, _fields(dtype, numba_type.count))
    made.size = numba_type.count
    return made


def vector(dtype: DTypeLike | types.Type, lanes: int) -> Any:
    """Return a vector type, on the host or inside a kernel.

    Args:
        dtype: The type of the lanes.
        lanes: The number of lanes, from 1 to 32.

    Raises:
        ValueError: The lane count or the dtype is not supported.

    Example:
        zeros = dk.vector(x.dtype, 8)(0)
    """
    if not isinstance(lanes, (int, np.integer)) or lanes not in ours.LANE_COUNTS:
        raise ValueError(f"lanes must be an integer from 1 to 32, not {lanes!r}")
    return class_of(ours.Vector(format_of_dtype(dtype), int(lanes)))


def _vector_in_kernel(dtype: types.Type, lanes: types.Type) -> Plan:
    return Plan(ClassType(ours.Vector(ours.named_format(dtype), ours.lane_count(lanes))))


declare(vector, _vector_in_kernel)
class_of(ours.Complex(COMPLEX[FLOAT16]))  # This fills ELEMENT_TYPES for torch's complex32 arrays.


def as_words(numba_type: types.Type, value: Any) -> np.ndarray[Any, Any]:
    """Return the unsigned integers that a launch passes for a value of one of our types."""
    format = ours.require_format("", numba_type)
    if not isinstance(numba_type, ours.Packed):
        return _rounded([value], format).view(f"u{format.dtype.itemsize}")
    is_exact = getattr(value, "_numba_type_", None) == numba_type
    components = (value if is_exact else class_of(numba_type)(value))._components
    size = 1 if format is BOOL else min(numba_type.alignment, 8, max(4, format.dtype.itemsize))
    return components.view(f"u{size}")


@lowering_registry.lower_constant(ours.Packed)
def _constant(
    context: BaseContext, builder: ir.IRBuilder, numba_type: ours.Packed, value: Constant
) -> ir.Value:
    part, components = numba_type.format.real, value._components
    numbers = components.view(f"u{components.itemsize}") if part.is_narrow_float else components
    lanes = Registers(builder, part, len(numbers), [part.llvm(x) for x in numbers.tolist()])
    return pack(numba_type, lanes.as_complex() if numba_type.format.part else lanes)


def is_launched_as_words(numba_type: types.Type) -> bool:
    return isinstance(numba_type, ours.Packed) or numba_type in (
        types.bfloat16,
        E4M3.scalar,
        E5M2.scalar,
    )


def _prepare_args(numba_type: types.Type, value: object, **_: object) -> tuple[types.Type, object]:
    if not is_launched_as_words(numba_type):
        return numba_type, value
    words = as_words(numba_type, value)
    return types.UniTuple(format_of_dtype(words.dtype).scalar, len(words)), words.tolist()


marshal_in_plain_launches(_prepare_args, is_launched_as_words)
