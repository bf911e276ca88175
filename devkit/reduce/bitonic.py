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
from typing_ext.language.repeated import for_each_row
from typing_ext.language.unroll import unroll
from typing_ext.threads.common_slots import common_slots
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
    starts_phase: bool
    scope: _Scope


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
    def outer_scope(self) -> _Scope:
        """The threads among which elements move between their owners and the lowest window."""
        stay = self.lanes == 2**self.window and self.size == 2**self.phases
        return _Scope.THREAD if stay else _Scope.BLOCK

    def slot(self, index: int) -> int:
        """Return where an element lies. The gaps spread a warp's accesses over the banks."""
        return index + (index >> self.window)

    def passes(self) -> tuple[_Pass, ...]:
        """Return the passes. In the first, which has no stages, each worker sorts a run alone."""
        passes = [_Pass(0, 0, False, self.outer_scope)]
        for phase in range(self.window + 1, self.phases + 1):
            for top in range(phase, 0, -self.window):
                low = max(0, top - self.window)
                # Up to this window, a warp keeps to one stretch of the elements.
                scope = _Scope.WARP if max(low, passes[-1].low) <= _WARP_BITS else _Scope.BLOCK
                passes.append(_Pass(low, top - low, top == phase, scope))
        return tuple(passes)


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
    thread_mask = 2 ** (threads - 1).bit_length() - 1
    outer_scope = int(network.outer_scope)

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
    def publish(words: hints.Vector, shared: hints.DeviceArray) -> None:
        cuda.syncthreads()  # Others may still be reading what was here before.
        for k in unroll(lanes):
            shared[own_slot(k)] = words[k]

    @inlined
    def fetch(words: hints.Vector, sources: hints.Vector) -> hints.Vector:
        shared = common_slots(_PADDING, slots, "sort")
        publish(words, shared)
        cuda.syncthreads()
        for k in unroll(lanes):
            words = words.replace(k, shared[sources[k]])
        return words

    @inlined
    def work(
        shared: hints.DeviceArray, low: int, stages: int, starts_phase: int, scope: int
    ) -> None:
        """Do this thread's part of a pass. With no stages, it sorts the window from scratch."""
        _meet(scope)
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

    every_pass = for_each_row(work, network.passes())

    @inlined
    def sort(words: hints.Vector) -> hints.Vector:
        shared = common_slots(_PADDING, slots, "sort")
        publish(words, shared)
        for first in unroll(size, padded_size, threads):
            if first + own_thread() < padded_size:
                shared[slot(first + own_thread(), 0)] = _PADDING
        every_pass(shared)
        _meet(outer_scope)
        for k in unroll(lanes):
            words = words.replace(k, shared[own_slot(k)])
        return words

    return Steps(sort, own_slots, fetch)
