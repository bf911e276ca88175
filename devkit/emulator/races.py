"""The native check for races on shared memory, which `fibers` compiles with its core.

Each shared byte has a cell: its last write, its first and last read since the barrier, and its
value. An access races with one of those unless a barrier, an operation of their warp or the
other thread's fence lies between them. A write that changes nothing races with nothing.
"""

import enum


class Access(enum.IntFlag):
    READ, WRITE, ATOMIC = 0, 1, 2


CELL_BYTES = 32


def unpack(stamp: int) -> tuple[int, int]:
    """Return the thread and the line of a stamp, which records one access.

    Bit 10 says that the access was atomic, and bit 11 that another thread wrote the same value.
    The high word is the time.
    """
    return stamp & 1023, stamp >> 12 & 0xFFFFF


SOURCE = """
define internal i1 @races_with(i64 %stamp, i64 %own) {
entry:
  %time = lshr i64 %stamp, 32
  %barrier = call i64 @emu.launch_field(i64 L_barrier_time)
  %is_recent = icmp uge i64 %time, %barrier
  %other = and i64 %stamp, 1023
  %me = and i64 %own, 1023
  %is_other = icmp ne i64 %other, %me
  %excuses = or i64 %own, 2048
  %common = and i64 %stamp, %excuses
  %excuse = and i64 %common, 3072
  %lacks_excuse = icmp eq i64 %excuse, 0
  %is_foreign = and i1 %is_recent, %is_other
  %may_race = and i1 %is_foreign, %lacks_excuse
  br i1 %may_race, label %look, label %ordered
look:
  %records = call ptr @launch_pointer(i64 L_threads)
  %fence_slot = getelementptr [THREAD_FIELDS x i64], ptr %records, i64 %other, i64 T_fence_time
  %fence = load i64, ptr %fence_slot
  %meetings = call ptr @launch_pointer(i64 L_meetings)
  %lane = and i64 %other, 31
  %meeting_slot = getelementptr [32 x i64], ptr %meetings, i64 %me, i64 %lane
  %meeting = load i64, ptr %meeting_slot
  %distance = xor i64 %other, %me
  %is_same_warp = icmp ult i64 %distance, 32
  %met = select i1 %is_same_warp, i64 %meeting, i64 0
  %is_after_meeting = icmp uge i64 %time, %met
  %is_after_fence = icmp uge i64 %time, %fence
  %races = and i1 %is_after_meeting, %is_after_fence
  ret i1 %races
ordered:
  ret i1 false
}

; It also publishes what the warp's other lanes did before this thread last met them.
define void @emu.fence() {
entry:
  %now = call i64 @emu.tick()
  call void @emu.set(i64 T_fence_time, i64 %now)
  %me = call i64 @emu.get(i64 T_index)
  %first = and i64 %me, -32
  %records = call ptr @launch_pointer(i64 L_threads)
  %meetings = call ptr @launch_pointer(i64 L_meetings)
  br label %next
next:
  %lane = phi i64 [0, %entry], [%following, %next]
  %other = add i64 %first, %lane
  %slot = getelementptr [THREAD_FIELDS x i64], ptr %records, i64 %other, i64 T_fence_time
  %before = load i64, ptr %slot
  %meeting_slot = getelementptr [32 x i64], ptr %meetings, i64 %me, i64 %lane
  %meeting = load i64, ptr %meeting_slot
  %is_later = icmp ugt i64 %meeting, %before
  %latest = select i1 %is_later, i64 %meeting, i64 %before
  store i64 %latest, ptr %slot
  %following = add i64 %lane, 1
  %has_more = icmp ult i64 %following, 32
  br i1 %has_more, label %next, label %end
end:
  ret void
}

; Bit 0 of `verbs` says that this thread wrote, and bit 1 that the other did.
define internal void @compare(ptr %slot, i64 %own, i64 %verbs) {
  %stamp = load i64, ptr %slot
  %races = call i1 @races_with(i64 %stamp, i64 %own)
  br i1 %races, label %fault, label %end
fault:
  call i64 @emu.wait(i64 S_FAULT, i64 F_RACE, i64 %stamp, i64 %verbs, i64 0)
  br label %end
end:
  ret void
}

define internal void @note_read(ptr %cell, i64 %own) alwaysinline {
  call void @compare(ptr %cell, i64 %own, i64 2)
  %first_slot = getelementptr i64, ptr %cell, i64 1
  %last_slot = getelementptr i64, ptr %cell, i64 2
  %first = load i64, ptr %first_slot
  %time = lshr i64 %first, 32
  %barrier = call i64 @emu.launch_field(i64 L_barrier_time)
  %is_old = icmp ult i64 %time, %barrier
  %slot = select i1 %is_old, ptr %first_slot, ptr %last_slot
  store i64 %own, ptr %slot
  ret void
}

define internal void @note_write(ptr %cell, i64 %own, i8 %value) alwaysinline {
  %value_slot = getelementptr i64, ptr %cell, i64 3
  %recorded = load i8, ptr %value_slot
  %stamp = load i64, ptr %cell
  %time = lshr i64 %stamp, 32
  %start = call i64 @emu.launch_field(i64 L_start_time)
  %is_unwritten = icmp ult i64 %time, %start
  %before = select i1 %is_unwritten, i8 -1, i8 %recorded
  %changes = icmp ne i8 %before, %value
  br i1 %changes, label %changed, label %same
changed:
  %first_slot = getelementptr i64, ptr %cell, i64 1
  %last_slot = getelementptr i64, ptr %cell, i64 2
  call void @compare(ptr %cell, i64 %own, i64 3)
  call void @compare(ptr %first_slot, i64 %own, i64 1)
  call void @compare(ptr %last_slot, i64 %own, i64 1)
  store i64 %own, ptr %cell
  store i8 %value, ptr %value_slot
  ret void
same:
  %is_second = call i1 @races_with(i64 %stamp, i64 %own)
  %flag = select i1 %is_second, i64 2048, i64 0
  %agreed = or i64 %stamp, %flag
  store i64 %agreed, ptr %cell
  ret void
}

; After an access. `cells` is what emu.check gave: null outside shared memory.
define void @emu.track(ptr %cells, ptr %pointer, i64 %size, i64 %access) {
entry:
  %is_shared = icmp ne ptr %cells, null
  br i1 %is_shared, label %begin, label %end
begin:
  %now = call i64 @emu.launch_field(i64 L_clock)
  %line = call i64 @emu.get(i64 T_line)
  %me = call i64 @emu.get(i64 T_index)
  %time_bits = shl i64 %now, 32
  %line_bits = shl i64 %line, 12
  %atomic = and i64 %access, 2
  %atomic_bit = shl i64 %atomic, 9
  %high = or i64 %time_bits, %line_bits
  %low = or i64 %atomic_bit, %me
  %own = or i64 %high, %low
  %writes = trunc i64 %access to i1
  br label %next
next:
  %i = phi i64 [0, %begin], [%following, %read], [%following, %write]
  %following = add i64 %i, 1
  %cell = getelementptr [4 x i64], ptr %cells, i64 %i
  %has_more = icmp ult i64 %i, %size
  br i1 %has_more, label %byte, label %end
byte:
  br i1 %writes, label %write, label %read
read:
  call void @note_read(ptr %cell, i64 %own)
  br label %next
write:
  %place = getelementptr i8, ptr %pointer, i64 %i
  %value = load i8, ptr %place
  call void @note_write(ptr %cell, i64 %own, i8 %value)
  br label %next
end:
  ret void
}
"""
