"""`summary`, which reports what a kernel compiles to."""

import collections
import dataclasses
import functools
import html
import inspect
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from typing_ext.compat import CUDADispatcher, assembly

from ..runtime.device.architecture import architecture_for, occupancy
from ..runtime.device.geometry import Extents, Geometry
from ..runtime.launch.signatures import signature_of
from ..runtime.launch.steps import OTHER_COMPILERS
from . import findings, tables
from .findings import Finding
from .instructions import KINDS, Instruction, instructions
from .tracing import trace

_USUAL_BLOCK = 256


@dataclass(frozen=True)
class Summary:
    """What a kernel compiles to, as `summary` returns it. It prints as a table.

    `local_bytes` is the stack frame, spills included, and `shared_bytes` is the static part.
    Counts are of instructions in the PTX, however often each runs. `loads` and `stores` count
    by space, then by bits.
    """

    name: str
    cc: tuple[int, int]
    registers: int
    local_bytes: int
    shared_bytes: int
    ptx: str = field(repr=False)
    spill_bytes: int
    block: int
    occupancy: float
    resident_blocks: int
    limited_by: str
    loads: dict[str, dict[int, int]] = field(hash=False)
    stores: dict[str, dict[int, int]] = field(hash=False)
    barriers: int
    shuffles: int
    atomics: int
    tensor_core: int
    float64: int
    _find: Callable[[], list[Finding]] = field(repr=False, compare=False)

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """The usual losses. Finding their lines takes a second compile."""
        return self._find()

    def _rows(self) -> list[tuple[str, object]]:
        rows: list[tuple[str, object]] = [
            (self.name, f"sm_{self.cc[0]}{self.cc[1]}"),
            ("a thread", f"{self.registers} registers"),
            ("local memory", f"{self.local_bytes} bytes, {self.spill_bytes} spilled"),
            ("shared memory", f"{self.shared_bytes} bytes"),
            (
                "occupancy",
                f"{self.occupancy:.0%}: {self.resident_blocks} blocks of {self.block} threads, "
                f"limited by {self.limited_by}",
            ),
        ]
        for verb, spaces in (("loads", self.loads), ("stores", self.stores)):
            for space, counts in spaces.items():
                widths = ", ".join(f"{count} of {bits} bits" for bits, count in counts.items())
                rows.append((f"{space} {verb}", widths))
        counted = ((kind.replace("_", " "), getattr(self, kind)) for kind in KINDS)
        return rows + [(kind, count) for kind, count in counted if count]

    def __str__(self) -> str:
        return "\n\n".join([tables.as_text(self._rows()), *map(str, self.findings)])

    def _repr_html_(self) -> str:
        notes = (f"<pre>{html.escape(str(finding))}</pre>" for finding in self.findings)
        return tables.as_html(self._rows()) + "".join(notes)

    def to_json(self) -> str:
        """Return JSON with every field but the PTX, the findings, and a "format" of 1."""
        figures = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        found = list(map(dataclasses.asdict, self.findings))
        return json.dumps({"format": 1, **figures, "findings": found}, indent=2)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"findings": self.findings, "_find": None}


def _figure(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)), default=0)


def _widths(code: list[Instruction], verb: str) -> dict[str, dict[int, int]]:
    widths: dict[str, dict[int, int]] = {}
    counts = collections.Counter(a for step in code if (a := step.access) and a[1] == verb)
    for (space, _, bits), count in sorted(counts.items()):
        widths.setdefault(space, {})[bits] = count
    return widths


def _threads(kernel: CUDADispatcher, block: Extents | None, shared: int) -> int:
    if block is None:
        bounds = kernel.targetoptions.get("launch_bounds") or _USUAL_BLOCK
        block = bounds[0] if isinstance(bounds, tuple) else bounds
    return math.prod(Geometry.checked(1, block, shared).block)


def summary(
    kernel: CUDADispatcher,
    *args: object,
    cc: tuple[int, int] | None = None,
    block: Extents | None = None,
    shared: int = 0,
) -> Summary:
    """Compile a kernel and report on it. This runs nothing, and needs no GPU.

    Args:
        kernel: A `@cuda.jit` kernel.
        *args: Arguments like those of a launch.
        cc: The compute capability to compile for. It defaults to the current GPU's, or to (9, 0).
        block: A launch's block, for the occupancy. It defaults to the launch bounds, or to 256.
        shared: A launch's dynamic shared memory in bytes, for the occupancy.

    Returns:
        A `Summary` of registers, memory, instruction counts and findings.

    Raises:
        TypeError: `kernel` is no kernel, or does not take these arguments.
        ValueError: `cc`, `block` or `shared` is not valid.

    Example:
        print(dk.summary(kernel, x, out, cc=(9, 0)))
    """
    target, compiler = architecture_for(cc), OTHER_COMPILERS.get(type(kernel))
    parameters = () if compiler else signature_of(kernel, args)
    threads = _threads(kernel, block, shared)
    if compiler:
        built = compiler.assemble(kernel, args, target)
    else:
        built = assembly.assemble(kernel, parameters, target)
    registers = _figure(r"(?i)used (\d+) registers", built.report)
    if not registers:
        raise RuntimeError(f"the linker's report names no register count:\n{built.report}")
    local_bytes = _figure(r"(\d+) (?:bytes stack frame|stack,)", built.report)
    spill_bytes = _figure(r"(\d+) bytes spill stores", built.report)
    shared_bytes = _figure(r"(\d+) bytes smem", built.report)
    code = list(instructions(built.linked_ptx))
    counts: dict[str, Any] = {kind: sum(step.is_a(kind) for step in code) for kind in KINDS}

    loads, stores = _widths(code, "load"), _widths(code, "store")
    names = list(inspect.signature(kernel.py_func).parameters)
    alignments = findings.alignments_of(dict(zip(names, args, strict=True)))

    def find() -> list[Finding]:
        if compiler:  # The other findings need numba-cuda's types and lines.
            start = kernel.py_func.__code__.co_filename, kernel.py_func.__code__.co_firstlineno
            return [findings.spills(start, spill_bytes)] if spill_bytes else []
        traced, typed = trace(kernel, parameters, target), dict(zip(names, parameters, strict=True))
        return [
            *findings.float64(traced),
            *(findings.local_memory(traced) if local_bytes else ()),
            *([findings.spills(traced.start, spill_bytes)] if spill_bytes else ()),
            *findings.unaligned_arguments(traced, typed, alignments),
            *findings.narrow_accesses(traced),
        ]

    return Summary(
        kernel.__name__,
        target[:2],
        registers,
        local_bytes,
        shared_bytes,
        built.ptx,
        spill_bytes,
        threads,
        *occupancy(target[:2], threads, registers, shared_bytes + shared),
        loads,
        stores,
        **counts,
        _find=find,
    )
