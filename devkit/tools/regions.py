"""The profiler inside a kernel: `span = profiler.begin(name)` and `profiler.end(span)`."""

from typing import Protocol

import numpy as np
from llvmlite import ir
from numba import cuda

from typing_ext.codegen.define import Operation, Plan, Value, inlined, plan_call
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.hints import DeviceArray
from typing_ext.core.types import describe, option
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.bundle import Bundle

from ..reduce.warp import thread_rank

STRIPES = 128  # copies of the totals, so that multiprocessors do not queue at one address
TOTALS = "count", "cycles", "negated_fewest", "most"
EVENT = "region", "multiprocessor", "block", "warp", "start", "end", "cycles"

_cycles = ptx("mov.u64 $0, %clock64;", np.int64)
_nanoseconds = ptx("mov.u64 $0, %globaltimer;", np.int64)
_multiprocessor = ptx("mov.u32 $0, %smid;", np.int32)
_SPAN = types.UniTuple(types.int64, 3)
Span = tuple[int, int, int]  # the region, and the nanoseconds and cycles at its start


class _Records(Protocol):
    """A profiler inside a kernel."""

    totals: DeviceArray
    events: DeviceArray
    taken: DeviceArray


class ProfilerType(Bundle):
    """The Numba type of a profiler. One that is off has no parts, and adds no parameter."""

    def __init__(self, regions: tuple[str, ...], is_on: bool) -> None:
        self.regions = regions
        arrays = {
            "totals": types.int64[:, :, ::1],
            "events": types.int64[:, ::1],
            "taken": types.int64[::1],
        }
        super().__init__(
            f"Profiler_{'_'.join(name.encode().hex() for name in regions)}", arrays if is_on else {}
        )

    def __bool__(self) -> bool:
        return True


@inlined
def _open(region: int) -> Span:
    start = _nanoseconds()  # The slower clock is read outside the other.
    return region, start, _cycles()


@inlined
def _close(profiler: _Records, span: Span) -> None:
    region, start, first_cycle = span
    cycles, end = _cycles() - first_cycle, _nanoseconds()
    if cuda.activemask() & cuda.lanemask_lt() == 0:
        unit = _multiprocessor()
        totals = profiler.totals[unit % STRIPES, region]
        cuda.atomic.add(totals, 0, 1)
        cuda.atomic.add(totals, 1, cycles)
        cuda.atomic.max(totals, 2, -cycles)
        cuda.atomic.max(totals, 3, cycles)
        slot = cuda.atomic.add(profiler.taken, 0, 1)
        if slot < len(profiler.events):
            place, grid = cuda.blockIdx, cuda.gridDim
            block = place.x + grid.x * (place.y + grid.y * place.z)
            event = profiler.events[slot]
            event[0], event[1], event[2], event[3] = region, unit, block, thread_rank() >> 5
            event[4], event[5], event[6] = start, end, cycles


def _begin(profiler: ProfilerType, name: types.Type) -> Plan:
    region = profiler.regions.index(option("the region", name, profiler.regions))
    if not len(profiler):
        return Plan(_SPAN, lambda profiler, _: profiler.context.get_constant_null(_SPAN))
    call = plan_call(_open, types.int64)

    def emit(profiler: Value, _: Value) -> ir.Value:
        number = profiler.context.get_constant(types.int64, region)
        return call.emit(profiler.beside(types.int64, number))

    return Plan(_SPAN, emit)


def _end(profiler: ProfilerType, span: types.Type) -> Plan:
    if span != _SPAN:
        raise refuse(f"end() takes what begin() returned, not {describe(span)}")
    return plan_call(_close, profiler, span) if len(profiler) else Plan(types.none)


ProfilerType.methods = {"begin": Operation(_begin, True), "end": Operation(_end, True)}
