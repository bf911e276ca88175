"""The heap behind arrays that a kernel allocates, when Numba's runtime (NRT) is switched on.

An allocation's address also serves as its MemInfo, which lowered code never looks into.
"""

import enum
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from typing_ext.codegen.softfloat import I8, I32, I64

from ..memory.free_list import FreeList
from ..memory.sizes import round_up
from .definitions import Definition, defines
from .fibers import State
from .memory import UNWRITTEN
from .thread_operations import VOID, wait

HEAP_BYTES, _ALIGNMENT = 8 << 20, 64  # The size is CUDA's default.
_POINTER = I8.as_pointer()


class Request(enum.IntEnum):
    ALLOCATE, INCREF, DECREF = range(3)


@dataclass
class Counts:
    """The allocations and frees of all launches, which are counted while `is_enabled`."""

    is_enabled: bool = False
    allocations: int = 0
    frees: int = 0


counts = Counts()


class Heap:
    """One launch's heap."""

    def __init__(self) -> None:
        self._memory = np.empty(HEAP_BYTES + _ALIGNMENT, np.uint8)
        self.start = round_up(self._memory.ctypes.data, _ALIGNMENT)
        self._free = FreeList()
        self._free.give(self.start, HEAP_BYTES)
        self._sizes: dict[int, int] = {}
        self._references: dict[int, int] = {}

    def serve(self, request: int, operand: int) -> int:
        """Carry out a thread's request. Return the address allocated, or 0 if there is none."""
        if request == Request.ALLOCATE:
            return self._allocate(round_up(max(operand % 2**64, 1), _ALIGNMENT))
        if operand in self._references:
            self._references[operand] += 1 if request == Request.INCREF else -1
            if not self._references[operand]:
                del self._references[operand]
                self._free.give(operand, self._sizes.pop(operand))
                counts.frees += counts.is_enabled
        return 0

    def _allocate(self, size: int) -> int:
        if (address := self._free.find(size)) is None:
            return 0
        self._free.take(address, size)
        self._sizes[address], self._references[address] = size, 1
        self._memory[address - self._memory.ctypes.data :][:size] = UNWRITTEN
        counts.allocations += counts.is_enabled
        return address


def _ask(builder: ir.IRBuilder, request: Request, operand: ir.Value) -> ir.Value:
    return wait(builder, State.HEAP, I32(0), I32(int(request)), operand)


@defines(r"NRT_MemInfo_alloc(_aligned)?")
def _allocate(is_aligned: str | None) -> Definition:
    def body(builder: ir.IRBuilder, size: ir.Value, *_: ir.Value) -> ir.Value:
        return builder.inttoptr(_ask(builder, Request.ALLOCATE, size), _POINTER)

    return Definition(_POINTER, [I64, I32] if is_aligned else [I64], body)


@defines("NRT_MemInfo_data_fast")
def _data() -> Definition:
    return Definition(_POINTER, [_POINTER], lambda builder, meminfo: meminfo)


@defines("NRT_(incref|decref)")
def _count(name: str) -> Definition:
    def body(builder: ir.IRBuilder, meminfo: ir.Value) -> None:
        with builder.if_then(builder.icmp_unsigned("!=", meminfo, _POINTER(None))):
            _ask(builder, Request[name.upper()], builder.ptrtoint(meminfo, I64))

    return Definition(VOID, [_POINTER], body)
