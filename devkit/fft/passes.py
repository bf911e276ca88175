"""The device code that follows a schedule, through shared memory."""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, Vector
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.threads.block_needs import common_slots
from typing_ext.vectors.classes import vector

from .butterflies import dft, half_of_dft
from .schedule import WARP, Pass, Schedule, log2, padded
from .twiddles import TURN, twiddled

_WHOLE_WARP = 0xFFFFFFFF
# The compiler cannot see through this, so it does not keep one call's twiddles for the next.
_opaque = ptx("mov.b32 $0, $1;", np.uint32, np.uint32, portable=lambda x: x)


@inlined
def _reversed(index: int, bits: int) -> int:
    """Return the lowest `bits` bits of an index, in reverse order."""
    return cuda.brev(np.uint32(index)) >> 32 - bits


@inlined
def _spread(number: int, moves: tuple[tuple[int, int], ...]) -> int:
    index = 0
    for i in unroll(len(moves)):
        mask, distance = moves[i]
        index |= (number & mask) << max(distance, 0) >> max(-distance, 0)
    return index


@inlined
def _meet(threads: int) -> None:
    if threads <= WARP:
        cuda.syncwarp(_WHOLE_WARP)
    else:
        cuda.syncthreads()


@inlined
def _read(v: Vector, slots: DeviceArray, start: int, first: int, low: int, period: int) -> Vector:
    """Fill the lanes of `v` with the elements at the index `first`, and every 2 ** low on."""
    for k in unroll(len(v)):
        v = v.replace(k, slots[start + padded(first + (k << low), period)])
    return v


def _pass(step: Pass, schedule: Schedule, format: Format) -> DeviceFunction:
    """Make the function that waits for the elements, and does one pass over them."""
    low, moves, is_paired, turns = step.low, step.moves, step.is_paired, step.turns
    first_worker, workers = step.first_worker, step.workers
    threads, period = schedule.threads, schedule.period
    bits, has_twiddles = step.bits - is_paired, low > 0
    width, unit = 1 << bits, TURN >> low + step.bits
    held = vector(format.dtype, width)
    working_lanes = sum(1 << lane for lane in range(WARP) if lane % threads < workers)

    def work(slots: DeviceArray, row: int, thread: int) -> None:
        _meet(threads)
        if thread & -workers == first_worker:
            is_odd = thread & is_paired
            own = _spread((thread & workers - 1) >> is_paired, moves)
            start = row + padded(own, period)
            for turn in unroll(turns):
                first = _spread(turn * workers, moves)
                v = _read(held(0), slots, start, first, low, period)
                if is_paired:
                    high = _read(v, slots, start, width << low, low, period)
                    cuda.syncwarp(working_lanes)  # Each of the pair overwrites what both read.
                    v = half_of_dft(v, high, is_odd)
                    start += is_odd * padded(width << low, period)
                else:
                    v = dft(v)
                if has_twiddles:
                    phase = ((own | first) & (1 << low) - 1) * unit
                    v = twiddled(v, is_odd * phase, phase << is_paired, not is_paired)
                for k in unroll(width):
                    slots[start + padded(first + (_reversed(k, bits) << low), period)] = v[k]

    return inlined(work)


def _in_order(first: DeviceFunction, second: DeviceFunction) -> DeviceFunction:
    def both(slots: DeviceArray, row: int, thread: int) -> None:
        first(slots, row, thread)
        second(slots, row, thread)

    return inlined(both)


@functools.cache
def forward_transform(schedule: Schedule, format: Format) -> DeviceFunction:
    """Make the forward transform of a vector from each thread. One lane comes in a vector of two."""
    if schedule.threads == 1:
        return dft if schedule.size > 1 else inlined(lambda v: v)
    threads, slices, period = schedule.threads, schedule.slices, schedule.period
    pitch, transforms = schedule.pitch, schedule.transforms
    lanes, bits, unit = schedule.size // threads, log2(schedule.size // slices), TURN // schedule.size
    passes = functools.reduce(_in_order, (_pass(step, schedule, format) for step in schedule.passes))
    given, count, is_sliced = lanes // slices, transforms * pitch, slices > 1
    # Calls may share a buffer if all wait for the whole block, or give a warp the same part of it.
    users = "fft" if threads > WARP else f"fft_of_{threads}_threads"

    def transform(v: Vector) -> Vector:
        slots, total = common_slots(v[0], count, users), v
        row = pitch * cuda.threadIdx.y if transforms > 1 else 0
        for part in unroll(slices):
            thread = _opaque(cuda.threadIdx.x) & threads - 1
            _meet(threads)  # Others may still be reading what was here before.
            start = row + padded(thread * given, period)
            for k in unroll(given):
                slots[start + padded(k, period)] = v[k * slices + part]
            passes(slots, row, thread)
            _meet(threads)
            start, result = row + padded(_reversed(thread * lanes, bits), period), v
            for k in unroll(lanes):
                result = result.replace(k, slots[start + padded(_reversed(k, bits), period)])
            if is_sliced and part > 0:
                result = total + twiddled(result, thread * lanes * part * unit, part * unit, False)
            total = result
        return total

    return inlined(transform)
