"""A matrix in shared memory, swizzled as TMA writes it and wgmma reads it.

It is stored as panels 128 bytes wide, one after another. In a panel, the 16-byte chunk c of row
r lies in place c xor (r mod 8), so that eight rows of a column meet no bank twice.
"""

import operator
from dataclasses import dataclass, replace

from llvmlite import ir

from ..codegen.define import Operation, Plan, Rule, Value, attributes, device_function, extend
from ..codegen.models import WIDEST_ACCESS, Chunk
from ..codegen.registers import Registers
from ..codegen.softfloat import I32
from ..compat import DataModelManager, models, register_model, types
from ..core.errors import refuse
from ..core.formats import BOOL, Format
from ..core.signatures import called_as
from ..core.types import (
    Vector,
    constant,
    count_of,
    describe,
    lane_count,
    named_format,
    require_format,
    require_power_of_two,
)
from ..memory.shared_memory import address_at, pointer_to
from ..vectors.convert import convert
from . import signatures

PANEL_BYTES, SWIZZLE_ROWS = 128, 8


@dataclass(frozen=True)
class Layout:
    """A tile's format and extents.

    `rows` and `columns` are as stored, before any transpose. A part of a tile keeps the
    `panel_rows` of the whole.
    """

    format: Format
    rows: int
    columns: int
    panel_rows: int
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)

    @property
    def panel_columns(self) -> int:
        return PANEL_BYTES // self.format.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.format.dtype.itemsize


class SharedTile(types.Type):
    """The type of a tile in shared memory. Its value is the tile's 32-bit address."""

    def __init__(self, layout: Layout) -> None:
        if (
            layout.rows % SWIZZLE_ROWS
            or layout.columns % layout.panel_columns
            or layout.nbytes <= 0
        ):
            raise refuse(
                f"a tile of {layout.format} has a multiple of {SWIZZLE_ROWS} rows and of "
                f"{layout.panel_columns} columns, not {layout.rows} x {layout.columns}"
            )
        self.layout = layout
        part = f" of {layout.panel_rows} rows" * (layout.panel_rows != layout.rows)
        shape = f"{layout.rows} x {layout.columns}{part}"
        super().__init__(f"tile({layout.format}, {shape})" + ".T" * layout.is_transposed)


@register_model(SharedTile)
class SharedTileModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, tile: SharedTile) -> None:
        super().__init__(manager, tile, I32)


def layout_of(what: str, tile: types.Type) -> Layout:
    if not isinstance(tile, SharedTile):
        raise refuse(f"{what} takes a shared tile, not {describe(tile)}")
    return tile.layout


@called_as(signatures.shared)
@device_function
def shared(
    dtype: types.Type, rows: types.Type, columns: types.Type, offset: types.Type = 0
) -> Plan:
    """Name a swizzled matrix in the launch's dynamic shared memory.

    Args:
        dtype: The type of its elements.
        rows: The constant number of rows, a multiple of 8.
        columns: The constant number of columns, which fill a multiple of 128 bytes.
        offset: Where it lies in the dynamic shared memory, a multiple of 1024 bytes.

    Returns:
        The tile. `t[i]` is the i-th tile of the same shape from this one on.

    Raises:
        KernelTypeError: If an extent is not such a constant, or `dtype` is bool.

    Example:
        >>> a_tile = tile.shared(np.float16, 64, 64)
        >>> b_tile = tile.shared(np.float16, 64, 64, a_tile.nbytes)
    """
    height, width = constant("rows", rows), constant("columns", columns)
    if (format := named_format(dtype)) is BOOL:
        raise refuse("a tile holds numbers, not bool")
    tile = SharedTile(Layout(format, height, width, height))
    return Plan(tile, lambda *values: address_at(values[-1]))


def _moved(tile: Value, count: Value, size: int) -> ir.Value:
    return tile.builder.add(tile.llvm, tile.builder.mul(count.cast(types.uint32), I32(size)))


@extend(operator.getitem, SharedTile)
def _stage(tile: types.Type, index: types.Type) -> Plan:
    if not isinstance(index, types.Integer):
        raise refuse("tile[i] is the i-th tile from this one on; elements come from tile.load()")
    return Plan(tile, lambda value, index: _moved(value, index, tile.layout.nbytes))


def _part(tile: SharedTile, index: types.Type, count: types.Type, axis: types.Type = 0) -> Plan:
    layout, parts, along = tile.layout, constant("count", count), constant("axis", axis)
    if along not in (0, 1) or parts < 1 or layout.shape[along] % parts:
        raise refuse(f"{tile} does not split into {parts} parts along axis {along}")
    if along == layout.is_transposed:
        part = replace(layout, rows=layout.rows // parts)
        size = part.rows * PANEL_BYTES
    else:
        part = replace(layout, columns=layout.columns // parts)
        size = part.columns // layout.panel_columns * layout.panel_rows * PANEL_BYTES
    return Plan(SharedTile(part), lambda tile, index, *_: _moved(tile, index, size))


def _address(tile: Value, row: Value, column: Value, skip: int = 0) -> ir.Value:
    """Return the swizzled address of the byte that lies `skip` bytes past an element."""
    builder, layout = tile.builder, tile.type.layout
    down, across = (
        x.cast(types.uint32) for x in ((row, column)[:: -1 if layout.is_transposed else 1])
    )
    byte = builder.add(builder.mul(across, I32(layout.format.dtype.itemsize)), I32(skip))
    panel = builder.mul(builder.udiv(byte, I32(PANEL_BYTES)), I32(layout.panel_rows))
    twist = builder.mul(builder.urem(down, I32(SWIZZLE_ROWS)), I32(WIDEST_ACCESS))
    within = builder.xor(builder.urem(byte, I32(PANEL_BYTES)), twist)
    return builder.add(
        builder.add(tile.llvm, within), builder.mul(builder.add(panel, down), I32(PANEL_BYTES))
    )


def _pointers(chunk: Chunk, tile: Value, row: Value, column: Value) -> list[ir.Value]:
    addresses = (_address(tile, row, column, i * chunk.bytes) for i in range(chunk.repeats))
    return [pointer_to(tile.builder, address, chunk.llvm) for address in addresses]


def _load(tile: SharedTile, row: types.Type, column: types.Type, lanes: types.Type) -> Plan:
    result = Vector(tile.layout.format, lane_count(lanes))
    require_power_of_two("tile.load()", result.count)
    chunk = Chunk(result.format, result.count)

    def emit(tile: Value, row: Value, column: Value, _: Value) -> Registers:
        builder = tile.builder
        chunks = [builder.load(p, align=chunk.bytes) for p in _pointers(chunk, tile, row, column)]
        return Registers(builder, result.format, result.count, chunk.scatter(builder, chunks))

    return Plan(result, emit)


def _store(tile: SharedTile, row: types.Type, column: types.Type, v: types.Type) -> Plan:
    require_format("tile.store()", v)
    require_power_of_two("tile.store()", count_of(v))
    format, chunk = tile.layout.format, Chunk(tile.layout.format, count_of(v))

    def emit(tile: Value, row: Value, column: Value, v: Value) -> None:
        chunks = chunk.gather(v.builder, convert(v.registers(), format, saturate=True).words())
        for value, pointer in zip(chunks, _pointers(chunk, tile, row, column), strict=True):
            v.builder.store(value, pointer, align=chunk.bytes)

    return Plan(types.none, emit)


def _plan_address(tile: SharedTile, row: types.Type, column: types.Type) -> Plan:
    return Plan(types.uint32, _address)


_METHODS: dict[str, Rule] = {
    "part": _part,
    "load": _load,
    "store": _store,
    "address": _plan_address,
}
_OPERATIONS = {name: Operation(rule, is_method=True) for name, rule in _METHODS.items()}


@attributes(SharedTile)
def _attribute(tile: SharedTile, name: str) -> Plan | Operation:
    layout = tile.layout
    numbers = {"rows": layout.shape[0], "columns": layout.shape[1], "nbytes": layout.nbytes}
    if name in numbers:
        number = numbers[name]
        return Plan(
            types.literal(number), lambda tile: tile.context.get_constant(types.int64, number)
        )
    if name == "T":
        flipped = replace(layout, is_transposed=not layout.is_transposed)
        return Plan(SharedTile(flipped), lambda tile: tile.llvm)
    if name not in _OPERATIONS:
        raise refuse(f"a tile has no attribute .{name}")
    return _OPERATIONS[name]
