"""The types of the values that are bound to an epilog stage, and how a stage uses its arrays."""

import itertools
import operator
from typing import Literal

from llvmlite import ir

from ..codegen.define import extend
from ..compat import BaseContext, lowering_registry, models, register_model, types
from ..compat.extensions import when_an_atomic_is_typed
from .regular import Fit

serial_numbers = itertools.count()  # These keep the names of compiled functions apart.

# "read" and "written" mean at the stage's own position, and "along" means a 1-D array that lies
# along one of the result's axes. "addressed" is any other access, and "assigned" any other write.
# "near" is a read at a moved position, which is also "read" and "addressed".
# A reduction is named by its operation and axis, such as "sum over -1".
Use = Literal["read", "along", "written", "addressed", "assigned", "near"] | str


class Slot:
    """One parameter of one stage. Compiling the stage fills in how it uses an array there."""

    def __init__(self, stage: str, name: str) -> None:
        self.stage, self.name, self.serial = stage, name, next(serial_numbers)
        self.uses: set[Use] = set()

    @property
    def is_written(self) -> bool:
        return "written" in self.uses or "assigned" in self.uses

    def __str__(self) -> str:
        return f"operand '{self.name}' of {self.stage}"


class OperandView(types.Array):
    """An operand's array, or a view that a stage has taken of it. Both report to the slot."""

    def __init__(
        self, slot: Slot, dtype: types.Type, ndim: int, layout: str, readonly: bool
    ) -> None:
        self.slot = slot
        super().__init__(dtype, ndim, layout, readonly)

    def copy(self, *args: object, **changes: object) -> "OperandView":
        plain = super().copy(*args, **changes)
        return OperandView(self.slot, plain.dtype, plain.ndim, plain.layout, not plain.mutable)

    def __hash__(self) -> int:  # Numba's own hash takes microseconds.
        return self.slot.serial

    @property
    def key(self) -> tuple[object, ...]:
        return *super().key, self.slot

    @property
    def mangling_args(self) -> tuple[str, list[object]]:
        fields = self.dtype, self.ndim, self.layout, int(self.mutable), self.slot.serial
        return type(self).__name__, list(fields)


class OperandArray(OperandView):
    """The array that is bound to a slot. The host checks its shape against the result's.

    It has any layout and is never read-only, because a new array must not mean a new type. A 0-d
    array counts as contiguous, since Numba's `.flat` faults on one that does not.

    A host operation may know the `fit` of the runs at the stage's position. A regular operand is
    also never written while the kernel runs.
    """

    def __init__(self, dtype: types.Type, ndim: int, slot: Slot, fit: Fit = "any") -> None:
        self.fit = fit
        super().__init__(slot, dtype, ndim, "A" if ndim else "C", readonly=False)

    @property
    def key(self) -> tuple[object, ...]:
        return *super().key, self.fit

    @property
    def mangling_args(self) -> tuple[str, list[object]]:
        name, fields = super().mangling_args
        return f"{name}_{self.fit}", fields


class OperandModel(models.ArrayModel):
    """Notes each access to the elements, since Numba's lowering gets their address through here."""

    def get_field_position(self, name: str) -> int:
        if name == "data":
            note_use(self.fe_type, "addressed")
        return int(super().get_field_position(name))


register_model(OperandView)(OperandModel)
register_model(OperandArray)(OperandModel)

# A Python float goes in both precisions, and a stage takes the one that its value has. The
# float64 goes as bits, so that a float32 kernel holds no float64 at all.
PYTHON_FLOAT = types.Tuple((types.float32, types.uint64))


def fit_of(array: types.Type) -> Fit:
    return array.fit if isinstance(array, OperandArray) else "any"


def note_use(array: types.Type, use: Use) -> None:
    """Record the use in the array's slot, if it is an operand or a view of one."""
    if isinstance(array, OperandArray) or (isinstance(array, OperandView) and use == "addressed"):
        array.slot.uses.add(use)
    elif isinstance(array, OperandView) and use in ("written", "assigned"):
        array.slot.uses.add("assigned")  # A position in a view is not that position in the array.


@extend(operator.setitem, (OperandView, types.NumpyFlatType))
def _note_assignment(array: types.Type, index: types.Type, value: types.Type) -> None:
    note_use(getattr(array, "array_type", array), "assigned")


@lowering_registry.lower_cast(OperandView, types.Array)
def _note_escape(
    context: BaseContext,
    builder: ir.IRBuilder,
    given: OperandView,
    wanted: types.Array,
    array: ir.Value,
) -> ir.Value:
    """Under another type the array no longer reports to its slot, so assume that it is accessed."""
    note_use(given, "addressed")
    return array


when_an_atomic_is_typed(lambda array: note_use(array, "assigned"))
