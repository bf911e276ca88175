"""Repeating a host operation without its checks, which take longer than many a kernel."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from typing_ext.codegen.models import WIDEST_ACCESS

from .arrays import Array, arrays_in, require
from .device import driver
from .fingerprints import READERS, Unrepeatable
from .results import Allocation, maker_beside
from .tiling import Launches

_MOST_REPLAYS = 1024
Results = list[tuple[Array, Allocation]]


@dataclass(frozen=True)
class Outcome:
    """What an operation did. `results` and `workspace` are new, and beside its first input."""

    source: Array
    results: Results
    launches: Launches
    workspace: Results = field(default_factory=list)


def _moves(args: Any, starts: dict[int, int], fixed: list[Any]) -> dict[int, tuple[int, int]]:
    """For the address of each array, the source that it follows and its offset from that."""
    moves: dict[int, tuple[int, int]] = {}
    for array in arrays_in(args):
        known = {array.address, require("", array.owner).address}
        bases = known & starts.keys()
        if len(bases) == 1:
            base = bases.pop()
            move = starts[base], array.address - base
            if moves.setdefault(array.address, move) != move:
                raise Unrepeatable
        elif array.size and (bases or known.isdisjoint(fixed)):
            raise Unrepeatable
    return moves


class _Replay:
    """Each of a launch's values is a constant, one of the call's, or an offset from an address."""

    def __init__(self, outcome: Outcome, given: list[Any], fixed: list[Any]) -> None:
        made = outcome.results + outcome.workspace
        self._makers = [maker_beside(outcome.source, allocation) for _, allocation in made]
        self._count = len(outcome.results)
        self._workspace_stream = outcome.source.stream if outcome.workspace else 0
        if self._workspace_stream and driver.is_capturing(self._workspace_stream):
            raise Unrepeatable
        sources = given + [array.address for array, _ in made]
        starts = {
            value: place for place, value in enumerate(sources) if type(value) is int and value
        }
        numbers = {id(value): place for place, value in enumerate(given) if type(value) is not int}
        self._launches: list[tuple[Any, list[Any], list[Any], list[Any]]] = []
        for prepared, args in outcome.launches:
            values: list[Any] = []
            READERS[tuple](args, [], values)
            if prepared is None:
                raise Unrepeatable
            moves = _moves(args, starts, fixed)
            addresses = [
                (i, *moves[v]) for i, v in enumerate(values) if type(v) is int and v in moves
            ]
            copied = [(i, numbers[id(v)]) for i, v in enumerate(values) if id(v) in numbers]
            self._launches.append((prepared, values, addresses, copied))

    def run(self, x: Any, given: list[Any]) -> list[Any] | None:
        """None if the driver refused, which a full run will mend or report."""
        if self._workspace_stream and driver.is_capturing(self._workspace_stream):
            return None
        owners, sources = [], given.copy()
        for make in self._makers:
            owner, address = make(x)
            owners.append(owner)
            sources.append(address)
        for prepared, values, addresses, copied in self._launches:
            for place, source, offset in addresses:
                values[place] = sources[source] + offset
            for place, source in copied:
                values[place] = sources[source]
            if prepared.run(values):
                return None
        return owners[: self._count]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.replays: dict[tuple[Any, ...], _Replay] = {}


_thread = _PerThread()


def forget(operation: Callable[..., Outcome]) -> None:
    """This thread's next call of it runs in full."""
    _thread.replays = {key: r for key, r in _thread.replays.items() if key[0] is not operation}


def produce(
    operation: Callable[..., Outcome],
    inputs: tuple[Any, ...],
    epilog: Any,
    numbers: tuple[Any, ...],
    outputs: tuple[Any, ...],
    *options: Any,
) -> list[Any]:
    """The new arrays of `operation(*inputs, epilog, *numbers, *outputs, *options)`.

    Inputs and outputs may be None. Numbers are NumPy's, and reach a kernel as the very objects.
    """
    key = [operation, options]
    values: list[Any] = []
    try:
        for value in (*inputs, epilog, *numbers):
            if value is None:  # What its reader does, without the call.
                key.append(None)
            else:
                READERS[type(value)](value, key, values)
        for value in values:
            if type(value) is int:
                key.append(value % WIDEST_ACCESS)
        if len(set(values)) < len(values):  # Only which are equal tells them apart.
            key += map(values.index, values)
        addresses: list[Any] = []
        for value in outputs:
            if value is None:
                key.append(None)
            else:
                READERS[type(value)](value, key, addresses)
        # Whether an output overlaps an input depends on every address.
        if addresses or epilog._has_side_outputs():
            key += values + addresses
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
            _thread.replays[fingerprint] = _Replay(outcome, values, addresses)
    return [array.owner for array, _ in outcome.results]
