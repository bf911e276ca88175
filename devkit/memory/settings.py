"""What users may set, by argument or by environment."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from .. import environment
from ..environment import Amount, Variable

T = TypeVar("T")
_PREFIX = "DEVKIT_MEMORY_"


class Sizes(NamedTuple):
    """The settings that are sizes, in bytes on one card."""

    limit: int
    cache: int
    initial: int


def _chosen(variable: Variable[T], argument: object) -> T:
    if argument is None:
        return variable.read()
    return variable.parse(variable.name.removeprefix(_PREFIX).lower(), argument)


def _refuse_misspelt_variables() -> None:
    known = [name for name in environment.VARIABLES if name.startswith(_PREFIX)]
    for name in environment.names_in_use(_PREFIX):
        if name not in known:
            raise ValueError(f"{name} is no setting; there are {', '.join(known)}")


@dataclass(frozen=True)
class Settings:
    """The arguments of `install`, parsed. None stands for a default that depends on the card."""

    limit: Amount | None = None
    cache: Amount | None = None
    initial: Amount | None = None
    guard: bool = False
    trace: bool = False

    @classmethod
    def read(cls, **arguments: object) -> "Settings":
        """Return the settings in force. An argument other than None wins over its variable."""
        _refuse_misspelt_variables()
        return cls(
            _chosen(environment.MEMORY_LIMIT, arguments.get("limit")),
            _chosen(environment.MEMORY_CACHE, arguments.get("cache")),
            _chosen(environment.MEMORY_INITIAL, arguments.get("initial")),
            _chosen(environment.MEMORY_GUARD, arguments.get("guard")),
            _chosen(environment.MEMORY_TRACE, arguments.get("trace")),
        )

    def in_bytes(self, total_bytes: int) -> Sizes:
        """Return the sizes for a card, or raise ValueError if they contradict each other."""
        limit = min(self.limit.of(total_bytes), total_bytes) if self.limit else total_bytes
        initial = self.initial.of(total_bytes) if self.initial else 0
        cache = self.cache.of(total_bytes) if self.cache else max(total_bytes // 2, initial)
        for name, bound in (("limit", limit), ("cache", cache)):
            if initial > bound:
                raise ValueError(f"initial is {initial} bytes, more than the {name} of {bound}")
        return Sizes(limit, cache, initial)
