"""`load` and `store`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function, plan_call
from ..codegen.registers import Registers
from ..codegen.softfloat import I64
from ..compat import types
from ..core import signatures
from ..core.errors import KernelShapeError, refuse
from ..core.formats import BOOL, UINT8, Format
from ..core.signatures import called_as
from ..core.types import (
    Vector,
    common_count,
    constant,
    count_of,
    describe,
    lane_count,
    option,
    require_format,
)
from ..vectors.convert import convert
from ..vectors.masks import select
from .boundaries import MODES
from .bundle import Bundle
from .moved import Moved
from .neighbours import load_moved, load_padded
from .operands import OperandArray, fit_of, note_use
from .places import check_mask, element_format, index_vectors, mask_lanes, run_at, scattered_runs
from .position import Position, coordinates, row_length
from .regular import with_fit
from .transfer import Run, branch


def to_memory(value: Value, format: Format, count: int) -> Registers:
    stored = convert(value.registers(), format, saturate=True)
    return convert(stored, UINT8 if format is BOOL else format).repeated(count)


def _run_for(
    array: Value,
    index: Value,
    place: list[ir.Value],
    count: int,
    broadcasts: bool = False,
    mask: Sequence[ir.Value] = (),
) -> Run:
    """Do as `run_at` does. At a position, an operand has its fit and reports no access."""
    if not (isinstance(array.type, OperandArray) and isinstance(index.type, Position)):
        return run_at(array, place, count, broadcasts, mask)
    run = run_at(with_fit(array, array.type.fit), place, count, broadcasts, mask)
    return replace(run, is_invariant=run.is_regular)


def _load_splat(run: Run, fill: Registers) -> Registers:
    return replace(run, count=1).load(fill.first(1)).repeated(fill.count)


def _load_at_position(array: Value, at: Value, fill: Registers, mask: list[ir.Value]) -> Registers:
    run = _run_for(array, at, coordinates(at), fill.count, broadcasts=True)
    if fit_of(array.type) != "any":
        loaded = run.load(fill)
    else:
        words = branch(
            run.builder,
            run.builder.icmp_signed("!=", run.length, I64(1)),
            lambda: run.load(fill).words(),
            lambda: _load_splat(replace(run, column=I64(0)), fill).words(),
        )
        loaded = fill.holding(words)
    return select(fill.holding(mask, BOOL), loaded, fill) if mask else loaded


def mode_of(mode: types.Type) -> signatures.Mode:
    if mode == types.none:
        return "constant"
    if not isinstance(mode, (types.StringLiteral, types.UnicodeType)):
        raise refuse(f"mode must be a string, such as 'edge', not {describe(mode)}")
    return cast(signatures.Mode, option("mode", mode, MODES))


def _loaded_type(format: Format, index: types.Type, lanes: types.Type) -> Vector:
    if isinstance(index, (Position, Moved)):
        where, result = "a position", Vector(format.widened, index.count)
    elif vectors := index_vectors("load()", index):
        where, result = "a vector of indices", Vector(format, vectors[0].count)
    elif lanes == types.none:
        raise refuse("load() at an index needs a number of lanes, as in load(x, i, 4)")
    else:
        return Vector(format, lane_count(lanes))
    if lanes != types.none and lane_count(lanes) != result.count:
        raise refuse(f"load() at {where} reads its {result.count} lanes; leave the count out")
    return result


def _require_plain_run(what: str, array: Bundle, index: types.Type) -> None:
    if isinstance(index, Moved) or index_vectors(what, index):
        raise refuse(f"{what} an {array} takes consecutive lanes at an index or a position")


def _load_bundle(array: Bundle, index: types.Type, lanes: types.Type, mask: types.Type) -> Plan:
    _require_plain_run("load() from", array, index)
    call = plan_call(array.loader, array, index, lanes)
    check_mask("load()", mask, count := count_of(call.result))

    def emit(*values: Value) -> ir.Value | Registers:
        loaded = values[0].beside(call.result, call.emit(*values[:3]))
        if not (chosen := mask_lanes(values[-1], count)):
            return loaded.llvm
        v = loaded.registers()
        return select(v.holding(chosen, BOOL), v, Registers.zeros(v.builder, v.format, v.count))

    return Plan(call.result, emit)


@called_as(signatures.load)
@device_function
def load(
    array: types.Type,
    index: types.Type,
    lanes: types.Type = None,
    fill: types.Type = 0,
    mode: types.Type = None,
    mask: types.Type = None,
) -> Plan:
    """Read consecutive elements along the last axis, or gather elements, as a vector.

    Args:
        array: A global, shared or local array, or an MX array.
        index: An integer, or a tuple with one for each axis. Any of them may be a vector of
            integers, to gather. In an epilog stage it may be `at` or `at.offset(rows, columns)`.
        lanes: The constant number of elements. A position or a vector of indices has its own.
        fill: What lanes outside the array read.
        mode: "edge", "wrap", "reflect" or "symmetric" makes them read what `np.pad` would put
            there, on every axis.
        mask: A comparison's result, or one bool. Lanes where it is false read `fill`.

    Raises:
        KernelTypeError: The index does not fit the array, lane counts differ, or the mode is
            unknown.

    Example:
        left = dk.load(x, (row, column - 1), 4, mode="wrap")
    """
    boundary = mode_of(mode)
    if isinstance(array, Bundle):
        if fill != types.literal(0) or boundary != "constant":
            raise refuse(f"load() from an {array} takes no fill and no mode")
        return _load_bundle(array, index, lanes, mask)
    format = element_format("load()", array, index)
    require_format("fill", fill)
    result = _loaded_type(format, index, lanes)
    common_count("load() with fill", result, fill)
    check_mask("load()", mask, result.count)
    is_near = isinstance(index, Moved) or (isinstance(index, Position) and boundary != "constant")
    if is_near or isinstance(index, Position):
        note_use(array, "read")
    if is_near:
        note_use(array, "near")

    def emit(
        array: Value, index: Value, _: Value, fill: Value, __: Value, mask: Value
    ) -> Registers:
        filler, chosen = to_memory(fill, format, result.count), mask_lanes(mask, result.count)
        if is_near:
            loaded = load_moved(array, index, filler, boundary, chosen)
        elif isinstance(index.type, Position):
            loaded = _load_at_position(array, index, filler, chosen)
        elif index_vectors("", index.type):
            pairs = zip(scattered_runs(array, index, mask, boundary), filler.lanes(), strict=True)
            loaded = filler.holding([run.load_lane(0, x) for run, x in pairs])
        elif mode != types.none:
            loaded = load_padded(array, coordinates(index), filler, boundary, chosen)
        else:
            loaded = run_at(array, coordinates(index), result.count, mask=chosen).load(filler)
        return convert(loaded, result.format)

    return Plan(result, emit)


@device_function
def load_along(array: types.Type, at: Position, axis: types.Type) -> Plan:
    """Read the elements of a 1-D array that match the lanes at `at`, if it lies along `axis`."""
    if isinstance(array, Bundle):
        call = plan_call(load, array, at)
        return Plan(call.result, lambda array, at, _: call.emit(array, at))
    format, along = element_format("load()", array, at), constant("axis", axis)
    if not -at.rank <= along < at.rank:
        raise refuse(f"axis {along} does not exist in a {at.rank}-D result", KernelShapeError)

    note_use(array, "along")

    def emit(array: Value, at: Value, _: Value) -> Registers:
        run = _run_for(array, at, [coordinates(at)[along]], at.type.count)
        zeros = Registers.zeros(run.builder, run.format, run.count)
        is_last = along % at.type.rank == at.type.rank - 1
        loaded = run.load(zeros) if is_last else _load_splat(run, zeros)
        return convert(convert(loaded, format), format.widened)

    return Plan(Vector(format.widened, at.count), emit)


@called_as(signatures.store)
@device_function
def store(array: types.Type, index: types.Type, v: types.Type, mask: types.Type = None) -> Plan:
    """Write the lanes of `v` along the last axis, or scatter them. Those outside are dropped.

    Values round to nearest even, and saturate into FP8 and integers.

    Args:
        array: A global, shared or local array, or an MX array.
        index: As for `load`, but not a moved position. Of lanes with one place, the last stays.
        v: A vector or a scalar. A scalar goes to every lane of a position, index or mask.
        mask: A comparison's result, or one bool. Lanes where it is false are not written.

    Raises:
        KernelTypeError: The index does not fit the array, or lane counts differ.

    Example:
        dk.store(out, (row, column), v, mask=v > 0)
    """
    if isinstance(array, Bundle):
        _require_plain_run("store() into", array, index)
        if mask != types.none:
            raise refuse(f"store() into an {array} takes no mask, since lanes share a scale")
        call = plan_call(array.storer, array, index, v)
        return Plan(call.result, lambda *values: call.emit(*values[:3]))
    format = element_format("store()", array, index)
    require_format("store()", v)
    if not array.mutable:
        raise refuse("store() cannot write to a read-only array")
    if isinstance(index, Moved):
        raise refuse(
            "store() takes no moved position, since neighbours write there; use its .index"
        )
    if isinstance(index, Position):
        count = common_count("store() at a position", Vector(format, index.count), v)
    elif vectors := index_vectors("store()", index):
        count = common_count("store() at a vector of indices", *vectors, v)
    else:
        count = count_of(v if isinstance(v, Vector) else mask)
    check_mask("store()", mask, count)
    note_use(array, "written" if isinstance(index, Position) else "assigned")

    def emit(array: Value, index: Value, v: Value, mask: Value) -> None:
        if index_vectors("", index.type):
            lanes = to_memory(v, format, count).lanes()
            for run, lane in zip(scattered_runs(array, index, mask), lanes, strict=True):
                run.store_lane(0, lane)
            return
        chosen = mask_lanes(mask, count)
        run = _run_for(array, index, coordinates(index), count, mask=chosen)
        if isinstance(index.type, Position):
            limit = row_length(index)
            is_shorter = run.builder.icmp_unsigned("<", limit, run.length)
            run = replace(run, length=run.builder.select(is_shorter, limit, run.length))
        run.store(to_memory(v, format, count))

    return Plan(types.none, emit)
