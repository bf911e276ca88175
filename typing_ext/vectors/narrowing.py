"""The warning for an accumulator that starts as a wide scalar, and becomes a narrow vector.

A scalar takes the format of the vector that it meets, so that `total = 0.0` brings in no float64.
Numba gives `np.float64(0)` the same type as that literal. Only the statements of the function that
is being lowered tell them apart, so this module reads those.
"""

import operator
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np

from ..compat import types
from ..core.errors import is_library_file
from ..core.formats import COMPLEX, Format
from ..core.types import Vector, format_of

Statement = Any  # an assignment in Numba's IR
_ARITHMETIC = {
    getattr(operator, prefix + name) for prefix in ("", "i") for name in ("add", "sub", "mul")
}
_checked: "weakref.WeakSet[object]" = weakref.WeakSet()


def warn_of_narrowed_accumulators() -> None:
    """Check the user's function that is being lowered, unless that has been done."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "lower_inst":
        frame = frame.f_back
    if frame is None or (lowering := frame.f_locals["self"]) in _checked:
        return
    _checked.add(lowering)
    function = lowering.func_ir
    if not is_library_file(function.loc.filename):
        statements = [s for block in function.blocks.values() for s in block.body]
        assignments = [s for s in statements if type(s).__name__ == "Assign"]
        for start, message in _Function(assignments, lowering.fndesc.typemap).narrowings():
            warnings.warn_explicit(message, RuntimeWarning, start.loc.filename, start.loc.line)


def _source_name(variable: Any) -> str:
    """Return a variable's name without the suffix that tells its assignments apart."""
    return str(variable.name if variable.is_temp else variable.name.partition(".")[0])


def _is_variable(value: object) -> bool:
    return type(value).__name__ == "Var"


def _wider_format(start: Format, lanes: Format) -> Format | None:
    """Return the format that would keep the start's precision, or None if the lanes have it."""
    if start.part or start.is_float != lanes.real.is_float or start.bits <= lanes.real.bits:
        return None
    return COMPLEX[start] if lanes.part else start


class _Function:
    """The typed assignments of one function, by the names that the user gave the variables."""

    def __init__(self, assignments: list[Statement], typemap: Mapping[str, types.Type]) -> None:
        self.types = typemap
        self.by_name: dict[str, list[Statement]] = defaultdict(list)
        for statement in assignments:
            self.by_name[_source_name(statement.target)].append(statement)

    def narrowings(self) -> Iterator[tuple[Statement, str]]:
        """Yield the first assignment of each narrowed accumulator, and what to say of it."""
        for name, statements in list(self.by_name.items()):
            start = next((s for s in statements if self._states_its_type(s, {name})), None)
            if start is None or start.target.is_temp:
                continue
            format = format_of(self.types[start.target.name])
            for statement in statements:
                vector = self.types.get(statement.target.name)
                if not (format and isinstance(vector, Vector)):
                    continue
                wider = _wider_format(format, vector.format)
                if wider and self._accumulates(statement.value, name, set()):
                    message = (
                        f"{name} starts as {format}, and becomes {vector} when a vector joins it. "
                        f"To keep the precision, start it as devkit.{wider}x{vector.count}(...)."
                    )
                    yield start, message
                    break

    def _states_its_type(self, statement: Statement, seen: set[str]) -> bool:
        """Return whether it assigns a scalar whose type the user chose, which no literal's is."""
        value = statement.value
        if not isinstance(self.types.get(statement.target.name), types.Number):
            return False
        if _is_variable(value):
            name = _source_name(value)
            earlier = () if name in seen else self.by_name[name]
            return any(self._states_its_type(s, seen | {name}) for s in earlier)
        kind = getattr(value, "op", None)
        if kind == "call":
            return isinstance(self.types[value.func.name], types.NumberClass)
        if kind in ("getitem", "static_getitem"):
            return isinstance(self.types[value.value.name], types.Array)
        return kind is None and isinstance(getattr(value, "value", None), np.generic)

    def _accumulates(self, value: Any, name: str, seen: set[str], has_summed: bool = False) -> bool:
        """Return whether the value comes from the variable `name` by way of arithmetic."""
        if _is_variable(value):
            source = _source_name(value)
            if source == name or source in seen:
                return source == name and has_summed
            seen.add(source)
            earlier = self.by_name[source]
            return any(self._accumulates(s.value, name, seen, has_summed) for s in earlier)
        kind = getattr(value, "op", None)
        if kind in ("binop", "inplace_binop"):
            operands, has_summed = [value.lhs, value.rhs], has_summed or value.fn in _ARITHMETIC
        elif kind == "call":
            callee = self.types[value.func.name]
            is_fma = getattr(getattr(callee, "typing_key", None), "__name__", "") == "fma"
            operands = value.args
            has_summed = has_summed or is_fma or hasattr(callee, "dispatcher")
        else:
            return False
        return any(self._accumulates(operand, name, seen, has_summed) for operand in operands)
