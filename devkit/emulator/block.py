"""Running one block: what to do each time that all its threads have stopped."""

import ctypes
import math
import re
from typing import Any

import numpy as np

from typing_ext.compat import kernels

from ..runtime.device.geometry import Dim3
from . import races, warps
from .errors import EmulatorError
from .fibers import LOCAL_BYTES, Fault, Fibers, State
from .program import Program
from .thread_operations import BARRIER_REDUCTIONS

_PRINTED: dict[str, Any] = {
    "lld": ctypes.c_int64,
    "llu": ctypes.c_uint64,
    "d": ctypes.c_int32,
    "f": ctypes.c_double,
    "s": ctypes.c_char_p,
}
_REDUCE: dict[str | None, Any] = {
    None: np.any,
    "popc": np.count_nonzero,
    "and": np.all,
    "or": np.any,
}
_FAULTS = {
    Fault.OUTSIDE: "{verb} {size} bytes outside every array that it may {use}",
    Fault.MISALIGNED: "{verb} {size} bytes at the misaligned address {address:#x}",
    Fault.LOCAL_MEMORY: f"needed more than {LOCAL_BYTES} bytes of local memory",
    Fault.RECURSION: "recursed too deeply",
    Fault.TRAP: "reached a trap, or code whose behaviour is undefined",
}


def _formatted(template_address: int, address: int) -> str:
    def argument(match: re.Match[str]) -> str:
        nonlocal address
        kind = _PRINTED[match[2]]
        address += -address % ctypes.sizeof(kind)
        value = kind.from_address(address).value
        address += ctypes.sizeof(kind)
        return (
            value.decode()
            if isinstance(value, bytes)
            else format(value, match[1] + "f" * (match[2] == "f"))
        )

    return re.sub(
        rf"%(\+?)({'|'.join(_PRINTED)})", argument, ctypes.string_at(template_address).decode()
    )


class Block:
    def __init__(self, fibers: Fibers, program: Program, shape: Dim3, checks_races: bool) -> None:
        count = math.prod(shape)
        self._fibers, self._program, self._threads = fibers, program, fibers.threads[:count]
        self._states = self._threads["state"]
        self._warps = fibers.threads[: -(-count // 32) * 32].reshape(-1, 32)
        self._warps["state"] = State.DONE  # stays so for the lanes that the last warp lacks
        for axis, indices in zip("zyx", np.indices(shape[::-1]).reshape(3, -1), strict=True):
            self._threads[axis] = indices
        fibers.launch["thread_count"] = count
        self._meetings = fibers.meetings[: self._warps.size] if checks_races else None
        self._clock = fibers.launch["clock"]
        # The order of accesses is kept in 32 bits, so each launch starts its clock again.
        self._clock[0] = self._threads["fence_time"] = fibers.meetings[:count] = 0

    def _tick(self) -> Any:
        self._clock += 1
        return self._clock[0]

    def run(self) -> None:
        self._states[:], self._threads["posts"] = State.NEW, 0
        launch = self._fibers.launch
        launch["start_time"] = launch["barrier_time"] = self._tick()
        while self._fibers.run():
            self._raise_from_kernel()
            self._advance()
        self._raise_from_kernel()

    def _first(self, chosen: Any) -> Any:
        return self._threads[np.flatnonzero(chosen)[0]]

    def _name(self, thread: Any) -> str:
        return f"thread {thread[['x', 'y', 'z']].item()}"

    def _place(self, thread: Any) -> str:
        block = self._fibers.launch[["block_x", "block_y", "block_z"]].item()
        source = f"{self._program.file}, line {thread['line']}"
        return f"{self._program.name} ({source}): {self._name(thread)} of block {block!r}"

    def _raise_from_kernel(self) -> None:
        if (
            self._program.raises
            and (raised := (self._states == State.DONE) & (self._threads["a"] > 0)).any()
        ):
            thread = self._first(raised)
            kind, args = kernels.raised_exception(self._program.lowered, int(thread["a"]))
            raise kind(": ".join([self._place(thread), *map(str, args[:1])]), *args[1:])

    def _advance(self) -> None:
        present = np.bincount(self._states, minlength=len(State))
        if present[State.FAULT]:
            raise self._fault(self._first(self._states == State.FAULT))
        if present[State.PRINT]:
            printing = self._states == State.PRINT
            print(
                "".join(_formatted(*pair) for pair in self._threads[printing][["a", "b"]].tolist()),
                end="",
            )
            self._states[printing] = State.READY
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
        if not (self._states == State.READY).any():
            self._pass_barrier()

    def _fault(self, thread: Any) -> EmulatorError:
        if thread["mask"] == Fault.RACE:
            other, line = races.unpack(int(thread["a"]))
            own, others = (("read", "wrote")[thread["b"] >> bit & 1] for bit in (0, 1))
            return EmulatorError(
                f"race on shared memory in {self._place(thread)} {own} an element that "
                f"{self._name(self._threads[other])} {others} on line {line}, with no "
                "syncthreads or syncwarp between them"
            )
        verb, use = ("wrote", "write") if thread["c"] else ("read", "read")
        what = _FAULTS[Fault(thread["mask"])].format(
            verb=verb, use=use, size=thread["b"], address=thread["a"]
        )
        return EmulatorError(f"{self._place(thread)} {what}")

    def _pass_barrier(self) -> None:
        threads, is_done = self._threads, self._states == State.DONE
        first = self._first(~is_done)
        if (in_warp_operation := self._states >= State.SYNC_WARP).any():
            thread = self._first(in_warp_operation)
            raise EmulatorError(
                f"divergent barrier in {self._place(thread)} waits in a warp operation for lanes "
                f"of the mask {thread['mask']:#x} that wait elsewhere"
            )
        elsewhere = ~is_done & (
            (threads["site"] != first["site"]) | (threads["line"] != first["line"])
        )
        if elsewhere.any():
            other = self._first(elsewhere)
            raise self._divergence(
                first, f"{self._name(other)} waits at another, on line {other['line']}"
            )
        # Threads that return early stop counting, as on a GPU. So do those that end in the call
        # that holds the barrier, which may have returned early too. Others went around it.
        if is_done.any() and self._program.return_lines is not None:
            went_around = (
                is_done
                & (threads["a"] <= 0)
                & ~np.isin(threads["line"], [*self._program.return_lines, first["line"]])
            )
            if went_around.any():
                raise self._divergence(
                    first, f"{self._name(self._first(went_around))} went around it"
                )
        threads["result"] = _REDUCE[BARRIER_REDUCTIONS[first["a"]]](threads["b"][~is_done])
        self._states[~is_done] = State.READY
        self._fibers.launch["barrier_time"] = self._tick()

    def _divergence(self, waiting: Any, other: str) -> EmulatorError:
        return EmulatorError(
            f"divergent barrier in {self._place(waiting)} waits at syncthreads, and {other}"
        )
