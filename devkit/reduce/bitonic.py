"""A bitonic network that sorts a block's 32-bit words, in place in shared memory.

The network's phase p merges sorted runs into runs of 2 ** p, in p stages that each compare elements
whose indices differ in one bit. A *pass* does several stages in registers: a thread takes the
elements whose indices differ only in a *window* of consecutive bits, and writes where it has read.
"""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.types import Vector
from typing_ext.language.unroll import unroll
from typing_ext.threads.block_needs import common_slots
from typing_ext.threads.shuffles import WHOLE_WARP
from typing_ext.vectors.arithmetic import maximum, minimum
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

_WARP_BITS = 5
_FEWEST_WORKERS = 128  # a warp for each of a multiprocessor's schedulers
_PADDING = np.uint32(0xFFFFFFFF)


class _Scope(enum.IntEnum):
    """The threads among which elements move between two steps."""

    THREAD, WARP, BLOCK = range(3)


class _Pass(NamedTuple):
    """The last `stages` stages of the window from bit `low` on, after a barrier for `scope`."""

    low: int
    stages: int
    starts_phase: int
    scope: int


@dataclass(frozen=True)
class Network:
    """How `threads` threads share the sort of their `lanes` words each."""

    threads: int
    lanes: int

    @property
    def size(self) -> int:
        return self.threads * self.lanes

    @property
    def phases(self) -> int:
        """The elements are padded to 2 ** phases, and at least four."""
        return max(2, (self.size - 1).bit_length())

    @property
    def workers(self) -> int:
        """The most threads that work on a pass, which is a power of two."""
        return 1 << self.threads.bit_length() - 1

    @property
    def window(self) -> int:
        """The bits in a window. A wide one saves passes, but takes registers and idles threads."""
        share, widest = 2**self.phases // self.workers, 32 if self.threads <= 256 else 16
        width = max(4, min(share, 32), min(2**self.phases // _FEWEST_WORKERS, widest))
        return width.bit_length() - 1

    @property
    def is_direct(self) -> bool:
        """Whether each thread's own lanes are just what it works on in the lowest window."""
        return self.lanes == 2**self.window and self.size == 2**self.phases

    def slot(self, index: int) -> int:
        """Return where an element lies. The gaps spread a warp's accesses over the banks."""
        return index + (index >> self.window)

    def passes(self) -> tuple[_Pass, ...]:
        """Return the passes that follow the one in which each worker sorts a run by itself."""
        passes = [_Pass(0, 0, False, _Scope.THREAD)]
        for phase in range(self.window + 1, self.phases + 1):
            for top in range(phase, 0, -self.window):
                low = max(0, top - self.window)
                # Up to this window, a warp keeps to one stretch of the elements.
                scope = _Scope.WARP if max(low, passes[-1].low) <= _WARP_BITS else _Scope.BLOCK
                passes.append(_Pass(low, top - low, int(top == phase), int(scope)))
        return tuple(passes[1:])


@specialised
def _merged(v: types.Type, stages: types.Type, is_mirrored: types.Type) -> DeviceFunction:
    """Do the last `stages` stages of a merge on the lanes, whose upper half may come reversed."""
    if not isinstance(v, Vector):
        return lambda v: v
    if v.count == 2:
        return lambda v: concat(minimum(v[0], v[1]), maximum(v[0], v[1]))
    half, level = v.count // 2, v.count.bit_length() - 1

    def merge(v: hints.Vector, stages: int, is_mirrored: bool) -> hints.Vector:
        low, high = v[:half], v[half:][::-1] if is_mirrored else v[half:]
        if stages >= level:
            low, high = minimum(low, high), maximum(low, high)
        return concat(_merged(low, stages, False), _merged(high, stages, False))

    return merge


@specialised
def _sorted(v: Vector) -> DeviceFunction:
    half, stages = v.count // 2, v.count.bit_length() - 1
    if half == 1:
        return lambda v: _merged(v, stages, False)
    return lambda v: _merged(concat(_sorted(v[:half]), _sorted(v[half:])), stages, True)


@inlined
def _meet(scope: int) -> None:
    if scope == _Scope.BLOCK:
        cuda.syncthreads()
    elif scope == _Scope.WARP:
        cuda.syncwarp(WHOLE_WARP)


class Steps(NamedTuple):
    """A network's device functions. Each takes a uint32 vector, and every thread makes the call.

    `sort(words)` returns this thread's share of the sorted words. `own_slots(like)` returns the
    slots of this thread's lanes, and `fetch(words, slots)` the block's words from such slots.
    """

    sort: DeviceFunction
    own_slots: DeviceFunction
    fetch: DeviceFunction


@functools.cache
def steps_of(network: Network) -> Steps:
    threads, lanes, size, workers = network.threads, network.lanes, network.size, network.workers
    window, width, padded_size = network.window, 2**network.window, 2**network.phases
    slots, jobs = network.slot(padded_size - 1) + 1, padded_size // width
    held, turns = vector(np.uint32, width), max(1, jobs // workers)
    passes, has_passes = tuple(map(tuple, network.passes())), bool(network.passes())
    count, thread_mask = len(passes), 2 ** (threads - 1).bit_length() - 1
    outer_scope = int(_Scope.THREAD if network.is_direct else _Scope.BLOCK)

    @inlined
    def own_thread() -> int:
        return cuda.threadIdx.x & thread_mask  # This tells the compiler its range.

    @inlined
    def slot(first: int, offset: int) -> int:
        """Return the slot of `first + offset`, so that a constant offset stays apart."""
        return first + (first >> window) + offset + (offset >> window)

    @inlined
    def own_slot(k: int) -> int:
        first = own_thread() * lanes
        return slot(first + k, 0) if lanes & lanes - 1 else slot(first, k)

    @inlined
    def own_slots(like: hints.Vector) -> hints.Vector:
        for k in unroll(lanes):
            like = like.replace(k, own_slot(k))
        return like

    @inlined
    def publish(words: hints.Vector) -> hints.DeviceArray:
        shared = common_slots(_PADDING, slots, "sort")
        cuda.syncthreads()  # Others may still be reading what was here before.
        for k in unroll(lanes):
            shared[own_slot(k)] = words[k]
        return shared

    @inlined
    def fetch(words: hints.Vector, sources: hints.Vector) -> hints.Vector:
        shared = publish(words)
        cuda.syncthreads()
        for k in unroll(lanes):
            words = words.replace(k, shared[sources[k]])
        return words

    @inlined
    def work(shared: hints.DeviceArray, low: int, stages: int, starts_phase: int) -> None:
        """Do this thread's part of a pass. With no stages, it sorts the window from scratch."""
        if own_thread() < min(jobs, workers):
            for turn in unroll(turns):
                job, below = own_thread() + turn * workers, (1 << low) - 1
                first = (job & ~below) << window | job & below
                # A phase starts by comparing each element of a run with its mirror in the next.
                firsts, v = (first, first ^ below if starts_phase else first), held(0)
                for k in unroll(width):
                    v = v.replace(k, shared[slot(firsts[k >> window - 1], k << low)])
                v = _merged(v, stages, starts_phase != 0) if stages else _sorted(v)
                for k in unroll(width):
                    shared[slot(firsts[k >> window - 1], k << low)] = v[k]

    @inlined
    def sort(words: hints.Vector) -> hints.Vector:
        shared = publish(words)
        for index in range(size + own_thread(), padded_size, threads):
            shared[slot(index, 0)] = _PADDING
        _meet(outer_scope)
        work(shared, 0, 0, 0)
        if has_passes:
            for number in unroll(count):
                low, stages, starts_phase, scope = passes[number]
                _meet(scope)
                work(shared, low, stages, starts_phase)
        _meet(outer_scope)
        for k in unroll(lanes):
            words = words.replace(k, shared[own_slot(k)])
        return words

    return Steps(sort, own_slots, fetch)
