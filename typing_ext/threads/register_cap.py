"""Keeps a kernel's registers few enough for the block that one of its functions needs.

The assembler does not know a launch's block, and may use so many that the launch fails.
"""

from llvmlite import ir

from ..codegen.define import Value
from ..compat.extensions import limit_registers, modules_of, when_marked_as_kernel

_REGISTERS_OF_A_BLOCK, _REGISTERS_OF_A_THREAD = 65536, 255
_THREADS_AT_A_TIME, _REGISTERS_AT_A_TIME = 128, 8  # These are the units of allocation.


def note_threads(site: Value, threads: int) -> None:
    """Note that any kernel which reaches this place must be able to run `threads` threads."""
    module = site.builder.module
    module.block_threads = max(threads, getattr(module, "block_threads", 0))


@when_marked_as_kernel
def _cap_registers(kernel: ir.Function) -> None:
    threads = max(getattr(module, "block_threads", 1) for module in modules_of(kernel))
    most = _REGISTERS_OF_A_BLOCK // (threads + -threads % _THREADS_AT_A_TIME)
    if most < _REGISTERS_OF_A_THREAD:
        limit_registers(kernel, most - most % _REGISTERS_AT_A_TIME)
