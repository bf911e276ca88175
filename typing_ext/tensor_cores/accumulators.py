"""A warp's sums, as fragments of 16 x 8 in registers."""

import operator

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function, extend
from ..codegen.registers import Registers, batched
from ..codegen.softfloat import I64
from ..compat import DataModelManager, cgutils, models, register_model, types
from ..core.errors import refuse
from ..core.formats import COMPLEX, FLOAT32, FLOAT64, INT32, Format
from ..core.signatures import called_as
from ..core.types import Vector, common_count, constant, describe, named_format
from ..memory.position import coordinates, rank_of
from ..vectors.arithmetic import operand
from . import signatures
from .fragments import FRAGMENT_COLUMNS, FRAGMENT_ROWS, LANES, Spread, broadcast, common_shape

_MOST_REGISTERS = 256


class Accumulator(Spread):
    """The type of a warp's sums. Its value points to one thread's share of them.

    That share stays in registers as long as its indices are constant.
    """

    mutable = True  # Numba then lowers `+=` as itself, and not as `+`.

    def __init__(self, rows: int, columns: int, format: Format) -> None:
        self.count = rows * columns // 32  # for each thread
        name = f"accumulator({rows} x {columns}{f', {format}' * (format is not FLOAT32)})"
        super().__init__(rows, columns, format, name)

    def read(self, value: Value) -> list[Value]:
        fragments = batched(list(map(value.builder.load, slots(value))), LANES)
        return [
            value.beside(self.piece, Registers(value.builder, self.format, LANES, x))
            for x in fragments
        ]


@register_model(Accumulator)
class AccumulatorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, accumulator: Accumulator) -> None:
        super().__init__(manager, accumulator, accumulator.format.llvm.as_pointer())


def require_accumulator(what: str, given: types.Type) -> Accumulator:
    if not isinstance(given, Accumulator):
        raise refuse(f"{what} takes an accumulator, not {describe(given)}")
    return given


def slots(sums: Value) -> list[ir.Value]:
    """Return a pointer to each of this thread's sums."""
    return [sums.builder.gep(sums.llvm, [I64(i)]) for i in range(sums.type.count)]


@called_as(signatures.accumulator)
@device_function
def accumulator(rows: types.Type, columns: types.Type, dtype: types.Type = None) -> Plan:
    """Make a warp's sums, set to zero. They live as long as the calling function.

    Args:
        rows: The constant number of rows, a multiple of 16.
        columns: The constant number of columns, a multiple of 16.
        dtype: float32, the default, or int32, float64 or complex128.

    Returns:
        The accumulator. `sums[i, j]` is a fragment, of which each thread holds four lanes.

    Raises:
        KernelTypeError: If an extent is not such a constant, or the sums take more than 32 KB.

    Example:
        >>> sums = tile.accumulator(16, 128)
    """
    format = FLOAT32 if dtype == types.none else named_format(dtype)
    if format not in (FLOAT32, INT32, FLOAT64, COMPLEX[FLOAT64]):
        raise refuse(f"an accumulator holds float32, int32, float64 or complex128, not {format}")
    made = Accumulator(constant("rows", rows), constant("columns", columns), format)
    most = _MOST_REGISTERS * 32 // format.bits
    if made.rows % FRAGMENT_ROWS or made.columns % 16 or not 0 < made.count <= most:
        raise refuse(
            f"an accumulator has multiples of 16 rows and columns, and at most {32 * most} elements"
        )

    def emit(site: Value, *_: Value) -> ir.Value:
        storage = cgutils.alloca_once(site.builder, ir.ArrayType(format.llvm, made.count))
        sums = site.beside(made, site.builder.gep(storage, [I64(0), I64(0)]))
        for slot in slots(sums):
            site.builder.store(format.llvm(None), slot)
        return sums.llvm

    return Plan(made, emit)


def _fragment(sums: Value, index: Value) -> list[ir.Value]:
    builder, (i, j) = sums.builder, coordinates(index)
    number = builder.add(builder.mul(i, I64(sums.type.columns // FRAGMENT_COLUMNS)), j)
    first = builder.gep(sums.llvm, [builder.mul(number, I64(LANES))])
    return [builder.gep(first, [I64(lane)]) for lane in range(LANES)]


def _require_pair(sums: types.Type, index: types.Type) -> None:
    if rank_of("a fragment's index", index) != 2:
        raise refuse(f"a fragment of an {sums} has two indices")


@extend(operator.getitem, Accumulator)
def _get(sums: types.Type, index: types.Type) -> Plan:
    _require_pair(sums, index)

    def emit(sums: Value, index: Value) -> Registers:
        return Registers(
            sums.builder,
            sums.type.format,
            LANES,
            list(map(sums.builder.load, _fragment(sums, index))),
        )

    return Plan(Vector(sums.format, LANES), emit)


def assign(sums: Value, given: Value) -> None:
    """Set all the sums to a scalar, or to a matrix that broadcasts."""
    kind, is_matrix = sums.type, isinstance(given.type, Spread)
    pieces = broadcast(given, kind) if is_matrix else [given] * len(kind.pieces)
    lanes = [lane for piece in pieces for lane in operand(piece, kind.format, LANES).lanes()]
    for lane, slot in zip(lanes, slots(sums), strict=True):
        sums.builder.store(lane, slot)


def require_room(sums: Accumulator, given: types.Type) -> None:
    if common_shape([sums, given]) != (sums.rows, sums.columns):
        raise refuse(f"{given} does not fit in an {sums}")


@extend(operator.setitem, Accumulator)
def _set(sums: types.Type, index: types.Type, v: types.Type) -> Plan:
    require_accumulator("an assignment to items", sums)
    if isinstance(index, types.SliceType):
        if getattr(index, "literal_value", slice(None)) != slice(None):
            raise refuse(f"an {sums} takes only the slice [:]")
        require_room(sums, v)
        return Plan(types.none, lambda sums, _, v: assign(sums, v))
    _require_pair(sums, index)
    common_count("a fragment", Vector(sums.format, LANES), v)

    def emit(sums: Value, index: Value, v: Value) -> None:
        for lane, slot in zip(
            operand(v, sums.type.format, LANES).lanes(), _fragment(sums, index), strict=True
        ):
            sums.builder.store(lane, slot)

    return Plan(types.none, emit)
