"""The native core: a ucontext fiber for each CUDA thread, and the checks that guarded code calls.

A thread runs until it must wait for others, faults or ends. It leaves the reason in its record,
and Python decides what happens next. Nothing calls back into Python.
"""

import ctypes
import enum
import functools
import mmap
import re
import sys

import numpy as np
from numpy.typing import NDArray

from . import jit, races
from .errors import EmulatorError

Record = np.void
Records = NDArray[np.void]
Words = NDArray[np.int64]
Flags = NDArray[np.bool_]

MOST_THREADS = 1024
LOCAL_BYTES = 512 << 10  # CUDA's own limit
_STACK_BYTES, _STACK_MARGIN, _CONTEXT_BYTES = 512 << 10, 128 << 10, 8 << 10
_LOOP_TURNS_A_SLICE = 2000
_MAP_NORESERVE = 0x4000


class State(enum.IntEnum):
    """Why a thread has stopped. From SYNC_WARP on, it waits for the lanes of a mask."""

    NEW, READY, DONE, FAULT, PRINT, HEAP, BARRIER, ACTIVE_MASK = range(8)
    SYNC_WARP, SHUFFLE, VOTE, MATCH_ANY, MATCH_ALL = range(8, 13)


class Fault(enum.IntEnum):
    OUTSIDE, MISALIGNED, LOCAL_MEMORY, RECURSION, TRAP, RACE, INDEX, REFUSED = range(8)


class Use(enum.IntEnum):
    """What a kernel may do with a region."""

    READ_ONLY, WRITABLE, SHARED = range(3)


def _record(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names.split()])


THREAD = _record(
    "state mask a b c result site line x y z lane index context stack local top fence_time posts "
    + "returned "
    + " ".join(f"mail{i}" for i in range(8))
)
LAUNCH = _record(
    "block_x block_y block_z threads_x threads_y threads_z blocks_x blocks_y blocks_z "
    "shared entry parameters threads thread_count regions region_count scheduler "
    "clock start_time barrier_time meetings"
)
REGION = _record("start size use cells")


def field(record: np.dtype[np.void], name: str) -> int:
    """Return a field's place in a record, by which native code finds it."""
    return list(record.names or ()).index(name)


DECLARATIONS = """
declare i64 @emu.get(i64)
declare void @emu.set(i64, i64)
declare i64 @emu.get_of_lane(i64, i64)
declare i64 @emu.launch_field(i64)
declare i64 @emu.wait(i64, i64, i64, i64, i64)
declare ptr @emu.check(ptr, i64, i64, i64)
declare void @emu.index(i64, i64, i64)
declare void @emu.track(ptr, ptr, i64, i64)
declare ptr @emu.allocate(i64, i64)
declare i64 @emu.enter()
declare void @emu.turn()
declare void @emu.fence()
declare i64 @emu.tick()
"""

# Upper-case words are filled in below: T_ and L_ fields, S_ states, F_ faults, and sizes.
_SOURCE = """
@emu.launch = global [LAUNCH_FIELDS x i64] zeroinitializer
@thread = internal global ptr null
@fuel = internal global i64 0
declare i32 @getcontext(ptr)
declare void @makecontext(ptr, ptr, i32, ...)
declare i32 @swapcontext(ptr, ptr)

define i64 @emu.get(i64 %field) alwaysinline {
  %record = load ptr, ptr @thread
  %slot = getelementptr i64, ptr %record, i64 %field
  %value = load i64, ptr %slot
  ret i64 %value
}
define i64 @emu.get_of_lane(i64 %lane, i64 %field) {
  %own = call i64 @emu.get(i64 T_lane)
  %distance = sub i64 %lane, %own
  %record = load ptr, ptr @thread
  %slot = getelementptr [THREAD_FIELDS x i64], ptr %record, i64 %distance, i64 %field
  %value = load i64, ptr %slot
  ret i64 %value
}
define void @emu.set(i64 %field, i64 %value) alwaysinline {
  %record = load ptr, ptr @thread
  %slot = getelementptr i64, ptr %record, i64 %field
  store i64 %value, ptr %slot
  ret void
}
define i64 @emu.launch_field(i64 %field) alwaysinline {
  %slot = getelementptr i64, ptr @emu.launch, i64 %field
  %value = load i64, ptr %slot
  ret i64 %value
}
define i64 @emu.tick() {
  %slot = getelementptr i64, ptr @emu.launch, i64 L_clock
  %before = load i64, ptr %slot
  %now = add i64 %before, 1
  store i64 %now, ptr %slot
  ret i64 %now
}
define internal ptr @thread_pointer(i64 %field) alwaysinline {
  %address = call i64 @emu.get(i64 %field)
  %pointer = inttoptr i64 %address to ptr
  ret ptr %pointer
}
define internal ptr @launch_pointer(i64 %field) alwaysinline {
  %address = call i64 @emu.launch_field(i64 %field)
  %pointer = inttoptr i64 %address to ptr
  ret ptr %pointer
}

define i64 @emu.wait(i64 %state, i64 %mask, i64 %a, i64 %b, i64 %c) {
  call void @emu.set(i64 T_state, i64 %state)
  call void @emu.set(i64 T_mask, i64 %mask)
  call void @emu.set(i64 T_a, i64 %a)
  call void @emu.set(i64 T_b, i64 %b)
  call void @emu.set(i64 T_c, i64 %c)
  %own = call ptr @thread_pointer(i64 T_context)
  %scheduler = call ptr @launch_pointer(i64 L_scheduler)
  call i32 @swapcontext(ptr %own, ptr %scheduler)
  %result = call i64 @emu.get(i64 T_result)
  ret i64 %result
}

; Runs each thread of the block that can run, and returns how many are not done.
define i64 @emu.run() {
entry:
  %records = call ptr @launch_pointer(i64 L_threads)
  %count = call i64 @emu.launch_field(i64 L_thread_count)
  %scheduler = call ptr @launch_pointer(i64 L_scheduler)
  br label %next
next:
  %i = phi i64 [0, %entry], [%following, %after]
  %left = phi i64 [0, %entry], [%now_left, %after]
  %record = getelementptr [THREAD_FIELDS x i64], ptr %records, i64 %i
  store ptr %record, ptr @thread
  %context = call ptr @thread_pointer(i64 T_context)
  %state = call i64 @emu.get(i64 T_state)
  switch i64 %state, label %after [i64 S_NEW, label %start  i64 S_READY, label %resume]
start:
  call i32 @getcontext(ptr %context)
  %stack = call ptr @thread_pointer(i64 T_stack)
  %stack_slot = getelementptr i8, ptr %context, i64 16
  store ptr %stack, ptr %stack_slot
  %size_slot = getelementptr i8, ptr %context, i64 32
  store i64 STACK_BYTES, ptr %size_slot
  %local = call i64 @emu.get(i64 T_local)
  call void @emu.set(i64 T_top, i64 %local)
  %main = call ptr @launch_pointer(i64 L_entry)
  call void (ptr, ptr, i32, ...) @makecontext(ptr %context, ptr %main, i32 0)
  br label %resume
resume:
  store i64 LOOP_TURNS, ptr @fuel
  call i32 @swapcontext(ptr %scheduler, ptr %context)
  br label %after
after:
  %reason = call i64 @emu.get(i64 T_state)
  %is_left = icmp ne i64 %reason, S_DONE
  %one = zext i1 %is_left to i64
  %now_left = add i64 %left, %one
  %following = add i64 %i, 1
  %has_more = icmp ult i64 %following, %count
  %is_sound = icmp ne i64 %reason, S_FAULT
  %goes_on = and i1 %has_more, %is_sound
  br i1 %goes_on, label %next, label %end
end:
  ret i64 %now_left
}

; A loop gives way now and then, so that a spin lock's holder runs and Ctrl-C is seen.
define void @emu.turn() {
  %fuel = load i64, ptr @fuel
  %less = sub i64 %fuel, 1
  store i64 %less, ptr @fuel
  %is_spent = icmp sle i64 %less, 0
  br i1 %is_spent, label %yield, label %end
yield:
  call i64 @emu.wait(i64 S_READY, i64 0, i64 0, i64 0, i64 0)
  br label %end
end:
  ret void
}

define internal i1 @lies_in(i64 %address, i64 %size, i64 %start, i64 %length) alwaysinline {
  %offset = sub i64 %address, %start
  %room = sub i64 %length, %offset
  %starts_in = icmp ule i64 %offset, %length
  %fits = icmp ule i64 %size, %room
  %both = and i1 %starts_in, %fits
  ret i1 %both
}

define void @emu.index(i64 %index, i64 %extent, i64 %use) {
  %is_inside = icmp ult i64 %index, %extent
  br i1 %is_inside, label %end, label %fault
fault:
  call i64 @emu.wait(i64 S_FAULT, i64 F_INDEX, i64 %index, i64 %extent, i64 %use)
  br label %end
end:
  ret void
}

; Returns the cells that `races` keeps for the bytes, or null.
define ptr @emu.check(ptr %pointer, i64 %size, i64 %alignment, i64 %writes) {
entry:
  %address = ptrtoint ptr %pointer to i64
  %low_bits = sub i64 %alignment, 1
  %excess = and i64 %address, %low_bits
  %is_aligned = icmp eq i64 %excess, 0
  br i1 %is_aligned, label %own, label %fault
own:
  %local = call i64 @emu.get(i64 T_local)
  %top = call i64 @emu.get(i64 T_top)
  %used = sub i64 %top, %local
  %is_own = call i1 @lies_in(i64 %address, i64 %size, i64 %local, i64 %used)
  %regions = call ptr @launch_pointer(i64 L_regions)
  %count = call i64 @emu.launch_field(i64 L_region_count)
  br i1 %is_own, label %next_local, label %next
next_local:
  %above = phi i64 [%top, %own], [%below, %look_local]
  %has_local = icmp ugt i64 %above, %local
  br i1 %has_local, label %look_local, label %fault
look_local:
  %footer_address = sub i64 %above, 24
  %footer_slot = inttoptr i64 %footer_address to ptr
  %footer = load {i64, i64, i64}, ptr %footer_slot, align 1
  %local_start = extractvalue {i64, i64, i64} %footer, 0
  %local_length = extractvalue {i64, i64, i64} %footer, 1
  %below = extractvalue {i64, i64, i64} %footer, 2
  %is_local = call i1 @lies_in(i64 %address, i64 %size, i64 %local_start, i64 %local_length)
  br i1 %is_local, label %end, label %next_local
next:
  %i = phi i64 [0, %own], [%following, %look]
  %has_more = icmp ult i64 %i, %count
  br i1 %has_more, label %look, label %fault
look:
  %slot = getelementptr [4 x i64], ptr %regions, i64 %i
  %region = load [4 x i64], ptr %slot
  %start = extractvalue [4 x i64] %region, 0
  %length = extractvalue [4 x i64] %region, 1
  %writable = extractvalue [4 x i64] %region, 2
  %is_in = call i1 @lies_in(i64 %address, i64 %size, i64 %start, i64 %length)
  %is_allowed = icmp ule i64 %writes, %writable
  %is_good = and i1 %is_in, %is_allowed
  %following = add i64 %i, 1
  br i1 %is_good, label %found, label %next
found:
  %cells_address = extractvalue [4 x i64] %region, 3
  %cells = inttoptr i64 %cells_address to ptr
  %offset = sub i64 %address, %start
  %cell = getelementptr [4 x i64], ptr %cells, i64 %offset
  %is_tracked = icmp ne i64 %cells_address, 0
  %result = select i1 %is_tracked, ptr %cell, ptr null
  ret ptr %result
fault:
  %kind = select i1 %is_aligned, i64 F_OUTSIDE, i64 F_MISALIGNED
  call i64 @emu.wait(i64 S_FAULT, i64 %kind, i64 %address, i64 %size, i64 %writes)
  br label %end
end:
  ret ptr null
}

; Local arrays live apart from the machine's stack. A footer after each holds its start, its
; size and the top before it, so that an overrun is caught at its first element.
define ptr @emu.allocate(i64 %size, i64 %alignment) {
  %top = call i64 @emu.get(i64 T_top)
  %high_bits = sub i64 0, %alignment
  %negated = sub i64 0, %top
  %rounded = and i64 %negated, %high_bits
  %start = sub i64 0, %rounded
  %local = call i64 @emu.get(i64 T_local)
  %with_footer = add i64 %size, 24
  %fits = call i1 @lies_in(i64 %start, i64 %with_footer, i64 %local, i64 LOCAL_BYTES)
  br i1 %fits, label %end, label %fault
fault:
  call i64 @emu.wait(i64 S_FAULT, i64 F_LOCAL_MEMORY, i64 0, i64 0, i64 0)
  br label %end
end:
  %new_top = add i64 %start, %with_footer
  call void @emu.set(i64 T_top, i64 %new_top)
  %pointer = inttoptr i64 %start to ptr
  %footer_slot = getelementptr i8, ptr %pointer, i64 %size
  %one = insertvalue {i64, i64, i64} undef, i64 %start, 0
  %two = insertvalue {i64, i64, i64} %one, i64 %size, 1
  %footer = insertvalue {i64, i64, i64} %two, i64 %top, 2
  store {i64, i64, i64} %footer, ptr %footer_slot, align 1
  ret ptr %pointer
}

; Returns the top of local memory, for the function to restore.
define i64 @emu.enter() {
  %here = alloca i8
  %address = ptrtoint ptr %here to i64
  %stack = call i64 @emu.get(i64 T_stack)
  %room = sub i64 %address, %stack
  %is_deep = icmp slt i64 %room, STACK_MARGIN
  br i1 %is_deep, label %fault, label %end
fault:
  call i64 @emu.wait(i64 S_FAULT, i64 F_RECURSION, i64 0, i64 0, i64 0)
  br label %end
end:
  %top = call i64 @emu.get(i64 T_top)
  ret i64 %top
}
"""


def _source() -> str:
    numbers = {
        "LAUNCH_FIELDS": LAUNCH.itemsize // 8,
        "THREAD_FIELDS": THREAD.itemsize // 8,
        "STACK_BYTES": _STACK_BYTES,
        "STACK_MARGIN": _STACK_MARGIN,
        "LOCAL_BYTES": LOCAL_BYTES,
        "LOOP_TURNS": _LOOP_TURNS_A_SLICE,
    }
    for prefix, record in (("T", THREAD), ("L", LAUNCH)):
        numbers |= {f"{prefix}_{name}": i for i, name in enumerate(record.names or ())}
    for prefix, choices in (("S", State), ("F", Fault)):
        numbers |= {f"{prefix}_{choice.name}": int(choice) for choice in choices}
    return re.sub(r"\b[A-Z]+_\w+", lambda word: str(numbers[word[0]]), _SOURCE + races.SOURCE)


class Threads:
    """The records and stacks of one block's threads. Pages are touched only as they are used."""

    def __init__(self, count: int) -> None:
        count += -count % 32
        each = _CONTEXT_BYTES + _STACK_BYTES + LOCAL_BYTES
        self._memory = mmap.mmap(-1, each * count, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        start = np.frombuffer(self._memory, np.uint8).ctypes.data
        self.records = np.zeros(count, THREAD)
        self.records["index"] = np.arange(count)
        self.records["lane"] = self.records["index"] % 32
        self.records["context"] = start + each * self.records["index"]
        self.records["stack"] = self.records["context"] + _CONTEXT_BYTES
        self.records["local"] = self.records["stack"] + _STACK_BYTES
        self.meetings = np.zeros((count, 32), np.int64)  # when each thread last met each lane


class Fibers:
    """The compiled core, with the threads that blocks use when they run one after another."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise EmulatorError("the CPU emulator needs Linux (or WSL), for its ucontext calls")
        self.library = jit.load(
            _source(), ["emu.run", "emu.launch"], passes=["always_inliner", "instruction_combine"]
        )
        self.run = ctypes.CFUNCTYPE(ctypes.c_int64)(self.library["emu.run"])
        launch = (ctypes.c_char * LAUNCH.itemsize).from_address(self.library["emu.launch"])
        self.launch = np.frombuffer(memoryview(launch), LAUNCH)
        self.threads = Threads(MOST_THREADS)
        self._scheduler = np.zeros(_CONTEXT_BYTES, np.uint8)
        self.launch["scheduler"] = self._scheduler.ctypes.data


fibers = functools.cache(Fibers)
