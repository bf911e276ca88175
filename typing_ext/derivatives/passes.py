"""A chain's backward pass, from forward passes in which one input at a time varies.

While lanes stay apart, one pass gives the slope of every lane. Where a stage mixes them, or reads
an array at other places than its own, each lane or element takes a pass. The compiler merges what
the passes have in common.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from llvmlite import ir

from ..codegen.define import Value
from ..codegen.models import struct_of
from ..codegen.registers import Registers
from ..codegen.softfloat import I64
from ..compat import NumbaError, cgutils, types
from ..core.errors import KernelTypeError, refuse
from ..core.formats import BOOL, Format
from ..core.types import Vector
from ..language.epilog import EpilogType, Stage, plan_chain
from ..memory.position import Position, inside
from ..vectors.arithmetic import compute
from ..vectors.convert import convert
from ..vectors.duals import Dual, make_dual, tangent_of
from ..vectors.lanes import fold, is_lane
from ..vectors.masks import select
from .operands import ANY_READ, Muted, Varied, new_tally, wrapped

# An array varies lane by lane at the position, as its one element, or element by element.
Variation = Literal["lanes", "whole", "elements"]
Deposit = Callable[[Value, Registers], None]


class Point(NamedTuple):
    """Where a chain is differentiated, with the gradient `g` of its result."""

    g: Registers
    x: Value
    at: Value
    operands: Sequence[Value]


class Derivative:
    """Plans the passes through the `stages`, whose `muted` operands are those that they write."""

    def __init__(
        self,
        stages: tuple[Stage, ...],
        operands: Sequence[types.Type],
        muted: Sequence[bool],
        x: Vector,
        at: Position,
    ) -> None:
        self._stages, self._x, self._at = stages, x, at
        self._operands = [Muted(t) if m else t for t, m in zip(operands, muted, strict=True)]

    def _plan(
        self, x: types.Type, varied: dict[int, Varied]
    ) -> tuple[Callable[..., Registers], bool]:
        """Return `run(point, x, *parts)` for g times the result's tangent, and if lanes mix."""
        kinds = [varied.get(place, kind) for place, kind in enumerate(self._operands)]
        chain = EpilogType(self._stages, tuple(kinds))
        try:
            plan = plan_chain(chain, x, self._at)
        except (KernelTypeError, NumbaError) as error:
            raise refuse(f"{chain} cannot be differentiated: {_reason(error)}") from None

        def run(point: Point, x: Value, *parts: ir.Value) -> Registers:
            operands = (
                wrapped(kind, v, *parts[: len(kind.parts) - 1]) if kind != v.type else v
                for kind, v in zip(kinds, point.operands, strict=True)
            )
            epilog = x.beside(chain, struct_of(x.builder, [v.llvm for v in operands]))
            return compute(
                "mul", point.g, convert(tangent_of(plan.emit(epilog, x, point.at)), point.g.format)
            )

        return run, getattr(plan.result, "is_mixed", False)

    def _by_lanes(
        self, point: Point, is_mixed: bool, run: Callable[[Registers], Registers]
    ) -> Registers:
        """Return the gradient of a vector whose tangent `run` takes."""
        builder, format, count = point.x.builder, point.g.format, self._x.count
        if not is_mixed:
            return run(_filled(builder, self._x.format, count, 1))
        kind = Vector(format, count)
        slot = cgutils.alloca_once_value(
            builder, point.x.beside(kind, _filled(builder, format, count, 0)).llvm
        )
        with cgutils.for_range(builder, I64(count)) as loop:
            mask = point.g.holding(is_lane(point.x.beside(types.int64, loop.index), count), BOOL)
            total = _total(point, run(convert(mask, self._x.format))).repeated(count)
            before = point.x.beside(kind, builder.load(slot)).registers()
            builder.store(point.x.beside(kind, select(mask, total, before)).llvm, slot)
        return point.x.beside(kind, builder.load(slot)).registers()

    def of_the_value(self) -> Callable[[Point], Registers]:
        """Return the function that emits the gradient of the chain's input."""
        dual = Dual(self._x)
        run, is_mixed = self._plan(dual, {})
        return lambda point: self._by_lanes(
            point, is_mixed, lambda seed: run(point, make_dual(dual, point.x, seed))
        )

    def of_an_array(
        self, place: int, variation: Variation, places: types.Type
    ) -> Callable[[Point, Value, Deposit], Registers | None]:
        """Return `emit(point, places, deposit)` for an operand's gradient.

        It returns that of each lane, or calls `deposit(place, gradient)` for each element.
        """
        guide = self._x if variation == "lanes" else places
        run, is_mixed = self._plan(self._x, {place: Varied(self._operands[place], guide)})

        def emit(point: Point, places: Value, deposit: Deposit) -> Registers | None:
            builder, x = point.x.builder, point.x
            if variation != "elements":
                tally = new_tally(x, I64(ANY_READ))[0]

                def seeded(seed: Registers) -> Registers:
                    return run(point, x, x.beside(guide, seed).llvm, tally)

                is_whole = variation == "whole"
                found = (
                    run(point, x, places.llvm, tally)
                    if is_whole
                    else self._by_lanes(point, is_mixed, seeded)
                )
                return found
            count = new_tally(x, I64(ANY_READ))[0]
            run(point, x, places.llvm, count)
            with cgutils.for_range(builder, builder.load(count)) as loop:
                tally = new_tally(x, loop.index)
                total = _total(point, run(point, x, places.llvm, tally[0]))
                deposit(x.beside(types.int64, builder.load(tally[2])), total)
            return None

        return emit


def _filled(builder: ir.IRBuilder, format: Format, count: int, number: int) -> Registers:
    return Registers(builder, format, count, [format.llvm(number)] * count)


def _total(point: Point, v: Registers) -> Registers:
    """Return the sum of the lanes that lie inside the result."""
    return fold("add", select(inside(point.at), v, Registers.zeros(v.builder, v.format, v.count)))


def _reason(error: Exception) -> str:
    """Return the innermost cause in an error, which Numba wraps in many lines."""
    lines = [line.strip() for line in str(error).splitlines()]
    calls = [line.removeprefix(">>> ") for line in lines if line.startswith(">>>")]
    if isinstance(error, KernelTypeError) or not calls:
        return next((line for line in lines if line and not line.startswith("Failed in")), "")
    return f"{calls[-1]} has no rule; devkit.with_derivative gives a function one"
