"""Repeating a host operation without its checks, which take longer than many a kernel."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from typing_ext.formats import Format
from typing_ext.models import WIDEST_ACCESS

from .arrays import Array, empty_beside
from .checks import tracks_gradient
from .fingerprints import READERS, Unrepeatable
from .tiling import Launches

_MOST_REPLAYS = 1024


@dataclass(frozen=True)
class Outcome:
    """What an operation did. Its kernel took `source`, `results`, an epilog and a plan."""

    source: Array
    results: list[tuple[Array, Format]]
    launches: Launches


class _Replay:
    def __init__(self, outcome: Outcome) -> None:
        self._like, self._launches = replace(outcome.source, owner=None), outcome.launches
        self._results = [(array.shape, format) for array, format in outcome.results]

    def run(self, x: Any, values: list[Any]) -> list[Any] | None:
        """None if the driver refused, which a full run will mend or report."""
        self._like.owner = x
        try:
            results = [empty_beside(self._like, *result) for result in self._results]
        finally:
            self._like.owner = None
        values[1:1] = [result.address for result in results]
        for prepared, plan in self._launches:
            if prepared is None or prepared.run([*values, *plan]):
                return None
        return [result.owner for result in results]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.replays: dict[tuple[Any, ...], _Replay] = {}


_thread = _PerThread()


def produce(operation: Callable[..., Outcome], x: Any, epilog: Any, *options: Any) -> list[Any]:
    """The new arrays of `operation(x, epilog, *options)`."""
    key = [operation, options]
    values: list[Any] = []
    try:
        READERS[type(x)](x, key, values)
        READERS[type(epilog)](epilog, key, values)
        key += values[0] % WIDEST_ACCESS, any(map(tracks_gradient, (x, *epilog._values())))
        fingerprint = tuple(key)
        replay = _thread.replays.get(fingerprint)
    except (Unrepeatable, TypeError, IndexError):  # bad arguments, which the operation names
        fingerprint, replay = (), None
    if replay and (owners := replay.run(x, values)):
        return owners
    outcome = operation(x, epilog, *options)
    # Whether a side output overlaps an input depends on addresses, so that is checked each time.
    is_repeatable = fingerprint and outcome.source.owner is x and not epilog._has_side_outputs()
    if is_repeatable and outcome.launches and all(prepared for prepared, _ in outcome.launches):
        if len(_thread.replays) >= _MOST_REPLAYS:
            _thread.replays.clear()
        _thread.replays[fingerprint] = _Replay(outcome)
    return [array.owner for array, _ in outcome.results]
