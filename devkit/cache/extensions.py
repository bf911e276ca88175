"""Collects the rules that others have added to Numba, since no kernel's globals lead to them."""

import functools
import threading
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType

from typing_ext.compat import dependencies

from .origins import Origin, origin_of_class, origin_of_file, stamp, stamp_of_module

_rules: dict[int | None, list[object]] = {}
_subjects: list[object] = []  # keeps each id taken
_lock = threading.Lock()


def _origin(part: object) -> Origin:
    """Return whose code a callable runs. Anything else counts as KNOWN."""
    if isinstance(part, FunctionType):
        return origin_of_file(part.__code__.co_filename)
    if isinstance(part, type):
        return origin_of_class(part)
    if isinstance(part, functools.partial):
        return _origin(part.func)
    if isinstance(part, MethodType):
        return _origin(part.__func__)
    if isinstance(part, functools._lru_cache_wrapper):
        return _origin(part.__wrapped__)
    return origin_of_class(type(part)) if callable(part) else Origin.KNOWN


def _unwrapped(parts: list[object], depth: int = 2) -> Iterator[object]:
    """Yield the parts and what Numba's decorators keep in closures, such as a user's function."""
    for part in parts:
        yield part
        if depth and isinstance(part, FunctionType) and _origin(part) is Origin.KNOWN:
            yield from _unwrapped([held_by(cell) for cell in part.__closure__ or ()], depth - 1)


def _stamped(part: object) -> object:
    """Return a user's code as it is, and a name and a file's stamp for an installed package's."""
    if _origin(part) is Origin.USER:
        return part
    if isinstance(part, FunctionType):
        return part.__qualname__, stamp(part.__code__.co_filename)
    return getattr(part, "__qualname__", None), stamp_of_module(part.__module__)


def held_by(cell: CellType) -> object:
    """Return the value in a closure's cell, or None if the cell is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def refresh() -> None:
    """Take in the rules that were registered since the last call."""
    with _lock:
        for subject, given in dependencies.new_registrations():
            if isinstance(subject, dependencies.Intrinsic):
                continue
            parts = list(_unwrapped(given))
            if found := [part for part in parts if _origin(part) is not Origin.KNOWN]:
                plain = [part for part in given if isinstance(part, (dict, tuple))]
                names = [part for part in parts if isinstance(part, (str, bool))]
                is_own = isinstance(subject, FunctionType) and _origin(subject) is not Origin.KNOWN
                code = found if is_own else list(map(_stamped, found))
                rule = getattr(subject, "__qualname__", None), plain, names, code
                _rules.setdefault(id(subject) if is_own else None, []).append(rule)
                _subjects.append(subject)


def rules_for(function: FunctionType | None) -> list[object]:
    """Return the rules for a user's function, or with None those for operators and all else."""
    return _rules.get(None if function is None else id(function), [])
