"""Memory that a captured CUDA graph uses, kept for as long as the graph exists.

A graph replays the addresses that it saw during its capture. Memory that was freed afterwards
belongs to the next array, which every replay would then overwrite.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from cuda.bindings import driver as api
from numba import cuda

from ...memory.driver import checked

# The driver reports a graph's end on a thread of its own, which must not wait for the GIL. So it
# calls a C function that only releases a lock, and `release_finished` tries that lock later.
_python = ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", _python))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", _python)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", _python))
_RELEASE_LOCK = ctypes.cast(_python.PyThread_release_lock, ctypes.c_void_p).value


@dataclass
class Capture:
    """What one graph holds. `lock` stays locked until the graph and its instances are gone."""

    lock: int
    owners: list[object] = field(default_factory=list)
    _workspaces: dict[int, cuda.MemoryPointer] = field(default_factory=dict)

    def workspace(self, stream: int, size: int) -> int:
        """Return the address of `size` bytes, which all operations on that stream share."""
        memory = self._workspaces.get(stream)
        if memory is None or memory.size < size:
            memory = self._workspaces[stream] = cuda.current_context().memalloc(size)
            self.owners.append(memory)
        return int(memory.device_pointer)


_captures: dict[int, Capture] = {}
_changing = threading.Lock()


def _capture_on(stream: int) -> Capture:
    _, number, graph, *_ = checked(api.cuStreamGetCaptureInfo, stream)
    with _changing:
        if int(number) not in _captures:
            _acquire(lock := _new_lock(), 0)
            flag = api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            token = checked(api.cuUserObjectCreate, lock, api.CUhostFn(_RELEASE_LOCK), 1, flag)
            move = api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            checked(api.cuGraphRetainUserObject, graph, token, 1, move)
            _captures[int(number)] = Capture(lock)
        return _captures[int(number)]


def release_finished() -> None:
    """Let go of the memory of graphs that have been destroyed."""
    with _changing:
        for number in [n for n, capture in _captures.items() if _acquire(capture.lock, 0)]:
            _free_lock(_captures.pop(number).lock)


@contextlib.contextmanager
def capturing(stream: int) -> Iterator[Capture]:
    """Give the capture that `stream` is in, and allow allocations, which a capture forbids."""
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(api.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        with cuda.defer_cleanup():  # Freeing memory would end the capture.
            release_finished()
            yield _capture_on(stream)
    finally:
        api.cuThreadExchangeStreamCaptureMode(mode)
