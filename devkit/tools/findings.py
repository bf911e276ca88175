"""The usual losses, each with its source line and what to change."""

import linecache
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import assembly, types
from typing_ext.core.formats import FLOAT64
from typing_ext.core.types import format_of

from ..cache.origins import Origin, origin_of_file
from ..runtime import arrays
from .instructions import Instruction, Place

WIDE_BITS = 64


@dataclass(frozen=True)
class Finding:
    """`kind` is "float64", "local memory", "spills" or "narrow access"."""

    kind: str
    file: str
    line: int
    advice: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        lines = f"{self.file}, line {self.line}: {self.kind}", source, self.advice
        return "\n    ".join(filter(None, lines))


def _is_double(numba_type: Any) -> bool:
    format = format_of(numba_type)
    return bool(format and format.real is FLOAT64)


def _cause_of_float64(step: assembly.Step) -> str | None:
    formats = list(map(format_of, step.operands))
    if not _is_double(step.result) or not formats or not all(formats):
        return None
    if all(format and format.is_integer for format in formats):
        return "Integers give a float64 here. Convert them with np.float32(), or divide with //."
    if not any(f and f.real.is_float and f.real is not FLOAT64 for f in formats):
        return None
    for operand, literal in zip(step.operands, step.literals, strict=True):
        if isinstance(literal, (int, float, complex)):
            cast = "np.complex64" if isinstance(literal, complex) else "np.float32"
            return f"The constant {literal} makes this float64. Write {cast}({literal})."
        if isinstance(operand, types.Integer):
            return "An integer beside a float makes this float64. Convert it with np.float32()."
    return (
        "One side is float64, as a Python float argument is, or a sum that starts at 0.0. "
        "Make it an np.float32."
    )


def float64(lowered: Any, code: list[Instruction], parameters: Any) -> Iterator[Finding]:
    steps = [s for s in assembly.typed_steps(lowered) if origin_of_file(s.file) is not Origin.KNOWN]
    causes = {(s.file, s.line): cause for s in reversed(steps) if (cause := _cause_of_float64(s))}
    is_meant = any(_is_double(getattr(parameter, "dtype", None)) for parameter in parameters)
    if not causes and not is_meant:
        advice = "This computes in float64, and no array holds it. Use np.float32 values."
        places = {step.place for step in code if step.is_a("float64") and step.place}
        # The optimiser moves instructions to lines that hold no float64.
        typed = places & {(step.file, step.line) for step in steps if _is_double(step.result)}
        causes = dict.fromkeys(typed or places, advice)
    for place, cause in sorted(causes.items()):
        yield Finding("float64", *place, cause)


def _widest(code: list[Instruction], *spaces: str) -> dict[Place, int]:
    widest: dict[Place, int] = {}
    for step in code:
        if step.place and (access := step.access) and access[0] in spaces:
            widest[step.place] = max(widest.get(step.place, 0), access[2])
    return dict(sorted(widest.items()))


def local_memory(code: list[Instruction]) -> Iterator[Finding]:
    advice = (
        "An array or a tuple that is indexed at run time cannot stay in registers. Index it with "
        "constants, or in a dk.unroll loop."
    )
    return (Finding("local memory", *place, advice) for place in _widest(code, "local"))


def spills(place: Place, size: int) -> Finding:
    advice = (
        f"{size} bytes of registers spill to local memory. Hold fewer lanes at once, or relax "
        "max_registers or launch_bounds."
    )
    return Finding("spills", *place, advice)


def narrow_accesses(code: list[Instruction]) -> Iterator[Finding]:
    """Beside wide ones, a narrow access is most often a scale, an index or a total."""
    widest = _widest(code, "global", "generic")
    worst = 16 if max(widest.values(), default=0) >= WIDE_BITS else WIDE_BITS - 1
    for place, bits in widest.items():
        if bits <= worst:
            advice = (
                f"A thread moves at most {bits} bits at a time. If threads walk along rows, "
                "dk.load and dk.store move 128."
            )
            yield Finding("narrow access", *place, advice)


def unaligned_arguments(place: Place, named: dict[str, Any]) -> Iterator[Finding]:
    """The PTX has both ways of `dk.load` and `dk.store`, and the arrays choose between them."""
    for name, value in named.items():
        array = arrays.describe(value)
        if (
            array is None
            or not array.shape
            or array.shape[-1] * array.dtype.itemsize < WIDEST_ACCESS
        ):
            continue
        steps = [
            stride for stride, n in zip(array.strides[:-1], array.shape, strict=False) if n > 1
        ]
        if array.strides[-1] != array.dtype.itemsize:
            cause = "has a strided last axis. Pass a contiguous copy"
        elif math.gcd(array.address, *steps) % WIDEST_ACCESS:
            cause = f"has rows that start off {WIDEST_ACCESS}-byte boundaries. Pad or align them"
        else:
            continue
        advice = f"{name} {cause}, or wide accesses to it go lane by lane."
        yield Finding("narrow access", *place, advice)
