"""Fitting an epilog into the plan of a host operation."""

import functools
from dataclasses import dataclass

from typing_ext.compat import types
from typing_ext.core.formats import FLOAT32, Format, format_of_dtype
from typing_ext.core.promotion import promote
from typing_ext.language.epilog import EpilogType, at_least
from typing_ext.language.totals import reductions_of
from typing_ext.memory.operands import OperandArray, Slot
from typing_ext.memory.regular import Fit

from ..cache.compiled import result_format
from ..runtime.arrays import Array, checks, require
from ..runtime.arrays.array import Shape
from ..runtime.arrays.trees import Composite
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use
from .chain import Epilog, Step
from .reductions import shape_of_totals

AT_POSITION = {"read", "along", "written"}


def _role(slot: Slot) -> Role:
    if slot.is_written:
        return Role.SCATTER if "assigned" in slot.uses else Role.SIDE_OUTPUT
    return Role.LOOKUP if "addressed" in slot.uses else Role.INPUT


def declare_epilog(
    plan: LaunchPlan, epilog: Epilog, format: Format, lanes: int, shape: Shape
) -> Format:
    """Declare the operands of an epilog that gets such values, and return its result's format."""
    shape = shape or (1,)
    for step, operands in epilog._bound_steps():
        if step.check:
            step.check(shape, *operands)
    result = result_format(epilog._numba_type_, format, lanes, len(shape))
    for slot, array in epilog._arrays():
        plan.declare(str(slot), array, _role(slot))
        if "read" in slot.uses and not checks.broadcasts(array.shape, shape):
            raise ValueError(f"{slot} has shape {array.shape}, which does not broadcast to {shape}")
        if "written" in slot.uses:
            checks.require_output(str(slot), array, shape)
        for reduction in reductions_of(slot):
            if array.shape != (expected := shape_of_totals(shape, reduction.axis)):
                raise ValueError(
                    f"{slot} has shape {array.shape}; a result of shape {shape} needs {expected}"
                )
    return result


def is_builtin(epilog: Epilog) -> bool:
    return all(stage.is_builtin or stage.is_pointwise for stage in epilog._numba_type_.stages)


def takes_lanes(epilog: Epilog, x: Array, lanes: int) -> bool:
    """Return whether the stages compile for so many lanes, as a user's might not."""
    if is_builtin(epilog):
        return True
    try:
        result_format(epilog._numba_type_, format_of_dtype(x.dtype), lanes, len(x.shape) or 1)
    except Exception:  # Numba has several families of errors, and overloads raise their own.
        return False
    return True


@dataclass(frozen=True)
class Fitted(Composite):
    """An epilog as one kernel takes it, whose type says what the host knows of its operands."""

    numba_type: EpilogType
    operands: tuple[object, ...]

    @property
    def _numba_type_(self) -> EpilogType:
        return self.numba_type

    def _members(self) -> tuple[object, ...]:
        return self.operands

    @property
    def is_regular(self) -> bool:
        """Say if no stage writes, and each run loaded at a position is whole and aligned."""
        return all(
            t.fit == "regular" or not (t.slot.is_written or t.slot.uses & AT_POSITION)
            for t in self.numba_type
            if isinstance(t, OperandArray)
        )


def fitted(epilog: Epilog, shape: Shape, lanes: int) -> Fitted:
    """Return the epilog for a kernel that gives it runs of `lanes`, starting inside `shape`."""
    chain, operands = epilog._numba_type_, epilog._parts[1:]
    # A side output may be the same view as an operand that another stage reads.
    is_constant = not any("written" in slot.uses for slot, _ in epilog._arrays())

    def fit_of(slot: Slot, array: Array) -> Fit:
        uses, spans_rows = slot.uses & AT_POSITION, array.shape[-1:] == shape[-1:]
        if not uses or (uses != {"along"} and not spans_rows):
            return "any"
        use = Use(array, lanes if spans_rows else 1)
        if is_constant and not slot.is_written and use.is_regular():
            return "regular"
        return "ragged" if use.is_ragged() else "any"

    def typed(t: types.Type, operand: object) -> types.Type:
        if not isinstance(t, OperandArray):
            return t
        fit = fit_of(t.slot, require("", operand))
        return OperandArray(t.dtype, t.ndim, t.slot, fit)

    return Fitted(EpilogType(chain.stages, tuple(map(typed, chain, operands))), operands)


@functools.cache
def _raised(step: Step, floor: Format) -> Step:
    return Step(
        step.arity, lambda *given: at_least(step.choose(*given), floor), step.check, step.axes
    )


def widened(epilog: Epilog, computed: Format, out: object) -> Epilog:
    """Return the epilog with its last built-in stages computing as wide as the result `out`.

    `computed` is what `declare_epilog` returned. Any `out` but an array stands for a quantised
    result, which is made from float32. Stages up to the last of the user's stay as they are,
    because that one must get the type that it would get in any other call.
    """
    floor = format_of_dtype(out.dtype).real.widened if isinstance(out, Array) else FLOAT32
    if computed.real.is_float:  # Integers must not wrap on their way into floats.
        floor = promote(floor, FLOAT32)
    stages, steps = epilog._numba_type_.stages, epilog._steps
    kept = max((i + 1 for i, stage in enumerate(stages) if not stage.is_builtin), default=0)
    raised = (_raised(step, floor) for step in steps[kept:])
    return Epilog((*steps[:kept], *raised), *epilog._parts[1:])
