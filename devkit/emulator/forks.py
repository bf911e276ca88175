"""Keeping the emulator usable in a child that is forked while other threads use it.

Only the forking thread lives on in the child, so a lock that another thread held would never be
released. A fork therefore waits for compiles, which always end, and whose state LLVM keeps. It
does not wait for a kernel, which may never end, or for an import. The child starts those afresh.
"""

import functools
import os
import sys
import threading

from typing_ext.compat.temporary import compiler_lock, llvm_lock

launch_lock = threading.Lock()
memory_lock = threading.RLock()
_AWAITED = compiler_lock, memory_lock, llvm_lock
_had_threads = False


def _before() -> None:
    global _had_threads
    for lock in _AWAITED:
        lock.__enter__()
    _had_threads = threading.active_count() > 1


def _release() -> None:
    for lock in reversed(_AWAITED):
        lock.__exit__(None, None, None)


def _abandon_imports() -> None:
    """Forget the modules that other threads were importing, as if those imports had failed.

    A first launch imports parts of the emulator, of Numba and of NumPy.
    """
    locks = getattr(sys.modules["importlib._bootstrap"], "_module_locks", {})
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


def _renew_property_locks() -> None:
    """Before Python 3.12 each cached property has a lock, and a launch reads several of them."""
    packages = "numba.cuda", "devkit", "typing_ext"
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
    classes = {c for module in modules for c in vars(module).values() if isinstance(c, type)}
    for member in (member for owner in classes for member in vars(owner).values()):
        if type(member) is functools.cached_property:
            vars(member)["lock"] = threading.RLock()


def _in_child() -> None:
    global launch_lock
    launch_lock = threading.Lock()
    _release()
    if _had_threads:
        _abandon_imports()
        if sys.version_info < (3, 12):
            _renew_property_locks()


def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
