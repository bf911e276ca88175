"""Replacing attributes for the length of a `with` block. `patches.py` has the lasting patches."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite.binding import ffi
from numba.cuda.core.compiler_lock import global_compiler_lock

compiler_lock = global_compiler_lock
llvm_lock = ffi.lib._lock
_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute, and afterwards put back what the owner itself had under that name."""
    before = vars(owner) if name == "__dict__" else vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def wrapped(
    owner: object, name: str, wrapper: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """Replace a function with `wrapper`, which gets the original and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **keywords: Any) -> object:
        return wrapper(original, *args, **keywords)

    return replaced(owner, name, replacement)


class SharedContext:
    """A context that is set up by the first to enter it, and undone by the last to leave.

    Its blocks may nest, and may overlap in several threads. It changes state under the compiler's
    lock, so that no compile sees half of the change.
    """

    def __init__(self, set_up: Callable[[], Iterator[None]]) -> None:
        self._set_up = contextlib.contextmanager(set_up)
        self._undo, self._users = contextlib.ExitStack(), 0

    def __enter__(self) -> None:
        with compiler_lock:
            if not self._users:
                self._undo.enter_context(self._set_up())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with compiler_lock:
            self._users -= 1
            if not self._users:
                self._undo.close()
