"""Typing and lowering rules that others have added to Numba. No kernel's globals lead to them."""

import inspect
import sys
import threading
from typing import Any

from typing_ext.compat import dependencies

from .origins import Origin, origin_of_file, origin_of_module, stamp

_rules: dict[int | None, list[Any]] = {}
_subjects: list[Any] = []  # keeps each id taken
_lock = threading.Lock()


def _foreign(part: Any, depth: int = 2) -> list[Any]:
    """Numba's decorators keep the user's function in a closure."""
    if inspect.isclass(part):
        module = sys.modules.get(part.__module__)
        return [part] if module and origin_of_module(module) is Origin.USER else []
    if not inspect.isfunction(part):
        return []
    file = part.__code__.co_filename
    if (origin := origin_of_file(file)) is not Origin.KNOWN:
        return [part] if origin is Origin.USER else [(part.__qualname__, *stamp(file))]
    cells = (part.__closure__ or ()) if depth else ()
    return [found for cell in cells for found in _foreign(held_by(cell), depth - 1)]


def held_by(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def refresh() -> None:
    with _lock:
        for subject, parts in dependencies.new_registrations():
            if isinstance(subject, dependencies.Intrinsic):
                continue
            if found := [code for part in parts for code in _foreign(part)]:
                plain = [part for part in parts if isinstance(part, (str, dict, tuple))]
                is_own = inspect.isfunction(subject) and _foreign(subject, depth=0)
                name = getattr(subject, "__qualname__", None)
                _rules.setdefault(id(subject) if is_own else None, []).append((name, plain, found))
                _subjects.append(subject)


def rules_for(function: Any) -> list[Any]:
    """For a user's function; with None, for operators, attributes and all else."""
    return _rules.get(None if function is None else id(function), [])
