"""Fitting an epilog into the plan of a host operation."""

import functools

from typing_ext.core.formats import FLOAT32, Format, format_of_dtype
from typing_ext.core.promotion import promote
from typing_ext.language.epilog import at_least
from typing_ext.memory.operands import Slot

from ..cache.compiled import result_format
from ..runtime.arrays import Array, checks
from ..runtime.arrays.array import Shape
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import Use
from .chain import Epilog, Step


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
    return result


def has_regular_operands(stages: tuple[Epilog, ...], shape: Shape, lanes: int) -> bool:
    """Return whether no stage writes, and each run loaded at a position is whole and aligned."""

    def is_regular(slot: Slot, array: Array) -> bool:
        uses = slot.uses - {"addressed", "near"}
        if slot.is_written or ("read" in uses and array.shape[-1:] != shape[-1:]):
            return False
        is_one_at_a_time = uses == {"along"} and array.shape != shape[-1:]
        return not uses or Use(array, 1 if is_one_at_a_time else lanes).is_regular()

    return all(is_regular(slot, array) for chain in stages for slot, array in chain._arrays())


@functools.cache
def _raised(step: Step, floor: Format) -> Step:
    return Step(step.arity, lambda *operands: at_least(step.choose(*operands), floor), step.check)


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
