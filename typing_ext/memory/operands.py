"""The types of the values that are bound to an epilog stage."""

import itertools
import operator
from typing import Any

from ..codegen.define import extend
from ..compat import models, register_model, types

serial_numbers = itertools.count()  # keep the names of compiled functions apart


class Slot:
    """One parameter of one stage. Compiling the stage fills in how it uses an array there."""

    def __init__(self, stage: str, name: str) -> None:
        self.stage, self.name, self.serial = stage, name, next(serial_numbers)
        self.uses: set[str] = set()

    @property
    def is_written(self) -> bool:
        return "written" in self.uses or "assigned" in self.uses

    def __str__(self) -> str:
        return f"operand '{self.name}' of {self.stage}"


class OperandArray(types.Array):
    """An array that knows its slot, so that the host can check the shapes that `at` indexes.

    Any layout, and never read-only: a new array must not mean a new type.
    """

    def __init__(self, dtype: Any, ndim: int, slot: Slot) -> None:
        self.slot = slot
        super().__init__(dtype, ndim, "A")

    def __hash__(self) -> int:  # Numba's takes microseconds, at each binding.
        return self.slot.serial

    @property
    def key(self) -> tuple[Any, ...]:
        return *super().key, self.slot

    @property
    def mangling_args(self) -> tuple[str, list[Any]]:
        return "OperandArray", [self.dtype, self.ndim, self.slot.serial]


register_model(OperandArray)(models.ArrayModel)

# A Python float goes in both precisions, and a stage takes the one that its value has. The
# float64 goes as bits, so that a float32 kernel holds no float64 at all.
PYTHON_FLOAT = types.Tuple((types.float32, types.uint64))


def note_use(array: Any, use: str) -> None:
    if isinstance(array, OperandArray):
        array.slot.uses.add(use)


extend(operator.setitem, OperandArray)(lambda array, index, value: note_use(array, "assigned"))
