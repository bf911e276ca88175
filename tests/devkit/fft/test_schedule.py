"""Every schedule, as data: what it covers, and how it uses the banks of shared memory."""

import collections
import itertools

import pytest

from devkit.fft.schedule import MOST_BYTES, bit_reversed, log2, padded, schedule_for


def first_index(step, number):
    return sum(
        (number & mask) << max(distance, 0) >> max(-distance, 0) for mask, distance in step.moves
    )


def test_every_pass_covers_each_element_once_in_slots_of_its_own():
    shapes = itertools.product(range(1, 14), range(6), (1, 3), (8, 16))
    for bits, lane_bits, transforms, itemsize in shapes:
        if not 1 < 2 ** (bits - lane_bits) <= 1024 / transforms:
            continue
        schedule = schedule_for(1 << bits, 1 << lane_bits, transforms, itemsize)
        if schedule is None:
            assert transforms * itemsize << bits > 128 * 1024
            continue
        size = schedule.size // schedule.slices
        slots = {padded(index, schedule.period) for index in range(size)}
        assert len(slots) == size and max(slots) < schedule.pitch
        assert schedule.slots * itemsize <= MOST_BYTES
        assert sum(step.bits for step in schedule.passes) == log2(size)
        for step in schedule.passes:
            assert step.first_worker + step.workers <= schedule.threads
            assert step.turns == 1 or not step.is_paired
            numbers = range(step.workers * step.turns >> step.is_paired)
            firsts = [first_index(step, number) for number in numbers]
            covered = [first + (k << step.low) for first in firsts for k in range(1 << step.bits)]
            assert sorted(covered) == list(range(size))


@pytest.mark.parametrize("itemsize", [8, 16])
def test_the_usual_shapes_have_no_bank_conflicts(itemsize):
    at_once = 128 // itemsize
    for size, lanes in itertools.product((256, 512, 1024, 2048), (2, 4, 8, 16)):
        schedule, threads = schedule_for(size, lanes, 1, itemsize), range(at_once)
        accesses = [[t * lanes for t in threads]]
        accesses.append([bit_reversed(t * lanes, log2(size)) for t in threads])
        for step in schedule.passes:
            accesses.append([first_index(step, t) for t in threads])
            if step.is_paired:
                odd = 1 << step.low + step.bits - 1
                accesses.append([first_index(step, t // 2) + t % 2 * odd for t in threads])
        for indices in accesses:
            banks = collections.Counter(padded(i, schedule.period) % at_once for i in indices)
            assert max(banks.values()) == 1, (size, lanes, indices)
