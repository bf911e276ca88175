"""The device code that follows a schedule, through shared memory."""

import functools
from collections.abc import Iterable

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.hints import DeviceArray, Vector
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import map_lanes

from .butterflies import dft, half_of_dft
from .schedule import WARP, Pass, Schedule, bit_reversed, log2, padded
from .twiddles import TURN, twiddled

_WHOLE_WARP = 0xFFFFFFFF
# The compiler cannot see through this, so it does not keep one call's twiddles for the next.
_opaque = ptx("mov.b32 $0, $1;", np.uint32, np.uint32, portable=lambda x: x)


@inlined
def _spread(number: int, moves: tuple[tuple[int, int], ...]) -> int:
    index = 0
    for i in unroll(len(moves)):
        mask, distance = moves[i]
        index |= (number & mask) << max(distance, 0) >> max(-distance, 0)
    return index


@inlined
def _meet(threads: int) -> None:
    """Wait for the other threads of this transform."""
    if threads <= WARP:
        cuda.syncwarp(_WHOLE_WARP)
    else:
        cuda.syncthreads()


@inlined
def _read(offset: int, slots: DeviceArray, start: int) -> complex:
    return slots[start + offset]  # type: ignore[no-any-return]


@inlined
def _write(z: complex, offset: int, slots: DeviceArray, start: int) -> complex:
    slots[start + offset] = z
    return z


def _offsets(indices: Iterable[int], schedule: Schedule) -> Vector:
    """Return the slots of some indices as a constant vector, of at least two lanes."""
    slots = [padded(index, schedule.period) for index in indices]
    return vector(np.int32, max(len(slots), 2))(*slots)


def _pass(step: Pass, schedule: Schedule) -> DeviceFunction:
    """Make the function that waits for the elements, and does one pass over them."""
    low, moves, is_paired, turns = step.low, step.moves, step.is_paired, step.turns
    first_worker, workers, has_twiddles = step.first_worker, step.workers, step.low > 0
    threads, period = schedule.threads, schedule.period
    bits, unit = step.bits - is_paired, TURN >> low + step.bits
    inputs = _offsets((k << low for k in range(1 << bits)), schedule)
    outputs = _offsets((bit_reversed(k, bits) << low for k in range(1 << bits)), schedule)
    second_half = padded(1 << low + bits, period)
    working_lanes = sum(1 << lane for lane in range(WARP) if lane % threads < workers)

    def work(slots: DeviceArray, row: int, thread: int) -> None:
        _meet(threads)
        if thread & -workers == first_worker:
            is_odd = thread & is_paired
            own = _spread((thread & workers - 1) >> is_paired, moves)
            for turn in unroll(turns):
                first = _spread(turn * workers, moves)
                start = row + padded(own, period) + padded(first, period)
                v = map_lanes(_read, inputs, slots, start)
                if is_paired:
                    high = map_lanes(_read, inputs, slots, start + second_half)
                    v = half_of_dft(v, high, is_odd)
                else:
                    v = dft(v)
                if has_twiddles:
                    phase = ((own | first) & (1 << low) - 1) * unit
                    v = twiddled(v, is_odd * phase, phase << is_paired, not is_paired)
                if is_paired:
                    cuda.syncwarp(working_lanes)  # Each of the pair overwrites what both read.
                map_lanes(_write, v, outputs, slots, start + is_odd * second_half)

    return inlined(work)


def _in_order(first: DeviceFunction, second: DeviceFunction) -> DeviceFunction:
    def both(slots: DeviceArray, row: int, thread: int) -> None:
        first(slots, row, thread)
        second(slots, row, thread)

    return inlined(both)


def _all_passes(schedule: Schedule) -> DeviceFunction:
    steps = [_pass(step, schedule) for step in schedule.passes]
    return functools.reduce(_in_order, steps) if steps else inlined(lambda slots, row, thread: None)


@inlined
def _own_place(pitch: int, threads: int) -> tuple[int, int]:
    """Return the first slot of this thread's transform, and the thread's number in it."""
    # The masks show the compiler that no index is negative, which saves it a test of each.
    return pitch * (cuda.threadIdx.y & 1023), _opaque(cuda.threadIdx.x) & threads - 1


def _one_slice(schedule: Schedule) -> DeviceFunction:
    """Make the transform of a slice, which returns it repeated to the length of the whole."""
    threads, slices, period = schedule.threads, schedule.slices, schedule.period
    pitch = schedule.pitch if schedule.transforms > 1 else 0
    lanes, bits = schedule.size // threads, log2(schedule.size // slices)
    given, inputs = lanes // slices, _offsets(range(lanes // slices), schedule)
    outputs = _offsets((bit_reversed(k, bits) for k in range(lanes)), schedule)
    passes = _all_passes(schedule)

    def transform(v: Vector, part: int, slots: DeviceArray) -> Vector:
        row, thread = _own_place(pitch, threads)
        cuda.syncthreads()  # Any warp may still be reading an earlier transform's results.
        start = row + padded(thread * given, period)
        for k in unroll(given):
            slots[start + inputs[k]] = v[k * slices + part]
        passes(slots, row, thread)
        _meet(threads)
        first = cuda.brev(np.uint32(thread * lanes)) >> 32 - bits
        return map_lanes(_read, outputs, slots, row + padded(first, period))  # type: ignore[no-any-return]

    return inlined(transform)


def _striped(schedule: Schedule) -> DeviceFunction:
    """Make the transform whose first and last pass work on the caller's own registers."""
    threads, period, passes = schedule.threads, schedule.period, _all_passes(schedule)
    pitch = schedule.pitch if schedule.transforms > 1 else 0
    lanes, bits, unit = schedule.size // threads, log2(schedule.size), TURN // schedule.size
    radix = 1 << schedule.last_bits
    turns, inputs = lanes // radix, _offsets(range(radix), schedule)
    outputs = _offsets((bit_reversed(k, log2(lanes)) * threads for k in range(lanes)), schedule)
    starts = _offsets((bit_reversed(turn * threads, bits) for turn in range(turns)), schedule)

    def transform(v: Vector, slots: DeviceArray) -> Vector:
        row, thread = _own_place(pitch, threads)
        v = twiddled(dft(v), 0, thread * unit, True)
        cuda.syncthreads()  # Any warp may still be reading an earlier transform's results.
        map_lanes(_write, v, outputs, slots, row + padded(thread, period))
        passes(slots, row, thread)
        _meet(threads)
        own = row + padded(cuda.brev(np.uint32(thread)) >> 32 - bits, period)
        for turn in unroll(turns):
            results = dft(map_lanes(_read, inputs, slots, own + starts[turn]))
            for k in unroll(radix):
                v = v.replace(k * turns + turn, results[k])
        return v

    return inlined(transform)


def forward_transform(schedule: Schedule) -> DeviceFunction:
    """Make the forward transform of a vector from each thread. One lane comes repeated."""
    if schedule.threads == 1:
        return inlined((lambda v, slots: dft(v)) if schedule.size > 1 else lambda v, slots: v)
    if schedule.is_striped:
        return _striped(schedule)
    one_slice, slices, unit = _one_slice(schedule), schedule.slices, TURN // schedule.size

    def from_slices(v: Vector, slots: DeviceArray) -> Vector:
        total, first = one_slice(v, 0, slots), cuda.threadIdx.x * len(v)
        for part in unroll(1, slices):
            total += twiddled(one_slice(v, part, slots), first * part * unit, part * unit, False)
        return total  # type: ignore[no-any-return]

    return inlined(from_slices if slices > 1 else lambda v, slots: one_slice(v, 0, slots))
