"""A warp's float32 sums, as fragments of 16 x 8 in registers."""

import operator

from llvmlite import ir

from ..codegen.define import Plan, Value, attributes, device_function, extend
from ..codegen.registers import Registers
from ..codegen.softfloat import F32, I64
from ..compat import DataModelManager, cgutils, models, register_model, types
from ..core.errors import refuse
from ..core.formats import FLOAT32
from ..core.types import Vector, common_count, constant, describe
from ..memory.position import coordinates, rank_of
from ..vectors.arithmetic import operand

FRAGMENT_ROWS, FRAGMENT_COLUMNS, LANES = 16, 8, 4
_MOST_REGISTERS = 256


class Accumulator(types.Type):
    """The type of a warp's sums. Its value points to one thread's share of them.

    That share stays in registers as long as its indices are constant.
    """

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns, self.registers = rows, columns, rows * columns // 32
        super().__init__(f"accumulator({rows} x {columns})")


@register_model(Accumulator)
class AccumulatorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, accumulator: Accumulator) -> None:
        super().__init__(manager, accumulator, F32.as_pointer())


def require_accumulator(what: str, given: types.Type) -> Accumulator:
    if not isinstance(given, Accumulator):
        raise refuse(f"{what} takes an accumulator, not {describe(given)}")
    return given


def slots(sums: Value) -> list[ir.Value]:
    """Return a pointer to each of this thread's sums."""
    return [sums.builder.gep(sums.llvm, [I64(i)]) for i in range(sums.type.registers)]


@device_function
def accumulator(rows: types.Type, columns: types.Type) -> Plan:
    """Make a warp's float32 sums, set to zero. They live as long as the calling function.

    Args:
        rows: The constant number of rows, a multiple of 16.
        columns: The constant number of columns, a multiple of 16.

    Returns:
        The accumulator. `sums[i, j]` is a fragment, of which each thread holds a float32x4.

    Raises:
        KernelTypeError: If an extent is not such a constant, or there are more than 8192 sums.

    Example:
        >>> sums = tile.accumulator(16, 128)
    """
    made = Accumulator(constant("rows", rows), constant("columns", columns))
    if made.rows % FRAGMENT_ROWS or made.columns % 16 or not 0 < made.registers <= _MOST_REGISTERS:
        raise refuse(
            "an accumulator has multiples of 16 rows and columns, "
            f"and at most {32 * _MOST_REGISTERS} elements"
        )

    def emit(site: Value, _: Value) -> ir.Value:
        storage = cgutils.alloca_once(site.builder, ir.ArrayType(F32, made.registers))
        sums = site.beside(made, site.builder.gep(storage, [I64(0), I64(0)]))
        for slot in slots(sums):
            site.builder.store(F32(0), slot)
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
            sums.builder, FLOAT32, LANES, list(map(sums.builder.load, _fragment(sums, index)))
        )

    return Plan(Vector(FLOAT32, LANES), emit)


@extend(operator.setitem, Accumulator)
def _set(sums: types.Type, index: types.Type, v: types.Type) -> Plan:
    _require_pair(sums, index)
    common_count("a fragment", Vector(FLOAT32, LANES), v)

    def emit(sums: Value, index: Value, v: Value) -> None:
        for lane, slot in zip(
            operand(v, FLOAT32, LANES).lanes(), _fragment(sums, index), strict=True
        ):
            sums.builder.store(lane, slot)

    return Plan(types.none, emit)


@attributes(Accumulator)
def _attribute(sums: Accumulator, name: str) -> Plan:
    if name not in ("rows", "columns"):
        raise refuse(f"an accumulator has no attribute .{name}")
    return Plan(types.literal(getattr(sums, name)), lambda _: I64(getattr(sums, name)))
