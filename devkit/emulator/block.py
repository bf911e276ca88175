"""Running one block: what to do each time that all its threads have stopped."""

from collections.abc import Callable

import numpy as np

from ..runtime.device.geometry import Dim3
from . import faults, printing, races, warps
from .errors import EmulatorError
from .fibers import Fault, Flags, Record, State, Threads, Words, fibers
from .heap import Heap
from .program import Program
from .thread_operations import Barrier

_REDUCTIONS: dict[int, Callable[[Words], int | np.generic]] = {
    Barrier.POPC: np.count_nonzero,
    Barrier.AND: np.all,
}
_NAMED_BARRIERS = 16


class Block:
    """The threads of one block. `start` begins a block of the grid, and `step` moves it on."""

    def __init__(
        self, threads: Threads, program: Program, shape: Dim3, checks_races: bool, heap: Heap | None
    ) -> None:
        count = shape[0] * shape[1] * shape[2]
        self._fibers, self._program, self._heap = fibers(), program, heap
        self._owner, self._threads = threads, threads.records[:count]
        self._states = self._threads["state"]
        self._warps = threads.records[: count + -count % 32].reshape(-1, 32)
        self._warps["state"] = State.DONE  # This stays so for the lanes that the last warp lacks.
        for axis, indices in zip("zyx", np.indices(shape[::-1]).reshape(3, -1), strict=True):
            self._threads[axis] = indices
        self._meetings = threads.meetings[: self._warps.size] if checks_races else None
        self._clock = self._fibers.launch["clock"]
        self._threads["fence_time"] = self._threads["line"] = threads.meetings[:count] = 0
        self._fibers.launch[["threads", "thread_count", "meetings"]] = (
            threads.records.ctypes.data,
            count,
            threads.meetings.ctypes.data,
        )
        self.waits_for_grid = False

    def _tick(self) -> np.int64:
        self._clock += 1
        return self._clock[0]

    def start(self) -> None:
        self._states[:], self._threads["posts"], self._threads["returned"] = State.NEW, 0, 0
        self._arrivals = np.zeros(_NAMED_BARRIERS, np.int64)
        launch = self._fibers.launch
        launch["start_time"] = launch["barrier_time"] = self._tick()

    def step(self) -> bool:
        """Run each thread until it stops, and serve those that wait. Return whether any is left."""
        is_unfinished = bool(self._fibers.run())
        self._raise_from_kernel()
        if is_unfinished:
            self._advance()
        return is_unfinished

    def pass_barrier(self) -> None:
        """Let the threads that wait at a barrier go on."""
        self._states[self._states == State.BARRIER] = State.READY
        self._fibers.launch["barrier_time"], self.waits_for_grid = self._tick(), False

    def stranded(self, other: Dim3) -> EmulatorError:
        """Return the error for a grid-wide barrier that the block `other` will never reach."""
        waiting = self._place(self._first(self._states == State.BARRIER))
        return EmulatorError(
            f"divergent barrier in {waiting} waits for the whole grid, and block {other} has ended"
        )

    def _first(self, chosen: Flags) -> Record:
        return self._threads[np.flatnonzero(chosen)[0]]

    def _name(self, thread: Record) -> str:
        return f"thread {thread[['x', 'y', 'z']].item()!r}"

    def _place(self, thread: Record) -> str:
        block = self._fibers.launch[["block_x", "block_y", "block_z"]].item()
        source = f" ({self._program.file}, line {thread['line']})" if self._program.file else ""
        return f"{self._program.name}{source}: {self._name(thread)} of block {block!r}"

    def _raise_from_kernel(self) -> None:
        exception_of = self._program.exception_of
        if (
            exception_of
            and (raised := (self._states == State.DONE) & (self._threads["a"] > 0)).any()
        ):
            thread = self._first(raised)
            kind, args = exception_of(int(thread["a"]))
            raise kind(": ".join([self._place(thread), *map(str, args[:1])]), *args[1:])

    def _serve(self, state: State, serve: Callable[[int, int], int]) -> None:
        asking = self._states == state
        requests = self._threads[asking][["a", "b"]].tolist()
        self._threads["result"][asking] = [serve(*request) for request in requests]
        self._states[asking] = State.READY

    def _advance(self) -> None:
        present = np.bincount(self._states, minlength=len(State))
        if present[State.FAULT]:
            raise self._fault(self._first(self._states == State.FAULT))
        if present[State.PRINT]:
            self._serve(State.PRINT, printing.print_call)
        if present[State.HEAP] and self._heap:
            self._serve(State.HEAP, self._heap.serve)
        if present[State.ACTIVE_MASK :].any():
            if (strays := warps.outside_own_mask(self._warps)).any():
                thread = self._first(strays)
                raise EmulatorError(
                    f"{self._place(thread)} is not in the mask {thread['mask']:#x} "
                    "that it gave a warp operation"
                )
            met = warps.complete(self._warps)
            if self._meetings is not None:
                np.copyto(self._meetings, self._tick(), where=warps.lanes_of(met))
        if present[State.BARRIER]:
            self._serve_named_barriers()
        if not (self._states == State.READY).any():
            self._meet_at_barrier()

    def _serve_named_barriers(self) -> None:
        threads = self._threads
        named = (self._states == State.BARRIER) & (threads["a"] >= Barrier.SYNC)
        for number, count in set(threads[named][["b", "c"]].tolist()):
            here = named & (threads["b"] == number)
            if not 0 < number < _NAMED_BARRIERS or count % 32 or not 0 < count <= self._warps.size:
                raise EmulatorError(
                    f"{self._place(self._first(here))} named barrier {number} for {count} threads; "
                    "it takes a number from 1 to 15, and whole warps of the block"
                )
            passing = here & (threads["a"] == Barrier.ARRIVE)
            self._arrivals[number] += np.count_nonzero(passing)
            if self._arrivals[number] + np.count_nonzero(waiting := here & ~passing) >= count:
                self._arrivals[number] -= count - min(np.count_nonzero(waiting), count)
                passing[np.flatnonzero(waiting)[:count]] = True
            self._states[passing] = State.READY

    def _fault(self, thread: Record) -> EmulatorError:
        if thread["mask"] != Fault.RACE:
            return EmulatorError(f"{self._place(thread)} {faults.describe(thread)}")
        other, line = races.unpack(int(thread["a"]))
        own, others = (("read", "wrote")[thread["b"] >> bit & 1] for bit in (0, 1))
        return EmulatorError(
            f"race on shared memory in {self._place(thread)} {own} an element that "
            f"{self._name(self._threads[other])} {others} on line {line}, with no "
            "syncthreads or syncwarp between them"
        )

    def _meet_at_barrier(self) -> None:
        threads, is_done = self._threads, self._states == State.DONE
        first = self._first(~is_done)
        if (in_warp_operation := self._states >= State.SYNC_WARP).any():
            thread = self._first(in_warp_operation)
            raise EmulatorError(
                f"divergent barrier in {self._place(thread)} waits in a warp operation for lanes "
                f"of the mask {thread['mask']:#x} that wait elsewhere"
            )
        if (stuck := ~is_done & (threads["a"] == Barrier.SYNC)).any():
            thread = self._first(stuck)
            raise EmulatorError(
                f"divergent barrier in {self._place(thread)} waits at barrier {thread['b']} "
                f"for {thread['c']} threads, and no more can come"
            )
        elsewhere = ~is_done & (
            (threads["site"] != first["site"]) | (threads["line"] != first["line"])
        )
        if elsewhere.any():
            other = self._first(elsewhere)
            raise self._divergence(
                first, f"{self._name(other)} waits at another, on line {other['line']}"
            )
        # Threads that return early or raise stop counting, as on a GPU. So do those that end in
        # the call that holds the barrier, which may have returned early too. Others went around it.
        if is_done.any() and (return_lines := self._program.return_lines()) is not None:
            went_around = (
                is_done
                & (threads["returned"] != 0)
                & ~np.isin(threads["line"], [*return_lines, first["line"]])
            )
            if went_around.any():
                raise self._divergence(
                    first, f"{self._name(self._first(went_around))} went around it"
                )
        if first["a"] == Barrier.GRID:
            self.waits_for_grid = True
        else:
            threads["result"] = _REDUCTIONS.get(first["a"], np.any)(threads["b"][~is_done])
            self.pass_barrier()

    def _divergence(self, waiting: Record, other: str) -> EmulatorError:
        barrier = "a grid-wide barrier" if waiting["a"] == Barrier.GRID else "syncthreads"
        return EmulatorError(
            f"divergent barrier in {self._place(waiting)} waits at {barrier}, and {other}"
        )
