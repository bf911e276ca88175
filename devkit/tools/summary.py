"""`summary`: what a kernel compiles to."""

import re
from dataclasses import dataclass, field
from typing import Any

from numba import cuda

from typing_ext.asm import OLDEST_ARCHITECTURE
from typing_ext.compat import kernels
from typing_ext.compat.workarounds import ASSUMED_CAPABILITY, has_gpu

from ..runtime.arguments import parameter_types


@dataclass(frozen=True)
class Summary:
    """`local_bytes` is the stack frame, spills included; `shared_bytes` is the static part."""

    name: str
    cc: tuple[int, int]
    registers: int
    local_bytes: int
    shared_bytes: int
    ptx: str = field(repr=False)

    def __str__(self) -> str:
        return (
            f"{self.name} on sm_{self.cc[0]}{self.cc[1]}: {self.registers} registers, "
            f"{self.local_bytes} local bytes, {self.shared_bytes} shared bytes"
        )


def _target(cc: Any) -> tuple[Any, ...]:
    if cc is None:
        cc = cuda.get_current_device().compute_capability if has_gpu() else ASSUMED_CAPABILITY
    is_pair = isinstance(cc, (tuple, list)) and len(cc) >= 2 and all(type(n) is int for n in cc[:2])
    if not is_pair or list(cc[2:]) not in ([], [""], ["a"], ["f"]):
        raise ValueError(f"cc must be a compute capability such as (9, 0), not {cc!r}")
    if 10 * cc[0] + cc[1] < OLDEST_ARCHITECTURE:
        raise ValueError(f"cc must be (7, 5) or later, not {cc!r}")
    # As in a launch, Hopper and later get their architecture's own instructions.
    return (*cc, "a" if cc[0] >= 9 else "")[:3]


def _figure(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)), default=0)


def summary(kernel: Any, *args: Any, cc: tuple[int, int] | None = None) -> Summary:
    """Compile `kernel` for arguments like `args`, and report on it. Needs no GPU; runs nothing.

    `cc` defaults to the current GPU's compute capability, or to (9, 0).
    """
    target = _target(cc)
    ptx, report, _ = kernels.assemble(kernel, parameter_types(kernel, args), target)
    registers = _figure(r"(?i)used (\d+) registers", report)
    if not registers:
        raise RuntimeError(f"the linker's report names no register count:\n{report}")
    local_bytes = _figure(r"(\d+) (?:bytes stack frame|stack,)", report)
    shared_bytes = _figure(r"(\d+) bytes smem", report)
    return Summary(
        kernel.__name__, (target[0], target[1]), registers, local_bytes, shared_bytes, ptx
    )
