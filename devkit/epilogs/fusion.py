"""Fitting an epilog into the plan of a host operation."""

from typing_ext.core.formats import Format
from typing_ext.memory.operands import Slot

from ..cache.compiled import result_format
from ..runtime.arrays import checks
from ..runtime.arrays.array import Shape
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan
from .chain import Epilog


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
