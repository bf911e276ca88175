"""Numba freezes a device function's globals when it first lowers it, and reuses that code.

It keeps what an `@overload` or `@intrinsic` function returned in the same way. A kernel that is
compiled after those globals change is not what its key says, so it must not be stored.
"""

import weakref
from collections.abc import Iterable
from types import FunctionType

from typing_ext.compat import dependencies, types

from .identity import Identity
from .origins import Origin, Uncacheable, origin_of_file

_digests: weakref.WeakKeyDictionary[FunctionType, set[str | None]] = weakref.WeakKeyDictionary()


def _is_foreign(function: FunctionType) -> bool:
    return origin_of_file(function.__code__.co_filename) is not Origin.KNOWN


def _digest(function: FunctionType) -> str | None:
    try:
        return Identity(function).digest
    except Uncacheable:
        return None


def _note(function: object) -> None:
    if isinstance(function, FunctionType) and _is_foreign(function):
        _digests.setdefault(function, set()).add(_digest(function))


dependencies.before_freezing_globals(_note)
# What these read before devkit was imported is unknown.
_digests.update(
    (definition, {None})
    for definition in dependencies.definitions_with_results()
    if isinstance(definition, FunctionType) and _is_foreign(definition)
)


def _holds_module(given: Iterable[types.Type]) -> bool:
    return any(
        _holds_module(item) if isinstance(item, types.BaseTuple) else isinstance(item, types.Module)
        for item in given
    )


def is_current(identity: Identity) -> bool:
    """Return whether all that Numba has lowered of these functions is what it would lower now."""
    for dispatcher in identity.dispatchers:
        is_unseen = _is_foreign(dispatcher.py_func) and dispatcher.py_func not in _digests
        if is_unseen and dependencies.was_lowered_as_device_function(dispatcher):
            return False  # before devkit was imported
        if any(map(_holds_module, dispatcher.overloads)):
            return False  # Its own digest does not cover what it read from that argument.
    codes = set(map(id, identity.codes))
    return all(
        digests == {_digest(function)} - {None}
        for function, digests in list(_digests.items())
        if id(function.__code__) in codes
    )
