"""Keeping the emulator usable in a child that is forked while other threads use it.

Only the forking thread lives on in the child, so a lock that another thread held would never be
released. A fork therefore waits for compiles, which always end. It does not wait for a running
kernel, which may not: each launch sets up all its state, so the child needs only a new lock.
"""

import importlib
import os
import sys
import threading

from typing_ext.compat.temporary import compiler_lock, llvm_lock

_WAYS_IN = "devkit.runtime.launch.emulated", "devkit.testing.stand_ins"
launch_lock = threading.Lock()
memory_lock = threading.RLock()
_held = threading.local()


def _before() -> None:
    _held.locks = []
    # Importing a module again waits for a thread that is still importing it.
    if [importlib.import_module(name) for name in _WAYS_IN if name in sys.modules]:
        for lock in (compiler_lock, memory_lock, llvm_lock):
            lock.__enter__()
            _held.locks.append(lock)


def _in_parent() -> None:
    while _held.locks:
        _held.locks.pop().__exit__(None, None, None)


def _in_child() -> None:
    global launch_lock
    launch_lock = threading.Lock()
    _in_parent()


def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
