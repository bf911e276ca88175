"""Grouped products: checking the ends, and narrowing a kernel's arguments to one group."""

import functools

import numpy as np
from llvmlite import ir

from typing_ext.codegen.define import DeviceFunction, Plan, Value, device_function, inlined
from typing_ext.codegen.models import struct_of
from typing_ext.codegen.softfloat import I8, I64
from typing_ext.compat import cgutils, types
from typing_ext.core.errors import DTypeError
from typing_ext.language.epilog import EpilogType
from typing_ext.memory.operands import OperandArray
from typing_ext.memory.position import as_tuple

from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.arrays.array import Shape
from .operands import Factor, operand

MOST_ROWS = 2**31 - 1024


def check_shapes(ends: Array, a: Shape, b: Shape) -> None:
    if ends.dtype.kind not in "iu":
        raise DTypeError(f"groups must hold integers, not {ends.dtype}")
    if (len(a), len(b)) != (2, 3):
        raise ValueError(f"with groups, a is (M, K) and b is (E, K, N), not {a} and {b}")
    if ends.shape != b[:1]:
        raise ValueError(f"groups has shape {ends.shape}, and b has {b[0]} matrices")
    if a[0] > MOST_ROWS:
        raise ValueError(f"with groups, a has at most {MOST_ROWS} rows, not {a[0]}")


def check_ends_on_the_host(groups: ArrayLike, a: Factor) -> None:
    """Refuse ends that decrease or pass the rows. Those on a GPU are never read."""
    ends = arrays.require("groups", groups)
    if ends.device is not None or ends.dtype.kind not in "iu" or len(ends.shape) != 1:
        return
    values, (rows, *_) = ends.as_numpy(), operand("a", a)[1]
    if wrong := np.flatnonzero(values < np.r_[values[:1] * 0, values[:-1]])[:1].tolist():
        raise ValueError(
            f"groups holds the end of each group, so it cannot decrease or be negative, and "
            f"groups[{wrong[0]}] is {values[wrong[0]]}"
        )
    if len(values) and values[-1] > rows:
        raise ValueError(f"groups ends at row {values[-1]}, and a has only {rows} rows")


def _with_rows(value: Value, rows: ir.Value) -> ir.Value:
    builder, kind = value.builder, value.type
    if isinstance(kind, types.Array) and kind.ndim == 2:
        fields = value.context.make_array(kind)(value.context, builder, value.llvm)
        fields.shape = builder.insert_value(fields.shape, rows, 0)
        return fields._getvalue()
    if isinstance(kind, types.UniTuple):  # This is an MX array's shape.
        return builder.insert_value(value.llvm, rows, 0)
    if isinstance(kind, types.BaseTuple):
        return struct_of(builder, [_with_rows(part, rows) for part in value.items()])
    return value.llvm


@device_function
def _up_to_end(piece: types.BaseTuple, out: types.Type) -> Plan:
    """Return a result of any kind, cut off at the last row of the piece's group."""
    return Plan(out, lambda piece, out: _with_rows(out, piece.items()[-1].cast(types.int64)))


@device_function
def _whole(piece: types.BaseTuple, given: types.Type) -> Plan:
    return Plan(given, lambda piece, given: given.llvm)


def _matrix_of(array: Value, kind: types.Type, number: ir.Value) -> ir.Value:
    if kind == array.type:
        return array.llvm
    context, builder = array.context, array.builder
    # As operands, these would count as read at any place, in every later use of their stages.
    whole_type, kind = (types.Array(t.dtype, t.ndim, "A") for t in (array.type, kind))
    whole = context.make_array(whole_type)(context, builder, array.llvm)
    (count, *shape), (step, *strides) = (
        cgutils.unpack_tuple(builder, n, 3) for n in (whole.shape, whole.strides)
    )
    number = builder.select(builder.icmp_signed("==", count, I64(1)), I64(0), number)
    start = builder.gep(builder.bitcast(whole.data, I8.as_pointer()), [builder.mul(number, step)])
    matrix = context.make_array(kind)(context, builder)
    data = builder.bitcast(start, whole.data.type)
    context.populate_array(
        matrix, data=data, shape=shape, strides=strides, itemsize=whole.itemsize, meminfo=None
    )
    return matrix._getvalue()


def _chain_for_a_group(chain: EpilogType) -> EpilogType:
    """Only `c` and the scales can reach a built-in stage with three axes."""
    owners = (stage for stage in chain.stages for _ in stage.slots)
    operands = (
        OperandArray(t.dtype, 2, t.slot, t.fit)
        if stage.is_builtin and isinstance(t, OperandArray) and t.ndim == 3
        else t
        for stage, t in zip(owners, chain, strict=True)
    )
    return EpilogType(chain.stages, tuple(operands))


@device_function
def _of_group(stages: types.BaseTuple, group: types.Integer) -> Plan:
    """Return the chains with the group's own matrix of each array that has one for each group."""
    result = types.BaseTuple.from_types(list(map(_chain_for_a_group, stages)))

    def emit(stages: Value, group: Value) -> ir.Value:
        builder, number = stages.builder, group.cast(types.int64)
        chains = [
            struct_of(
                builder,
                [_matrix_of(*pair, number) for pair in zip(chain.items(), kind, strict=True)],
            )
            for chain, kind in zip(stages.items(), result, strict=True)
        ]
        return stages.context.make_tuple(builder, result, chains)

    return Plan(result, emit)


@functools.cache
def narrowers(is_grouped: bool) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Return functions of a piece: the index whose batch is b's, and its `out` and `stages`."""
    if not is_grouped:
        return inlined(lambda piece: piece.corner), _whole, _whole
    return (
        inlined(lambda piece: as_tuple(piece.group) + piece.corner),
        _up_to_end,
        inlined(lambda piece, stages: _of_group(stages, piece.group)),
    )
