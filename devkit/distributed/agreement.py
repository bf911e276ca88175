"""Ranks compare notes before any data moves, so that all raise the same error and none waits."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .groups import ProcessGroup

Result = TypeVar("Result")
Terms = dict[str, object]  # The values must be what JSON can hold.
_NOTE_BYTES, _MESSAGE_CHARACTERS = 1024, 240
_ERRORS = {kind.__name__: kind for kind in (ValueError, TypeError, ImportError, MemoryError)}


def _exchanged(group: ProcessGroup, note: Terms) -> list[dict[str, Any]]:
    """Send this rank's note to all, and return every rank's."""
    text = json.dumps(note, ensure_ascii=False).encode(errors="replace")
    if len(text) > _NOTE_BYTES:
        text = json.dumps({"error": "ValueError", "message": "its arguments are too long"}).encode()
    received = np.empty((group.nranks, _NOTE_BYTES), np.uint8)
    group.all_gather(
        np.frombuffer(bytearray(text.ljust(_NOTE_BYTES)), np.uint8), received.reshape(-1)
    )
    return [json.loads(row.tobytes()) for row in received]


def agree(
    group: ProcessGroup, call: str, prepare: Callable[[], tuple[Result, Terms]]
) -> tuple[Result, list[Any]]:
    """Run `prepare`, which checks this rank's arguments and names the terms that all must share.

    Returns its result, and each rank's term "own", which may differ. If it raises on any rank, or
    the terms differ, every rank raises the same error.
    """
    cause = None
    try:
        result, terms = prepare()
        note = {"call": call, **terms}
    except Exception as error:
        kind = next((name for name, k in _ERRORS.items() if isinstance(error, k)), "")
        cause, note = error, {"error": kind, "message": str(error)[:_MESSAGE_CHARACTERS]}
    notes = _exchanged(group, note)
    for rank, other in enumerate(notes):
        if "error" in other:
            raise _ERRORS.get(other["error"], RuntimeError)(
                f"rank {rank}: {other['message']}"
            ) from cause
    for rank, other in enumerate(notes):
        for name, value in notes[0].items():
            if name != "own" and other[name] != value:
                raise ValueError(
                    f"ranks disagree on the {name}: "
                    f"rank 0 has {value}, and rank {rank} has {other[name]}"
                )
    return result, [other.get("own") for other in notes]


def on_every_rank(group: ProcessGroup, call: str, action: Callable[[], Result]) -> Result:
    """Return the action's result. If it raises on one rank, this raises on all."""
    return agree(group, call, lambda: (action(), {}))[0]


def from_first_rank(group: ProcessGroup, call: str, make: Callable[[], bytes]) -> bytes:
    """Return on every rank the bytes that `make` gives on rank 0."""
    own = agree(group, call, lambda: (None, {"own": make().hex() if group.rank == 0 else None}))[1]
    return bytes.fromhex(own[0])
