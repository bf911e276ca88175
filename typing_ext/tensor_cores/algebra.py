"""The operators, functions and members of whole accumulators and fragments."""

import functools
import math
import operator
from collections.abc import Callable

from llvmlite import ir

from ..codegen.define import (
    DeviceFunction,
    Operation,
    Plan,
    Rule,
    Value,
    attributes,
    device_function,
    extend,
    plan_call,
)
from ..codegen.registers import Registers
from ..codegen.softfloat import I32, I64, call
from ..compat import types
from ..core.errors import refuse
from ..core.formats import FLOAT32, INT32
from ..core.signatures import called_as
from ..core.types import Vector, constant, named_format, require_format
from ..threads.shuffles import shuffle_xor
from ..vectors.arithmetic import compute, fma, operand
from ..vectors.convert import convert
from ..vectors.functions import FUNCTIONS, RULES
from ..vectors.masks import where
from . import signatures
from .accumulators import Accumulator, assign, require_room
from .fragments import (
    ELEMENTWISE,
    Fragments,
    Spread,
    elements_of,
    of_elements,
    of_pieces,
    plan_elementwise,
    require_spread,
)

_ARITHMETIC = "add sub mul truediv floordiv mod pow and_ or_ xor"
_OTHER_OPERATORS = "neg pos invert lt le gt ge eq ne"
_CHAINS = 4  # A reduction keeps so many partial results, so that no step waits for the last.


def _of_matrices(function: DeviceFunction) -> Rule:
    return lambda *given: plan_elementwise(function, *given)


def _in_place(function: DeviceFunction) -> Rule:
    def rule(left: types.Type, right: types.Type) -> Plan:
        plan = plan_elementwise(function, left, right)
        if not isinstance(left, Accumulator):
            return plan
        require_room(left, plan.result)

        def emit(sums: Value, other: Value) -> ir.Value:
            assign(sums, sums.beside(plan.result, plan.emit(sums, other)))
            return sums.llvm

        return Plan(left, emit)

    return rule


_OF_PYTHON = [getattr(operator, name) for name in f"{_ARITHMETIC} {_OTHER_OPERATORS}".split()]
_OF_PYTHON += [abs, max, min, *(getattr(math, name) for name in RULES if hasattr(math, name))]
ELEMENTWISE.update(_OF_PYTHON, (f for name, f in FUNCTIONS.items() if name != "dot"), (fma, where))
for _function in _OF_PYTHON:
    extend(_function, Spread)(_of_matrices(_function))
for _name in _ARITHMETIC.split():
    extend(getattr(operator, f"i{_name.rstrip('_')}"), Spread)(_in_place(getattr(operator, _name)))


def _astype(matrix: Spread, dtype: types.Type) -> Plan:
    result = Fragments(matrix.rows, matrix.columns, named_format(dtype))

    def emit(matrix: Value, _: Value) -> ir.Value:
        pieces = (convert(piece.registers(), result.format) for piece in matrix.type.read(matrix))
        return of_pieces(matrix, result, pieces)

    return Plan(result, emit)


def _reduction(name: str) -> Rule:
    def rule(matrix: Spread, axis: types.Type) -> Plan:
        if (along := constant("axis", axis)) not in (0, 1, -1, -2):
            raise refuse(
                f"axis must be 0 for a total of each column or 1 for each row, not {along}"
            )
        along, format = along % 2, matrix.format.widened
        result = Fragments(*((1, matrix.columns), (matrix.rows, 1))[along], format)
        distances = ((4, 8, 16), (1, 2))[along] if (matrix.rows, matrix.columns)[along] > 1 else ()
        lane, merge = Vector(format, 1), functools.partial(compute, name)
        exchange = plan_call(shuffle_xor, lane, types.int64)

        def emit(matrix: Value, _: Value) -> ir.Value:
            elements = elements_of(matrix).items()

            def total(place: tuple[int, int]) -> Registers:
                own = [
                    convert(x, format) for at, x in elements if at[1 - along] == place[1 - along]
                ]
                chains = (own[first::_CHAINS] for first in range(min(_CHAINS, len(own))))
                found = functools.reduce(merge, (functools.reduce(merge, c) for c in chains))
                for distance in distances:
                    other = exchange.emit(
                        matrix.beside(lane, found), matrix.beside(types.int64, I64(distance))
                    )
                    found = merge(found, matrix.beside(lane, other).registers())
                return found

            return of_elements(matrix, result, total)

        return Plan(result, emit)

    return rule


_METHODS = {"astype": Operation(_astype, True)} | {
    method: Operation(_reduction(name), True)
    for method, name in (("sum", "add"), ("max", "max"), ("min", "min"))
}


@attributes(Spread)
def _member(matrix: Spread, name: str) -> Plan | Operation:
    if name in ("rows", "columns"):
        return Plan(types.literal(getattr(matrix, name)), lambda _: I64(getattr(matrix, name)))
    if name not in _METHODS:
        raise refuse(f"{matrix} has no attribute .{name}")
    return _METHODS[name]


@called_as(signatures.full)
@device_function
def full(
    rows: types.Type, columns: types.Type, value: types.Type, dtype: types.Type = None
) -> Plan:
    """Return fragments in which every element has one value.

    Args:
        rows: The constant number of rows: 1, or a multiple of 16.
        columns: The same for the columns.
        value: A scalar.
        dtype: The type of the elements, by default float32.

    Raises:
        KernelTypeError: If an extent is not such a constant.

    Example:
        >>> largest = tile.full(16, 1, -math.inf)
    """
    require_format("full()", value)
    format = FLOAT32 if dtype == types.none else named_format(dtype)
    result = Fragments(constant("rows", rows), constant("columns", columns), format)
    return Plan(result, lambda *v: of_elements(v[2], result, lambda _: operand(v[2], format, 1)))


def own_offset(builder: ir.IRBuilder, axis: int, number: int) -> ir.Value:
    """Return, as an int32, the row or the column that is this thread's `number`-th."""
    lane = call(builder, "llvm.nvvm.read.ptx.sreg.laneid", I32)
    if axis == 0:
        return builder.add(builder.lshr(lane, I32(2)), I32(8 * number))
    return builder.add(
        builder.shl(builder.and_(lane, I32(3)), I32(1)), I32(number // 2 * 8 + number % 2)
    )


@called_as(signatures.indices)
@device_function
def indices(matrix: types.Type) -> Plan:
    """Return the row of each element of a matrix, and its column, as `np.ogrid` would.

    Args:
        matrix: An accumulator or fragments, of which only the shape counts.

    Returns:
        int32 fragments of one column, and of one row.

    Example:
        >>> rows, columns = tile.indices(sums)
        >>> sums[:] = dk.where(columns <= rows, sums, 0)
    """
    kind = require_spread("indices()", matrix)
    kinds = Fragments(kind.rows, 1, INT32), Fragments(1, kind.columns, INT32)
    result = types.BaseTuple.from_types(kinds)

    def emit(matrix: Value) -> ir.Value:
        def along(axis: int) -> Callable[[tuple[int, int]], Registers]:
            is_single = (kind.rows, kind.columns)[axis] == 1
            return lambda place: Registers(
                matrix.builder,
                INT32,
                1,
                [I32(0) if is_single else own_offset(matrix.builder, axis, place[axis])],
            )

        both = [of_elements(matrix, kinds[axis], along(axis)) for axis in (0, 1)]
        return matrix.context.make_tuple(matrix.builder, result, both)

    return Plan(result, emit)


@device_function
def as_operand(matrix: Spread, band: types.Integer, first: types.Integer) -> Plan:
    """Return the 16 x 16 from row 16 * `band` and column `first` on, as the first operand of mma.

    The choice folds away where the two are constant, as in an unrolled loop.
    """
    result = Vector(matrix.format, 8)

    def emit(matrix: Value, band: Value, first: Value) -> ir.Value:
        builder, pieces = matrix.builder, [x.registers() for x in matrix.type.read(matrix)]
        start = builder.add(
            builder.mul(band.cast(types.int64), I64(matrix.type.columns)), first.cast(types.int64)
        )
        words = [I32(0)] * 4
        for number in range(0, len(pieces), 2):
            is_it = builder.icmp_signed("==", start, I64(8 * number))
            own = pieces[number].words() + pieces[number + 1].words()
            words = [builder.select(is_it, new, old) for new, old in zip(own, words, strict=True)]
        return Registers(builder, result.format, result.count, words)

    return Plan(result, emit)
