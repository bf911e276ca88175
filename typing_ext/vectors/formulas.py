"""Formulas that are written with Python's operators, and emit IR when they are called.

Unlike a device function, a formula needs no typing, and takes its caller's `fastmath`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod

import numpy as np
from llvmlite import ir

from ..codegen.fastmath import helper_function
from ..codegen.instructions import compare_floats
from ..codegen.models import members, struct_of
from ..codegen.registers import Registers, each
from ..codegen.relaxed import math_function, sine_and_cosine
from ..core.formats import BOOL, Format
from .arithmetic import compute
from .masks import select

Formula = Callable[..., "Lanes | tuple[Lanes, ...]"]


@dataclass(frozen=True, eq=False)
class Lanes:
    """Lanes of float32 or float64, or a mask. A Python number beside them takes their format."""

    registers: Registers

    @property
    def limits(self) -> "np.finfo[np.floating]":
        return self.registers.format.limits

    def like(self, other: "Lanes | float") -> Registers:
        """Return the registers of other lanes, or a number in the format of these."""
        if isinstance(other, Lanes):
            return other.registers
        own = self.registers
        return own.holding([own.format.llvm(float(other))] * own.count)

    def _apply(self, name: str, *others: "Lanes | float", is_reflected: bool = False) -> "Lanes":
        operands = [self.like(x) for x in (self, *others)]
        return Lanes(compute(name, *(reversed(operands) if is_reflected else operands)))

    def _compare(self, order: str, other: "Lanes | float") -> "Lanes":
        emit = partial(compare_floats, order)
        return Lanes(each(emit, self.registers, self.like(other), format=BOOL))

    __add__ = __radd__ = partialmethod(_apply, "add")
    __mul__ = __rmul__ = partialmethod(_apply, "mul")
    __sub__ = partialmethod(_apply, "sub")
    __rsub__ = partialmethod(_apply, "sub", is_reflected=True)
    __truediv__ = partialmethod(_apply, "div")
    __rtruediv__ = partialmethod(_apply, "div", is_reflected=True)
    __neg__ = partialmethod(_apply, "neg")
    __abs__ = partialmethod(_apply, "abs")
    __and__ = partialmethod(_apply, "and")
    __or__ = partialmethod(_apply, "or")
    __xor__ = partialmethod(_apply, "xor")
    __invert__ = partialmethod(_apply, "invert")
    __lt__ = partialmethod(_compare, "<")
    __gt__ = partialmethod(_compare, ">")
    equals = partialmethod(_compare, "==")


def fma(a: Lanes, b: Lanes | float, c: Lanes | float) -> Lanes:
    return Lanes(compute("fma", *map(a.like, (a, b, c))))


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return Lanes(compute("max", a.registers, b.registers))


def where(mask: Lanes, a: Lanes | float, b: Lanes | float) -> Lanes:
    """Choose between lanes. At least one of `a` and `b` must be more than a number."""
    model = a if isinstance(a, Lanes) else b
    assert isinstance(model, Lanes)
    return Lanes(select(mask.registers, model.like(a), model.like(b)))


def call(name: str, *operands: Lanes | float) -> Lanes:
    """Apply the function of libdevice that has this name for doubles."""
    model = next(x for x in operands if isinstance(x, Lanes))
    return Lanes(each(partial(math_function, name), *map(model.like, operands)))


copysign, hypot, atan2 = (partial(call, name) for name in ("copysign", "hypot", "atan2"))


def cos_and_sin(x: Lanes) -> tuple[Lanes, Lanes]:
    pairs = [sine_and_cosine(x.registers.builder, lane) for lane in x.registers.lanes()]
    sine, cosine = (Lanes(x.registers.holding(lanes)) for lanes in zip(*pairs, strict=True))
    return cosine, sine


def is_nan(x: Lanes) -> Lanes:
    return ~x.equals(x)


def is_infinite(x: Lanes) -> Lanes:
    return abs(x).equals(float("inf"))


def is_finite(x: Lanes) -> Lanes:
    return abs(x) < float("inf")


def on_all_lanes(formula: Formula, *operands: Registers) -> list[Registers]:
    """Write a formula in place, one operation at a time, and return its results."""
    results = formula(*map(Lanes, operands))
    return [x.registers for x in (results if isinstance(results, tuple) else [results])]


def on_each_lane(
    formula: Formula, formats: Sequence[Format], *operands: Registers
) -> list[Registers]:
    """Call a formula on each lane, and return its results, which have these formats.

    The formula is written once in a module, under its own name, which keeps the IR short.
    """
    first, given = operands[0], operands[0].format

    def body(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        results = on_all_lanes(formula, *(Registers(builder, given, 1, [x]) for x in values))
        return struct_of(builder, [result.lanes()[0] for result in results])

    name = f"{formula.__module__.rpartition('.')[2]}_{formula.__name__}_{given.ptx}"
    struct = ir.LiteralStructType([format.llvm for format in formats])
    rows = [
        members(first.builder, helper_function(first.builder, name, struct, lane, body))
        for lane in zip(*(x.lanes() for x in operands), strict=True)
    ]
    return [first.holding([row[i] for row in rows], format) for i, format in enumerate(formats)]
