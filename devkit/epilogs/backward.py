"""`backward`, the stage that takes a gradient back through an epilog, and `with_derivative`."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from typing_ext.codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    inlined,
    plan_call,
)
from typing_ext.codegen.registers import Registers
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import FLOAT32, FLOAT64
from typing_ext.core.types import Vector
from typing_ext.language.epilog import EpilogType, Stage, plan_chain
from typing_ext.language.totals import reductions_of
from typing_ext.memory.access import load, store
from typing_ext.memory.atomics import atomic_add
from typing_ext.memory.operands import OperandArray, Slot
from typing_ext.memory.position import Position
from typing_ext.vectors.convert import convert
from typing_ext.vectors.duals import Dual, chained, primal_type

from ..runtime import arrays
from ..runtime.arrays import ArrayLike
from ..runtime.arrays.array import Shape
from ..runtime.arrays.tensors import is_tracing
from .chain import Deferred, Epilog, EpilogLike, Operand, Step, require_epilog
from .reductions import reduce_into

# How an operand's gradient is collected: lane for lane, summed along rows, down columns or over
# all, as that of an array's one element, or at the flat places of the elements that were read.
Collection = Literal["stored", "rows", "columns", "all", "whole", "elements"]
_DEPOSITS: dict[Collection, DeviceFunction] = {
    "stored": store,
    "rows": inlined(lambda array, at, v: reduce_into(array, at, v, "sum", -1)),
    "columns": inlined(lambda array, at, v: reduce_into(array, at, v, "sum", -2)),
    "all": inlined(lambda array, at, v: reduce_into(array, at, v)),
    "elements": inlined(lambda array, place, v: atomic_add(array, place, v)),
}
_DEPOSITS["whole"] = _DEPOSITS["all"]
_TRACED = "whole", "elements"


class Wanted(NamedTuple):
    """The gradient of the chain's operand at `place`. It goes to an array, as `collection` says.

    For the last two collections, an array of the operand's flat places follows that one.
    """

    place: int
    collection: Collection


def is_output(slot: Slot) -> bool:
    """Return whether a compiled stage writes the array in this slot."""
    return slot.is_written or bool(reductions_of(slot))


@functools.cache
def _load_rules() -> None:
    from typing_ext.codegen.define import DIVERSIONS
    from typing_ext.derivatives import functions, operands

    from .. import approx, rounding

    functions.divert_ours(
        {n: getattr(approx, n) for n in approx.__all__} | {"convert": rounding.convert}
    )
    DIVERSIONS[reduce_into] = operands.skipped_write


def _muted(
    stages: tuple[Stage, ...], operands: list[types.Type], x: Vector, at: Position
) -> list[bool]:
    """Compile the stages as the forward pass does, and return which operands they write."""
    slots = [slot for stage in stages for slot in stage.slots]
    own = [
        OperandArray(t.dtype, t.ndim, slot) if isinstance(t, OperandArray) else t
        for t, slot in zip(operands, slots, strict=True)
    ]
    if not all(stage.is_builtin for stage in stages):
        plan_chain(EpilogType(stages, tuple(own)), x, at)
    return [isinstance(t, OperandArray) and is_output(t.slot) for t in own]


def _plan(
    stages: tuple[Stage, ...],
    wanted: tuple[Wanted, ...],
    g: Vector,
    at: Position,
    x: types.Type,
    *rest: types.Type,
) -> Plan:
    from typing_ext.derivatives.passes import Derivative, Point

    count, read = sum(len(stage.slots) for stage in stages), plan_call(load, x, at)
    if g.format.part or read.result.format.part:
        raise refuse("backward() takes real values, not complex ones")
    is_double = FLOAT64 in (g.format, read.result.format, at.floor)
    lanes, operands = Vector(FLOAT64 if is_double else FLOAT32, g.count), list(rest[:count])
    own = lanes if at.floor or not read.result.format.is_float else read.result
    derivative = Derivative(stages, operands, _muted(stages, operands, own, at), own, at)
    of_the_value, others, spare = derivative.of_the_value(), [], iter(range(count, len(rest)))
    for place, collection in wanted:
        target, is_traced = next(spare), collection in _TRACED
        places = next(spare) if is_traced else target
        of_array = derivative.of_an_array(place, collection if is_traced else "lanes", rest[places])  # type: ignore[arg-type]
        index, v = (types.int64, lanes.lane_type) if collection == "elements" else (at, lanes)
        call = plan_call(_DEPOSITS[collection], rest[target], index, v)
        others.append((of_array, target, places, call, v))

    def emit(g: Value, at: Value, x: Value, *rest: Value) -> Registers:
        value = x.beside(read.result, read.emit(x, at)).registers()
        point = Point(
            convert(g.registers(), lanes.format),
            x.beside(own, convert(value, own.format)),
            at,
            rest[:count],
        )
        gradient, deposits = of_the_value(point), []
        for of_array, target, places, call, v in others:
            deposit = functools.partial(_deposit, call, rest[target], v)
            if found := of_array(point, rest[places], deposit):
                deposits.append(functools.partial(deposit, at, found))
        for last in deposits:  # A gradient may take the place of an array that the passes read.
            last()
        return gradient

    return Plan(lanes, emit)


def _deposit(call: Plan, array: Value, kind: types.Type, index: Value, v: Registers) -> None:
    call.emit(array, index, array.beside(kind, v))


@functools.cache
def _stage(stages: tuple[Stage, ...], wanted: tuple[Wanted, ...]) -> Stage:
    slots = [Slot(slot.stage, slot.name) for stage in stages for slot in stage.slots]
    for place, collection in wanted:
        name = slots[place].name
        names = [f"{name}.grad"] + [f"{name}.places"] * (collection in _TRACED)
        slots += [Slot("backward", name) for name in names]
    return Stage(
        f"backward({' | '.join(stage.name for stage in stages)})",
        functools.partial(_plan, stages, wanted),
        (Slot("backward", "x"), *slots),
        is_builtin=all(stage.is_builtin for stage in stages),
    )


@functools.lru_cache(maxsize=1024)
def _step(steps: tuple[Step, ...], wanted: tuple[Wanted, ...]) -> Step:
    count = sum(step.arity for step in steps)
    extra = sum(1 + (collection in _TRACED) for _, collection in wanted)

    def bound(operands: tuple[Operand, ...]) -> Iterator[tuple[Step, tuple[Operand, ...]]]:
        return Epilog(steps, *operands[:count])._bound_steps()

    def choose(x: ArrayLike, *operands: Operand) -> Stage:
        return _stage(tuple(step.choose(*own) for step, own in bound(operands)), wanted)

    def check(shape: Shape, x: ArrayLike, *operands: Operand) -> None:
        for step, own in bound(operands):
            if step.check:
                step.check(shape, *own)

    return Step(1 + count + extra, choose, check, (-1, *Epilog(steps)._axes, *[-1] * extra))


def without_observers(epilog: Epilog) -> Epilog:
    """Return the chain without its side outputs, which have no part in a derivative."""
    kept = [pair for pair in epilog._bound_steps() if pair[0].choose(*pair[1]).effect != "observes"]
    return Epilog(tuple(step for step, _ in kept), *(x for _, own in kept for x in own))


def with_gradients(
    epilog: Epilog, x: ArrayLike, wanted: tuple[Wanted, ...] = (), *targets: ArrayLike
) -> Epilog:
    """Return `backward` for a chain with no observers, which also collects operands' gradients."""
    _load_rules()
    return Epilog((_step(epilog._steps, wanted),), x, *epilog._parts[1:], *targets)


def backward(epilog: EpilogLike, x: ArrayLike) -> Epilog:
    """Return the stage that multiplies a gradient by the slope of an epilog.

    The slope is derived from the stages' own code, with its loops, branches and calls. Their side
    outputs are not written again, and dropout draws the same mask.

    Args:
        epilog: The stages of the forward pass.
        x: The input that they had, as an array that broadcasts to the result's shape.

    Raises:
        TypeError: `x` is no array. A call raises `KernelTypeError` if a stage does something that
            has no derivative, such as inline PTX that `with_derivative` has not described.

    Example:
        dx = dk.apply(dy, dk.backward(dk.bias(b) | dk.gelu, x))
    """
    chain = require_epilog("epilog", epilog)
    if is_tracing():
        return Deferred(backward, chain, x)
    arrays.outline("x", x)
    return with_gradients(without_observers(chain), x)


def with_derivative(function: DeviceFunction, *slopes: DeviceFunction | None) -> DeviceFunction:
    """Return a device function that computes `function`, and whose derivative you give.

    Args:
        function: A device function that treats each lane alone, such as one that `ptx` made.
        slopes: For each of up to four arguments, a Python function of them all that returns the
            partial derivative, or None if that is 0. It gets vectors, even for scalars.

    Raises:
        TypeError: An argument is no function.

    Example:
        rounded = dk.with_derivative(dk.round, lambda x: 1)  # The straight-through estimator.
    """
    if not all(map(callable, [function, *filter(None, slopes)])) or not slopes:
        raise TypeError("with_derivative takes a function, then a slope or None for each argument")
    given = [s and inlined(getattr(s, "py_func", s)) for s in slopes]
    partials = [slope and _times_slope(slope, len(slopes)) for slope in given]

    def with_derivative(*arguments: types.Type) -> Plan:
        if len(arguments) != len(slopes):
            raise refuse(
                f"this function has {len(slopes)} slopes, and got {len(arguments)} arguments"
            )
        plan = plan_call(function, *map(primal_type, arguments))
        has_duals = any(isinstance(t, Dual) for t in arguments)
        return chained(plan, arguments, partials) if has_duals else plan

    return device_function(with_derivative)


def _times_slope(slope: DeviceFunction, count: int) -> DeviceFunction:
    """Numba cannot call a function of `*arguments` from a rule, so each count has its own."""
    forms: list[DeviceFunction] = [
        lambda t, y, a: t * slope(a),
        lambda t, y, a, b: t * slope(a, b),
        lambda t, y, a, b, c: t * slope(a, b, c),
        lambda t, y, a, b, c, d: t * slope(a, b, c, d),
    ]
    if count > len(forms):
        raise TypeError(f"with_derivative takes functions of up to {len(forms)} arguments")
    return forms[count - 1]
