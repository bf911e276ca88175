"""The usual losses of speed, each with a line that the user can change and advice on how."""

import linecache
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import assembly, types
from typing_ext.core.formats import FLOAT64
from typing_ext.core.types import Vector, format_of
from typing_ext.memory.bundle import Parts

from ..runtime import arrays
from .instructions import Instruction, Place
from .tracing import Trace

WIDE_BITS = 64


@dataclass(frozen=True)
class Finding:
    """One loss of speed that `summary` found, at `line` of `file`, with `advice` on mending it."""

    kind: Literal["float64", "local memory", "spills", "narrow access"]
    file: str
    line: int
    advice: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        lines = f"{self.file}, line {self.line}: {self.kind}", source, self.advice
        return "\n    ".join(filter(None, lines))


def _is_double(numba_type: types.Type) -> bool:
    format = format_of(numba_type)
    return bool(format and format.real is FLOAT64)


def _holds_double_arrays(parameter: types.Type) -> bool:
    if isinstance(parameter, (types.BaseTuple, Parts)):
        return any(map(_holds_double_arrays, parameter))
    element = getattr(parameter, "dtype", None)
    if isinstance(element, types.Record):
        return any(_is_double(member) for _, member in element.members)
    return isinstance(parameter, types.Array) and _is_double(element)


def _cause_of_float64(step: assembly.Step, is_meant: bool) -> str | None:
    """Return advice if the step widens its operands. If float64 `is_meant`, fewer steps count."""
    formats = [format for operand in step.operands if (format := format_of(operand))]
    is_constant = all(isinstance(literal, (int, float, complex)) for literal in step.literals)
    compares = step.result == types.boolean and any(map(_is_double, step.operands))
    if (
        not (_is_double(step.result) or compares)
        or len(formats) < len(step.operands)
        or is_constant
    ):
        return None
    if all(format.is_integer for format in formats) and not is_meant:
        return "Integers give a float64 here. Convert them with np.float32(), or divide with //."
    if not any(format.real.is_float and format.real is not FLOAT64 for format in formats):
        return None
    for operand, literal in zip(step.operands, step.literals, strict=True):
        if isinstance(literal, (int, float, complex)):
            cast = "np.complex64" if isinstance(literal, complex) else "np.float32"
            return f"The constant {literal} makes this float64. Write {cast}({literal})."
        if isinstance(operand, types.Integer):
            return "An integer beside a float makes this float64. Convert it with np.float32()."
    if is_meant:
        return None
    if not any(map(_is_double, step.operands)):
        return "This turns a narrower float into float64, and no array holds that. Keep it narrow."
    return (
        "One side is float64, as a Python float argument is, or a sum that starts at 0.0. "
        "Make it an np.float32."
    )


def float64(trace: Trace) -> Iterator[Finding]:
    """Yield the lines that bring in float64, if any of it survives the optimiser."""
    doubles = [step for step in trace.code if step.is_a("float64")]
    # A conversion alone, as of a Python float argument or for print(), is no arithmetic.
    if not (computing := [step for step in doubles if not step.opcode.startswith("cvt.")]):
        return
    steps, is_meant = trace.users_steps, any(map(_holds_double_arrays, trace.parameters))
    causes = {
        (step.file, step.line): cause
        for step in reversed(steps)
        if (cause := _cause_of_float64(step, is_meant))
    }
    # The optimiser does some lines in float32, such as x * 0.5. It also moves instructions, so a
    # line without any is cleared only if the float64 has another explanation.
    cleared = trace.lines - {step.place for step in doubles}
    confirmed = {place: cause for place, cause in causes.items() if place not in cleared}
    if confirmed or is_meant:
        causes = confirmed
    else:
        places = {step.place for step in computing if step.place}
        typed = places & {(step.file, step.line) for step in steps if _is_double(step.result)}
        advice = "This computes in float64, and no array holds it. Use np.float32 values."
        causes = dict.fromkeys(typed, advice) or causes or dict.fromkeys(places, advice)
    for place, cause in sorted(causes.items()):
        yield Finding("float64", *place, cause)


def _widest(code: list[Instruction], *spaces: str) -> dict[Place, int]:
    """Return the bits of each line's widest access to these spaces."""
    widest: dict[Place, int] = {}
    for step in code:
        if step.place and (access := step.access) and access[0] in spaces:
            widest[step.place] = max(widest.get(step.place, 0), access[2])
    return dict(sorted(widest.items()))


def local_memory(trace: Trace) -> Iterator[Finding]:
    advice = (
        "An array or a tuple that is indexed at run time cannot stay in registers. Index it with "
        "constants, or in a dk.unroll loop."
    )
    indexed = [step for step in trace.code if not step.is_at_fixed_offset]
    return (Finding("local memory", *place, advice) for place in _widest(indexed, "local"))


def spills(place: Place, size: int) -> Finding:
    advice = (
        f"{size} bytes of registers spill to local memory. Hold fewer lanes at once, or relax "
        "max_registers or launch_bounds."
    )
    return Finding("spills", *place, advice)


def narrow_accesses(trace: Trace) -> Iterator[Finding]:
    """Yield the lines that move few bits. Beside wide accesses, only the narrowest count.

    There a narrow one is most often a scale, an index or a total. Words that threads synchronise
    through, which are volatile or fenced, cannot be wider, and neither can those of the stack.
    """
    fenced = {step.place for step in trace.code if step.opcode.startswith(("membar", "fence"))}
    plain = [
        step
        for step in trace.code
        if not (".volatile" in step.opcode or step.place in fenced or step.is_at_fixed_offset)
    ]
    widest = _widest(plain, "global", "generic")
    worst = 16 if max(widest.values(), default=0) >= WIDE_BITS else WIDE_BITS - 1
    for place, bits in widest.items():
        if bits <= worst:
            advice = (
                f"A thread moves at most {bits} bits at a time. dk.load and dk.store move 128 if "
                "the lanes fill 16 aligned bytes, as four float32 do and three do not."
            )
            yield Finding("narrow access", *place, advice)


def _widest_run(trace: Trace, parameter: types.Array, itemsize: int) -> int:
    """Return the bytes of the widest access that a vector makes to an array like this one."""
    lanes = [
        vector.count
        for step in trace.steps
        if step.operands and isinstance(array := step.operands[0], types.Array)
        if array.dtype == parameter.dtype
        if array.ndim < parameter.ndim or array.layout == parameter.layout
        for vector in (step.result, *step.operands)
        if isinstance(vector, Vector)
    ]
    return min(WIDEST_ACCESS, itemsize * max(lanes, default=1))


def alignments_of(named: Mapping[str, object]) -> dict[str, int | None]:
    """Return each array argument's alignment in bytes, or None if its last axis is strided."""
    alignments: dict[str, int | None] = {}
    for name, value in named.items():
        array = arrays.describe(value)
        if array and array.shape and array.shape[-1] * array.dtype.itemsize >= WIDEST_ACCESS:
            pairs = zip(array.strides[:-1], array.shape, strict=False)
            alignment = math.gcd(WIDEST_ACCESS, array.address, *(s for s, n in pairs if n > 1))
            alignments[name] = alignment if array.strides[-1] == array.dtype.itemsize else None
    return alignments


def unaligned_arguments(
    trace: Trace, parameters: Mapping[str, types.Type], alignments: Mapping[str, int | None]
) -> Iterator[Finding]:
    """Yield the arguments for which `dk.load` and `dk.store` take their narrow way."""
    for name, alignment in alignments.items():
        parameter = parameters[name]
        if not (format := format_of(parameter.dtype)) or isinstance(parameter.dtype, Vector):
            continue
        needed = _widest_run(trace, parameter, format.dtype.itemsize)
        if needed == format.dtype.itemsize or (alignment or 0) >= needed:
            continue
        if alignment is None:
            cause = "has a strided last axis. Pass a contiguous copy"
        else:
            cause = f"has rows that start off {needed}-byte boundaries. Pad or align them"
        advice = f"{name} {cause}, or wide accesses to it go lane by lane."
        yield Finding("narrow access", *trace.start, advice)
