"""Repeating a host operation without its checks, which take longer than many a kernel."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from typing_ext.models import WIDEST_ACCESS

from .arrays import Array
from .checks import tracks_gradient
from .fingerprints import READERS, Unrepeatable
from .results import Allocation, empty_beside
from .tiling import Launches

_MOST_REPLAYS = 1024
Results = list[tuple[Array, Allocation]]


@dataclass(frozen=True)
class Outcome:
    """What an operation did. `results` are its new arrays, made beside its first input."""

    source: Array
    results: Results
    launches: Launches


class _Replay:
    """`leading` values change from call to call, and so do the results' addresses."""

    def __init__(self, outcome: Outcome, leading: list[Any]) -> None:
        self._like = replace(outcome.source, owner=None)
        self._allocations = [allocation for _, allocation in outcome.results]
        self._launches: list[tuple[Any, list[Any]]] = []
        for prepared, args in outcome.launches:
            values: list[Any] = []
            READERS[tuple](args, [], values)
            if prepared is None or values[: len(leading)] != leading:
                raise Unrepeatable
            self._launches.append((prepared, values[len(leading) :]))
        self._places = [values.index(array.address, len(leading)) for array, _ in outcome.results]

    def run(self, x: Any, leading: list[Any]) -> list[Any] | None:
        """None if the driver refused, which a full run will mend or report."""
        self._like.owner = x
        try:
            results = [empty_beside(self._like, allocation) for allocation in self._allocations]
        finally:
            self._like.owner = None
        for prepared, rest in self._launches:
            values = leading + rest
            for place, result in zip(self._places, results, strict=True):
                values[place] = result.address
            if prepared.run(values):
                return None
        return [result.owner for result in results]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.replays: dict[tuple[Any, ...], _Replay] = {}


_thread = _PerThread()


def produce(
    operation: Callable[..., Outcome],
    inputs: tuple[Any, ...],
    epilog: Any,
    numbers: tuple[Any, ...],
    outputs: tuple[Any, ...],
    *options: Any,
) -> list[Any]:
    """The new arrays of `operation(*inputs, epilog, *numbers, *outputs, *options)`.

    Its kernel takes the inputs, the epilog and the numbers first, in that order. Any may be None.
    """
    key = [operation, options]
    values: list[Any] = []
    try:
        for value in inputs:
            READERS[type(value)](value, key, values)
        key += [address % WIDEST_ACCESS for address in values]
        for value in (epilog, *numbers):
            READERS[type(value)](value, key, values)
        key.append(any(map(tracks_gradient, (*inputs, *epilog._values(), *outputs))))
        every_value = values.copy()
        for value in outputs:
            READERS[type(value)](value, key, every_value)
        # Whether an output overlaps an input depends on every address.
        if len(every_value) > len(values) or epilog._has_side_outputs():
            key += every_value
        fingerprint = tuple(key)
        replay = _thread.replays.get(fingerprint)
    except (Unrepeatable, TypeError):  # TypeError: a bad option, which the operation names
        fingerprint, replay = (), None
    if replay and (owners := replay.run(inputs[0], values)) is not None:
        return owners
    had_side_outputs = epilog._has_side_outputs()  # The first compile finds that out.
    outcome = operation(*inputs, epilog, *numbers, *outputs, *options)
    is_same = outcome.source.owner is inputs[0] and had_side_outputs == epilog._has_side_outputs()
    if fingerprint and is_same and outcome.launches:
        if len(_thread.replays) >= _MOST_REPLAYS:
            _thread.replays.clear()
        with contextlib.suppress(Unrepeatable):
            _thread.replays[fingerprint] = _Replay(outcome, values)
    return [array.owner for array, _ in outcome.results]
