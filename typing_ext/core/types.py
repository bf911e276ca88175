"""The Numba types of vectors, and what the rest of the package asks of an argument's type."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from ..compat import Conversion, TypingContext, builtin_vector_class, types
from .errors import NotConstantError, refuse
from .formats import COMPLEX, FLOAT16, FLOAT32, SUPPORTED, Format, format_of_dtype, format_of_scalar
from .promotion import common_format, promote

LANE_COUNTS = range(1, 33)


def lowest_bit(n: int) -> int:
    """Return the largest power of two that divides `n`."""
    return n & -n


def _rank(source: Format, target: Format) -> Conversion:
    if source is target:
        return Conversion.exact
    return Conversion.safe if promote(source, target) is target else Conversion.unsafe


def _pair_part(numba_type: types.Type) -> Format | None:
    """Return the format of each half of a complex number or two-lane float vector, else None."""
    format = format_of(numba_type)
    if format and count_of(numba_type) == 2 and format in COMPLEX:
        return format
    return format.part if format and count_of(numba_type) == 1 else None


def are_pairs(a: types.Type, b: types.Type) -> bool:
    """Return whether each type is a complex number or a two-lane float vector."""
    return bool(_pair_part(a) and _pair_part(b))


def _conversion(source: types.Type, target: types.Type) -> Conversion | None:
    """Rank the implicit conversion to or from one of our types, or return None if there is none."""
    source = adopted(source)
    if (source_part := _pair_part(source)) and (target_part := _pair_part(target)):
        return _rank(source_part, target_part)
    given = format_of(source)
    if not (given and isinstance(target, Packed)) or (given.part and not target.format.part):
        return None
    if isinstance(source, Vector) and isinstance(target, Vector) and source.count == target.count:
        return _rank(given, target.format)
    return Conversion.unsafe if count_of(source) == 1 else None


class Packed(types.Type):
    """The type of `count` lanes of one format, with no padding."""

    def __init__(self, format: Format, count: int, name: str) -> None:
        self.format, self.count = format, count
        super().__init__(name)

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"devkit_{self.name}", ()

    @property
    def key(self) -> tuple[str, int]:
        return str(self.format), self.count

    @property
    def alignment(self) -> int:
        """The largest power of two up to 16 that divides the size, as for CUDA's vectors."""
        return min(16, lowest_bit(self.count * self.format.dtype.itemsize))

    def can_convert_to(self, context: TypingContext, other: types.Type) -> Conversion | None:
        return _conversion(self, other)

    def can_convert_from(self, context: TypingContext, other: types.Type) -> Conversion | None:
        return _conversion(other, self)

    def unify(self, context: TypingContext, other: types.Type) -> types.Type | None:
        """Return a type for a variable that holds both, so that a sum may start as 0 or narrow."""
        operands = self, adopted(other)
        counts = {count_of(t) for t in operands} - {1}
        if format_of(operands[1]) is None or len(counts) > 1 or _mixes_kinds(operands):
            return None
        return shaped_like(meet("assignment", *operands)[0], *operands)


class Vector(Packed, types.IterableType):
    """The type of a vector. A comparison's mask is a vector of bool."""

    def __init__(self, format: Format, count: int) -> None:
        super().__init__(format, count, f"{format}x{count}")

    @property
    def lane_type(self) -> types.Type:
        return scalar_type(self.format.widened)

    @property
    def iterator_type(self) -> types.IteratorType:
        return types.UniTuple(self.lane_type, self.count).iterator_type


class Complex(Packed):
    """The type of one complex number."""

    is_complex_number = True

    def __init__(self, format: Format) -> None:
        super().__init__(format, 1, f"devkit.{format}")


def adopted(numba_type: types.Type) -> types.Type:
    """Return our vector type for one of Numba's, such as cuda.float32x4, and any other as it is."""
    if isinstance(numba_type, builtin_vector_class()):
        return Vector(format_of_dtype(numba_type.base_type), numba_type.num_elements)
    return numba_type


def scalar_type(format: Format) -> types.Type:
    return Complex(format) if format.part else format.scalar


def format_of(numba_type: types.Type) -> Format | None:
    """Return the format of a vector or a number, or None for any other type."""
    return numba_type.format if isinstance(numba_type, Packed) else format_of_scalar(numba_type)


def count_of(numba_type: types.Type) -> int:
    return numba_type.count if isinstance(numba_type, Vector) else 1


def shaped_like(format: Format, *operands: types.Type) -> types.Type:
    """Return a vector type of `format` if any operand is a vector, and a scalar type otherwise."""
    counts = [operand.count for operand in operands if isinstance(operand, Vector)]
    return Vector(format, counts[0]) if counts else scalar_type(format)


def describe(numba_type: types.Type) -> str:
    return str(types.unliteral(numba_type))


def require_format(what: str, numba_type: types.Type) -> Format:
    format = format_of(numba_type)
    if format is None:
        raise refuse(f"{what} takes vectors and numbers, not {describe(numba_type)}")
    return format


def require_real(what: str, numba_type: types.Type) -> Format:
    format = require_format(what, numba_type)
    if format.part:
        raise refuse(f"{what} is not defined on complex numbers")
    return format


def common_count(what: str, *operands: types.Type) -> int:
    """Return the lane count that the vectors among the operands share, or 1 if there are none."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    if len({vector.count for vector in vectors}) > 1:
        raise refuse(f"{what} needs equal lane counts, and got {' and '.join(map(str, vectors))}")
    return vectors[0].count if vectors else 1


def _mixes_kinds(operands: Sequence[types.Type]) -> bool:
    """Return whether a real vector meets a complex scalar, and no complex vector."""
    kinds = {(isinstance(t, Vector), require_format("", t).kind == "complex") for t in operands}
    return (False, True) in kinds and (True, False) in kinds and (True, True) not in kinds


def meet(what: str, *operands: types.Type) -> tuple[Format, int]:
    """Return the format and lane count in which the operation `what` runs on these operands."""
    formats = [require_format(what, t) for t in operands]
    if _mixes_kinds(operands):
        # The complex scalar takes the vectors' precision, so that 1j brings in no float64.
        real = meet(what, *(t for t in operands if isinstance(t, Vector)))[0]
        format = promote(real if real.is_float else FLOAT32, COMPLEX[FLOAT16])
        return format, common_count(what, *operands)
    is_strong = [
        isinstance(t, Vector) or bool(f.part) for t, f in zip(operands, formats, strict=True)
    ]
    strong = list(itertools.compress(formats, is_strong))
    weak = [format for format, skipped in zip(formats, is_strong, strict=True) if not skipped]
    return common_format(strong, weak), common_count(what, *operands)


def constant(name: str, numba_type: types.Type) -> Any:
    """Return the value of an argument that must be known when compiling."""
    if not isinstance(numba_type, types.Literal):
        raise NotConstantError(name)
    return numba_type.literal_value


def option(name: str, numba_type: types.Type, choices: Collection[str]) -> str:
    """Return the value of a constant string argument, which must be one of `choices`."""
    value = constant(name, numba_type)
    if value not in choices:
        raise refuse(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def lane_count(numba_type: types.Type) -> int:
    """Return the value of a constant argument that gives a number of lanes."""
    if not isinstance(numba_type, types.Integer):
        raise refuse(f"the lane count must be an integer, not {describe(numba_type)}")
    count = int(constant("the lane count", numba_type))
    if count not in LANE_COUNTS:
        raise refuse(f"a vector has 1 to 32 lanes, not {count}")
    return count


def require_power_of_two(what: str, lanes: int) -> None:
    if lanes != lowest_bit(lanes):
        raise refuse(f"{what} needs a lane count that is a power of two, not {lanes}")


def named_format(numba_type: types.Type) -> Format:
    """Return the format that a dtype argument names, such as np.float16 or array.dtype."""
    if isinstance(numba_type, types.StringLiteral):
        named = numba_type.literal_value
    elif isinstance(numba_type, types.DTypeSpec):
        named = numba_type.dtype
    elif isinstance(numba_type, types.Function) and numba_type.typing_key in (bool, int, float):
        named = numba_type.typing_key
    elif isinstance(numba_type, types.TypeRef):
        named = numba_type.instance_type
    else:
        raise refuse(f"expected a dtype, and got a value of type {describe(numba_type)}")
    try:
        return format_of_dtype(named)
    except TypeError:
        raise refuse(f"a lane cannot be {named}; lanes are {SUPPORTED}") from None
