"""What users may set, by argument or by environment."""

import os
from dataclasses import dataclass
from typing import Any

from .sizes import Amount, parse_amount

_PREFIX = "DEVKIT_MEMORY_"
_SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True)
_SWITCHES |= dict.fromkeys(("0", "false", "off", "no"), False)


def _parse_switch(name: str, given: Any) -> bool:
    if (written := str(given).strip().lower()) not in _SWITCHES:
        raise ValueError(f"{name} must be true or false (1 or 0), not {given!r:.60}")
    return _SWITCHES[written]


_PARSERS = {
    "limit": parse_amount,
    "cache": parse_amount,
    "initial": parse_amount,
    "guard": _parse_switch,
    "trace": _parse_switch,
}


@dataclass(frozen=True)
class Settings:
    limit: Amount | None = None
    cache: Amount | None = None
    initial: Amount | None = None
    guard: bool = False
    trace: bool = False

    @classmethod
    def read(cls, **arguments: Any) -> "Settings":
        """An argument other than None wins over the environment."""
        variables = {_PREFIX + name.upper(): name for name in _PARSERS}
        given: dict[str, tuple[str, Any]] = {}
        for variable, value in os.environ.items():
            if variable.startswith(_PREFIX) and value:
                if variable not in variables:
                    raise ValueError(f"{variable} is no setting; there are {', '.join(variables)}")
                given[variables[variable]] = variable, value
        given |= {name: (name, value) for name, value in arguments.items() if value is not None}
        values: dict[str, Any] = {name: _PARSERS[name](*pair) for name, pair in given.items()}
        if values.get("limit") == Amount():
            raise ValueError(f"{given['limit'][0]} must be more than 0")
        return cls(**values)

    def in_bytes(self, total_bytes: int) -> tuple[int, int, int]:
        """The limit, the cache ceiling and the initial size on a card."""
        limit = min(self.limit.of(total_bytes), total_bytes) if self.limit else total_bytes
        initial = self.initial.of(total_bytes) if self.initial else 0
        cache = self.cache.of(total_bytes) if self.cache else max(total_bytes // 2, initial)
        for name, bound in (("limit", limit), ("cache", cache)):
            if initial > bound:
                raise ValueError(f"initial is {initial} bytes, more than the {name} of {bound}")
        return limit, cache, initial
