"""How a block shares out a transform, as plain data.

The transform is done in place in shared memory, by decimation in frequency. Each pass takes one
*digit* of the elements' indices, from the highest down, and the results end in bit-reversed order.
A thread writes only where it has read, so a pass needs one barrier.
"""

import itertools
from dataclasses import dataclass

from typing_ext.codegen.define import host_and_device

WARP = 32
MOST_BYTES = 40 * 1024  # This leaves the rest of the kernel 8 KB of static shared memory.
MOST_SLICES = 4
_BYTES_IN_ALL_BANKS = 128


def log2(power: int) -> int:
    return power.bit_length() - 1


def bit_reversed(index: int, bits: int) -> int:
    """Return the lowest `bits` bits of an index, in reverse order."""
    return sum((index >> bit & 1) << bits - 1 - bit for bit in range(bits))


@host_and_device
def padded(index: int, period: int) -> int:
    """Return the slot of an element, which is additive over indices that share no bit.

    Bit i of the index moves the slot by an odd multiple of 2 ** (i % period), which is that bit's
    *colour*. Threads whose indices differ in bits of different colours use different banks.
    """
    slot = 0
    for shift in range(0, 15, period):
        slot += index >> shift
    return slot


@dataclass(frozen=True)
class Pass:
    """The butterflies over the `bits` bits of the index from bit `low` on.

    Bit i of a butterfly's number is bit `places[i]` of its elements' indices. If `is_paired`, two
    neighbouring threads read the same butterfly, which is a broadcast, and each makes half of its
    results. The `workers` threads from `first_worker` on take `turns` butterflies each.
    """

    low: int
    bits: int
    is_paired: bool
    places: tuple[int, ...]
    first_worker: int
    workers: int
    turns: int

    @property
    def moves(self) -> tuple[tuple[int, int], ...]:
        """The masks and shifts to the left that turn a butterfly's number into an index."""
        masks = {0: 0}
        for bit, place in enumerate(self.places):
            masks[place - bit] = masks.get(place - bit, 0) | 1 << bit
        return tuple((mask, distance) for distance, mask in masks.items())


@dataclass(frozen=True)
class Schedule:
    """The plan for `transforms` transforms of `size` elements, each by `threads` threads.

    What does not fit in shared memory goes through it in `slices` interleaved slices, and the
    `passes` transform one slice. Each transform has `pitch` slots, padded by `period`.

    If it `is_striped`, a thread's lanes lie `threads` apart. The highest digit is then done in
    registers before the passes, and the lowest, of `last_bits`, in registers after them.
    """

    size: int
    threads: int
    transforms: int
    slices: int
    period: int
    pitch: int
    passes: tuple[Pass, ...]
    is_striped: bool = False
    last_bits: int = 0

    @property
    def slots(self) -> int:
        return self.transforms * self.pitch


def _digits(bits: int, most: int) -> list[int]:
    """Split `bits` as evenly as possible. The last pass has no twiddles, so it takes the most."""
    count = (bits + most - 1) // most
    return [(bits + i) // count for i in range(count)]


def _places(spare: list[int], period: int, last_colour: int) -> tuple[int, ...]:
    """Order the bits outside a digit so that the first have every colour, `last_colour` last."""
    of_colour = {place % period: place for place in reversed(spare)}
    first = sorted(of_colour.values(), key=lambda place: (place % period == last_colour, place))
    return *first, *(place for place in spare if place not in first)


def _passes(size: int, threads: int, widest: int, period: int, span: range) -> tuple[Pass, ...]:
    """Plan the `span` of an index's bits in as few passes as `widest` elements a thread allow."""
    lanes, low, passes = size // threads, span.stop, []
    # Wide butterflies leave threads idle. That is free only where whole warps are idle.
    width = max(lanes, min(widest, lanes * (4 if threads > WARP else 2)))
    for number, bits in enumerate(_digits(len(span), log2(width) + 1)):
        low -= bits
        spare, radix = [*range(low), *range(low + bits, log2(size))], 1 << bits
        # A pair's results differ in the digit's top bit, whose colour its neighbours must avoid.
        top_colour = (low + bits - 1) % period
        others = {place % period for place in spare} - {top_colour}
        has_room = len(others) >= min(period - 1, len(spare))
        gains = radix > max(lanes, 2) and (threads <= WARP or radix >= widest)
        is_paired = radix > width or (gains and has_room)
        jobs = size // radix * (2 if is_paired else 1)
        workers = min(jobs, threads)
        # Passes take turns among the warps, which spreads them over the schedulers.
        first_worker = number * workers % threads if workers >= WARP else 0
        places = _places(spare, period, top_colour if is_paired else -1)
        passes.append(Pass(low, bits, is_paired, places, first_worker, workers, jobs // workers))
    return tuple(passes)


def schedule_for(
    size: int, lanes: int, transforms: int, itemsize: int, is_striped: bool = False
) -> Schedule | None:
    """Return the schedule for elements of `itemsize` bytes, or None if they are too many."""
    threads, bank_bits = size // lanes, log2(_BYTES_IN_ALL_BANKS // itemsize)
    if threads == 1:
        return Schedule(size, threads, transforms, 1, 1, 0, ())
    # Where a transform has few threads, the next transforms supply the higher colours. That takes
    # more padding, so the full period, with some bank conflicts, is the second choice.
    periods = min(bank_bits, log2(threads)), bank_bits
    is_striped = is_striped and lanes > 1  # With one lane the layouts are the same.
    counts = [
        1 << i for i in range(log2(1 if is_striped else min(MOST_SLICES, lanes, threads)) + 1)
    ]
    last_bits = log2(min(lanes, threads)) if is_striped else 0
    for period, slices in itertools.product(periods, counts):
        pitch = padded(size // slices - 1, period) + 1
        if period < bank_bits:
            pitch += (threads - pitch) % (2 * threads)
        if transforms * pitch * itemsize <= MOST_BYTES:
            # A butterfly takes at most 32 registers, or 16 beside a slice.
            widest = 128 // itemsize // min(slices, 2)
            span = range(last_bits, log2(threads if is_striped else size // slices))
            passes = _passes(size // slices, threads, widest, period, span)
            return Schedule(
                size, threads, transforms, slices, period, pitch, passes, is_striped, last_bits
            )
    return None
