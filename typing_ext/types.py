"""The Numba types of vectors, and what the rest of the package asks of an argument's type."""

from typing import Any

from .compat import types
from .errors import refuse
from .formats import SUPPORTED, Format, format_of_dtype, format_of_scalar
from .promotion import common_format

LANE_COUNTS = (2, 4, 8, 16, 32)


class Vector(types.IterableType):
    """`count` lanes of one format. A comparison's mask is a vector of bool.

    One lane is allowed inside devkit, so that scalars share the code of vectors.
    """

    def __init__(self, format: Format, count: int) -> None:
        self.format, self.count = format, count
        super().__init__(f"{format}x{count}")

    @property
    def key(self) -> tuple[str, int]:
        return str(self.format), self.count

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return f"devkit_{self.name}", ()

    @property
    def lane_type(self) -> Any:
        return self.format.widened.scalar

    @property
    def iterator_type(self) -> Any:
        return types.UniTuple(self.lane_type, self.count).iterator_type

    def unify(self, context: Any, other: Any) -> "Vector | None":
        """Lets an accumulator start as 0, or narrower than what is added to it."""
        if format_of(other) is None or count_of(other) not in (1, self.count):
            return None
        return Vector(*meet("assignment", self, other))


def format_of(numba_type: Any) -> Format | None:
    """Of a vector or a real scalar."""
    return numba_type.format if isinstance(numba_type, Vector) else format_of_scalar(numba_type)


def count_of(numba_type: Any) -> int:
    return numba_type.count if isinstance(numba_type, Vector) else 1


def shaped_like(format: Format, *operands: Any) -> Any:
    """A vector of `format` if any operand is one, else a scalar."""
    counts = [operand.count for operand in operands if isinstance(operand, Vector)]
    return Vector(format, counts[0]) if counts else format.scalar


def describe(numba_type: Any) -> str:
    return str(types.unliteral(numba_type))


def require_format(what: str, numba_type: Any) -> Format:
    format = format_of(numba_type)
    if format is None:
        raise refuse(f"{what} takes vectors and real numbers, not {describe(numba_type)}")
    return format


def common_count(what: str, *operands: Any) -> int:
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    if len({vector.count for vector in vectors}) > 1:
        raise refuse(f"{what} needs equal lane counts, and got {' and '.join(map(str, vectors))}")
    return vectors[0].count if vectors else 1


def meet(what: str, *operands: Any) -> tuple[Format, int]:
    """The format and lane count in which an operation on these operands runs."""
    vectors = [t.format for t in operands if isinstance(t, Vector)]
    scalars = [require_format(what, t) for t in operands if not isinstance(t, Vector)]
    return common_format(vectors, scalars), common_count(what, *operands)


def constant(name: str, numba_type: Any) -> Any:
    """The value of an argument that must be known when compiling."""
    if not isinstance(numba_type, types.Literal):
        raise refuse(f"{name} must be known when the kernel compiles: a literal or a global")
    return numba_type.literal_value


def lane_count(numba_type: Any) -> int:
    if not isinstance(numba_type, types.IntegerLiteral):
        raise refuse("the lane count must be an integer literal, a global or len(v)")
    if numba_type.literal_value not in LANE_COUNTS:
        raise refuse(f"a vector has 2, 4, 8, 16 or 32 lanes, not {numba_type.literal_value}")
    return int(numba_type.literal_value)


def named_format(numba_type: Any) -> Format:
    """The format that a dtype argument names: np.float16, array.dtype, "float16" and the like."""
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
