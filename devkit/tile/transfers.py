"""Moving whole accumulators and fragments to and from memory, and through an epilog."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from typing_ext.codegen.define import Plan, Value, device_function, inlined, plan_call
from typing_ext.codegen.registers import Registers, concatenate
from typing_ext.codegen.softfloat import I32, I64
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector, constant, describe, require_format
from typing_ext.language.epilog import EpilogType
from typing_ext.memory import access
from typing_ext.memory.position import coordinates, rank_of
from typing_ext.tensor_cores import signatures
from typing_ext.tensor_cores.algebra import own_offset
from typing_ext.tensor_cores.fragments import (
    Elements,
    Fragments,
    Spread,
    elements_of,
    of_elements,
    require_spread,
)
from typing_ext.tensor_cores.tiles import SharedTile

from .fragments import store_fragments


def _index_type(what: str, index: types.Type) -> types.UniTuple:
    if (rank := rank_of("index", index)) < 2:
        raise refuse(f"{what} takes an index with a row and a column")
    return types.UniTuple(types.int64, rank)


def _moved(index: Value, *offsets: ir.Value) -> Value:
    builder, (*batch, row, column) = index.builder, coordinates(index)
    place = (
        builder.add(x, builder.sext(n, I64)) for x, n in zip((row, column), offsets, strict=True)
    )
    kind = _index_type("", index.type)
    return index.beside(kind, index.context.make_tuple(builder, kind, [*batch, *place]))


def _runs(kind: Spread, corner: Value) -> Iterator[tuple[list[tuple[int, int]], Value]]:
    """Yield the places of each run of neighbours that a thread holds, and that run's index."""
    width, builder = min(2, kind.columns), corner.builder
    for i in range(kind.held[0]):
        for j in range(0, kind.held[1], width):
            down = own_offset(builder, 0, i) if kind.rows > 1 else I32(0)
            across = own_offset(builder, 1, j) if kind.columns > 1 else I32(0)
            yield [(i, j + lane) for lane in range(width)], _moved(corner, down, across)


def _run_of(elements: Elements, places: list[tuple[int, int]], site: Value) -> Value:
    run = concatenate(*(elements[place] for place in places))
    return site.beside(Vector(run.format, run.count), run)


def _of_runs(
    kind: Fragments, corner: Value, run_at: Callable[[list[tuple[int, int]], Value], Registers]
) -> ir.Value:
    elements: Elements = {}
    for places, index in _runs(kind, corner):
        run = run_at(places, index)
        elements |= {place: run.picked([lane]) for lane, place in enumerate(places)}
    return of_elements(corner, kind, elements.__getitem__)


@called_as(signatures.load)
@device_function
def load(
    array: types.Type,
    index: types.Type,
    rows: types.Type,
    columns: types.Type,
    fill: types.Type = 0,
) -> Plan:
    """Read a part of an array as a warp's fragments, in the array's type.

    Args:
        array: An array of two or more axes.
        index: The corner in the array, with an index for each axis.
        rows: The constant number of rows: 1, or a multiple of 16.
        columns: The same for the columns.
        fill: What elements outside the array read.

    Raises:
        KernelTypeError: If an extent is not such a constant, or the index does not fit the array.

    Example:
        >>> sums[:] = tile.load(c, (row, column), 16, 64)
    """
    if not isinstance(array, types.Array):
        raise refuse(f"tile.load() reads an array, not {describe(array)}")
    extents = constant("rows", rows), constant("columns", columns)
    result, width = (
        Fragments(*extents, require_format("load()", array.dtype)),
        types.literal(min(2, extents[1])),
    )
    read = plan_call(access.load, array, _index_type("load()", index), width, fill)

    def emit(array: Value, corner: Value, _: Value, __: Value, fill: Value) -> ir.Value:
        def run_at(_: object, index: Value) -> Registers:
            lanes = array.beside(width, I64(width.literal_value))
            return array.beside(read.result, read.emit(array, index, lanes, fill)).registers()

        return _of_runs(result, corner, run_at)

    return Plan(result, emit)


_anywhere = inlined(lambda epilog, v, index, shape: epilog(v, index))
_within = inlined(lambda epilog, v, index, shape: epilog(v, index, shape))


@called_as(signatures.apply)
@device_function
def apply(
    matrix: types.Type, index: types.Type, epilog: types.Type, shape: types.Type = None
) -> Plan:
    """Run an epilog over an accumulator or fragments, whose stages see the true positions.

    Args:
        matrix: An accumulator or fragments, with at least 16 rows and columns.
        index: The position of its corner, with an index for each axis.
        epilog: The stages. They get two neighbours of a row at a time.
        shape: The extents of the whole. The stages do not see elements outside, which become 0.

    Returns:
        The results, as fragments.

    Raises:
        KernelTypeError: If an argument is of another kind.

    Example:
        >>> scores[:] = tile.apply(scores, (head, row, column), soft_cap)
    """
    kind = require_spread("apply()", matrix)
    if not isinstance(epilog, EpilogType) or 1 in (kind.rows, kind.columns):
        raise refuse(
            f"apply() takes whole fragments and an epilog, not {kind} and {describe(epilog)}"
        )
    arguments = epilog, Vector(kind.format, 2), _index_type("apply()", index), shape
    call = plan_call(_anywhere if shape == types.none else _within, *arguments)
    result = Fragments(kind.rows, kind.columns, call.result.format)

    def emit(matrix: Value, corner: Value, epilog: Value, shape: Value) -> ir.Value:
        elements = elements_of(matrix)

        def run_at(places: list[tuple[int, int]], index: Value) -> Registers:
            made = call.emit(epilog, _run_of(elements, places, matrix), index, shape)
            return matrix.beside(call.result, made).registers()

        return _of_runs(result, corner, run_at)

    return Plan(result, emit)


def _into_a_tile(out: SharedTile, index: types.Type, kind: Spread) -> Plan:
    if rank_of("index", index) != 2 or 1 in (kind.rows, kind.columns):
        raise refuse("store() into a tile takes a row and a column, and whole fragments")
    if kind.rows > out.layout.rows or kind.columns > out.layout.columns:
        raise refuse(f"{kind} does not fit in a {out}")
    call = plan_call(store_fragments, out, types.int64, types.int64, kind.piece, kind.piece)

    def emit(out: Value, corner: Value, matrix: Value) -> None:
        pieces = kind.read(matrix)
        for number in range(0, len(pieces), 2):
            band, column = divmod(8 * number, kind.columns)
            call.emit(
                out,
                *_moved(corner, I32(16 * band), I32(column)).items(),
                *pieces[number : number + 2],
            )

    return Plan(types.none, emit)


def _into_an_array(out: types.Array, index: types.Type, kind: Spread) -> Plan:
    run = Vector(kind.format, min(2, kind.columns))
    write = plan_call(access.store, out, _index_type("store()", index), run)

    def emit(out: Value, corner: Value, matrix: Value) -> None:
        builder, elements, is_first = out.builder, elements_of(matrix), ir.IntType(1)(1)
        for axis, extent in enumerate((kind.rows, kind.columns)):
            if extent == 1:  # Several threads hold each element, and the first of them writes it.
                is_first = builder.and_(
                    is_first, builder.icmp_signed("==", own_offset(builder, axis, 0), I32(0))
                )
        with builder.if_then(is_first):
            for places, index in _runs(kind, corner):
                write.emit(out, index, _run_of(elements, places, out))

    return Plan(types.none, emit)


@called_as(signatures.store)
@device_function
def store(out: types.Type, index: types.Type, sums: types.Type, epilog: types.Type = None) -> Plan:
    """Write a warp's accumulator or fragments, through an epilog. Elements outside are dropped.

    Args:
        out: An array, or a shared tile of float16 or bfloat16 that has room for them all.
        index: The corner in the array, with an index for each axis. The last two are the row and
            the column.
        sums: An accumulator or fragments.
        epilog: An epilog to apply on the way to an array, or None.

    Raises:
        KernelTypeError: If `out` is neither of those, or `sums` is no accumulator or fragments.

    Example:
        >>> tile.store(out, (row, column), sums, epilog)
    """
    kind, has_stages = require_spread("store()", sums), epilog != types.none
    if not isinstance(out, types.Array if has_stages else (types.Array, SharedTile)):
        raise refuse(
            "tile.store() writes an array, or a tile with no epilog; "
            "its threads hold no whole MX blocks"
        )
    if has_stages:
        return plan_call(_through, out, types.unliteral(index), kind, epilog)
    plan = (_into_a_tile if isinstance(out, SharedTile) else _into_an_array)(out, index, kind)
    return Plan(types.none, lambda *values: plan.emit(*values[:3]))


_through = inlined(
    lambda out, index, sums, epilog: store(out, index, apply(sums, index, epilog, out.shape))
)
