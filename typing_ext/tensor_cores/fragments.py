"""A matrix that is spread over a warp's registers, as the tensor cores spread their sums.

Thread t holds the rows t // 4 of every 8, and the columns 2 (t % 4) and the next of every 8. A
matrix of one row or one column is held by every thread that has those columns or rows, so it
broadcasts without moving.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

from llvmlite import ir

from ..codegen.define import Diverting, Plan, Rule, Value, plan_call
from ..codegen.models import struct_of
from ..codegen.registers import Registers, concatenate
from ..compat import DataModelManager, TypingContext, models, register_model, types
from ..core.errors import refuse
from ..core.formats import Format
from ..core.types import Vector, describe

FRAGMENT_ROWS, FRAGMENT_COLUMNS, LANES = 16, 8, 4
Place = tuple[int, int]  # This counts a thread's own rows, and its own columns.
Elements = dict[Place, Registers]
ELEMENTWISE: set[Hashable] = set()  # These are the functions that take whole matrices.


class Spread(Diverting):
    """The type of such a matrix. A thread holds it in `pieces`, which are vectors."""

    def __init__(self, rows: int, columns: int, format: Format, name: str) -> None:
        self.rows, self.columns, self.format = rows, columns, format
        self.held = (rows // 8 if rows > 1 else 1, columns // 4 if columns > 1 else 1)
        super().__init__(name)

    @property
    def pieces(self) -> list[list[Place]]:
        """The places of each piece's lanes. With rows and columns, a piece is a fragment."""
        down, across = ([range(i, min(i + 2, n)) for i in range(0, n, 2)] for n in self.held)
        return [list(itertools.product(*pair)) for pair in itertools.product(down, across)]

    @property
    def piece(self) -> Vector:
        return Vector(self.format, min(2, self.held[0]) * min(2, self.held[1]))

    def read(self, value: Value) -> list[Value]:
        """Return the pieces of a value of this type."""
        raise NotImplementedError

    def rule_for(self, function: Hashable) -> Rule | None:
        return (
            (lambda *given: plan_elementwise(function, *given)) if function in ELEMENTWISE else None
        )


class Fragments(Spread):
    """The type of such a matrix as a value, which arithmetic on an accumulator gives."""

    def __init__(self, rows: int, columns: int, format: Format) -> None:
        if any(n != 1 and (n < 1 or n % FRAGMENT_ROWS) for n in (rows, columns)):
            raise refuse(
                f"fragments have 1 or a multiple of 16 rows and columns, not {rows} x {columns}"
            )
        super().__init__(rows, columns, format, f"fragments({rows} x {columns}, {format})")

    def read(self, value: Value) -> list[Value]:
        extract = value.builder.extract_value
        return [value.beside(self.piece, extract(value.llvm, n)) for n in range(len(self.pieces))]

    def unify(self, context: TypingContext, other: types.Type) -> None:
        if isinstance(other, Spread):
            raise refuse(
                f"a variable cannot hold both {self} and {other}; "
                "to change an accumulator, write sums[:] = ... or sums *= ..."
            )


@register_model(Fragments)
class FragmentsModel(models.StructModel):
    def __init__(self, manager: DataModelManager, kind: Fragments) -> None:
        super().__init__(
            manager, kind, [(f"piece{n}", kind.piece) for n in range(len(kind.pieces))]
        )


def require_spread(what: str, given: types.Type) -> Spread:
    if not isinstance(given, Spread):
        raise refuse(f"{what} takes an accumulator or fragments, not {describe(given)}")
    return given


def elements_of(matrix: Value) -> Elements:
    pairs = zip(matrix.type.pieces, matrix.type.read(matrix), strict=True)
    return {
        place: piece.registers().picked([lane])
        for places, piece in pairs
        for lane, place in enumerate(places)
    }


def of_pieces(site: Value, kind: Fragments, pieces: Iterable[Registers | ir.Value]) -> ir.Value:
    return struct_of(site.builder, [site.beside(kind.piece, piece).llvm for piece in pieces])


def of_elements(site: Value, kind: Fragments, element: Callable[[Place], Registers]) -> ir.Value:
    return of_pieces(site, kind, (concatenate(*map(element, places)) for places in kind.pieces))


def broadcast(matrix: Value, shape: Spread) -> list[Value]:
    """Return a matrix's lanes for each piece of a matrix of that shape."""
    kind = matrix.type
    if kind.held == shape.held:
        return kind.read(matrix)
    elements, piece = elements_of(matrix), Vector(kind.format, shape.piece.count)
    return [
        matrix.beside(
            piece, concatenate(*(elements[i % kind.held[0], j % kind.held[1]] for i, j in places))
        )
        for places in shape.pieces
    ]


def common_shape(given: Sequence[types.Type]) -> tuple[int, int]:
    matrices = [t for t in given if isinstance(t, Spread)]
    rows, columns = max(t.rows for t in matrices), max(t.columns for t in matrices)
    if any(t.rows not in (1, rows) or t.columns not in (1, columns) for t in matrices):
        raise refuse(f"the shapes of {' and '.join(map(str, matrices))} do not broadcast")
    if vector := next((t for t in given if isinstance(t, Vector)), None):
        raise refuse(f"{matrices[0]} goes with scalars and other fragments, not with a {vector}")
    return rows, columns


def plan_elementwise(function: Callable[..., object] | types.Type, *given: types.Type) -> Plan:
    """Plan a function of vectors on whole matrices, which broadcast, and on scalars."""
    extents = common_shape(given)
    shape = Fragments(*extents, next(t.format for t in given if isinstance(t, Spread)))
    lanes = shape.piece.count
    call = plan_call(
        function, *(Vector(t.format, lanes) if isinstance(t, Spread) else t for t in given)
    )
    if not (isinstance(call.result, Vector) and call.result.count == lanes):
        raise refuse(f"a function of fragments returns its lanes, not {describe(call.result)}")
    result = Fragments(*extents, call.result.format)

    def emit(*values: Value) -> ir.Value:
        count = len(shape.pieces)
        arguments = (
            broadcast(v, shape) if isinstance(v.type, Spread) else [v] * count for v in values
        )
        return of_pieces(
            values[0], result, [call.emit(*each) for each in zip(*arguments, strict=True)]
        )

    return Plan(result, emit)
