"""Numba freezes a device function's globals when it first lowers it, and reuses that code.

A kernel compiled after they change is not what its key says, so it must not be stored.
"""

import weakref
from typing import Any

from typing_ext.compat import dependencies

from .identity import Identity
from .origins import Origin, Uncacheable, origin_of_file

_digests: weakref.WeakKeyDictionary[Any, set[str | None]] = weakref.WeakKeyDictionary()


def _is_foreign(function: Any) -> bool:
    return origin_of_file(function.__code__.co_filename) is not Origin.KNOWN


def _digest(function: Any) -> str | None:
    try:
        return Identity(function).digest
    except Uncacheable:
        return None


@dependencies.before_lowering_device_functions
def _note(function: Any) -> None:
    if _is_foreign(function):
        _digests.setdefault(function, set()).add(_digest(function))


def is_current(identity: Identity) -> bool:
    """Whether all that Numba has lowered of these functions is what it would lower now."""
    for dispatcher in identity.dispatchers:
        is_unseen = _is_foreign(dispatcher.py_func) and dispatcher.py_func not in _digests
        if is_unseen and dependencies.was_lowered_as_device_function(dispatcher):
            return False  # before devkit was imported
    codes = set(map(id, identity.codes))
    return all(
        digests == {_digest(function)} - {None}
        for function, digests in list(_digests.items())
        if id(function.__code__) in codes
    )
