"""Environment variables that are 0 or 1."""

import os
from collections.abc import Callable


def switch(name: str, default: bool) -> Callable[[], bool]:
    """Return a function that reads the variable as it is now."""
    key = os.environ.encodekey(name)

    def read() -> bool:
        # os.environ finds a name missing by an exception, which would slow a repeated call.
        if key not in getattr(os.environ, "_data", (key,)) or not (value := os.environ.get(name)):
            return default
        if value not in ("0", "1"):
            raise ValueError(f"{name} must be 0 or 1, not {value!r:.60}")
        return value == "1"

    return read
