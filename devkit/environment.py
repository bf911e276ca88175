"""The DEVKIT_* environment variables, and the one parser of switches and sizes.

Values may be in any letter case, and a variable that is empty counts as unset. Arguments that take
the same text, such as `dk.memory.install(limit="2G")`, go through the same functions.
"""

import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Generic, Literal, SupportsIndex, TypeVar

T = TypeVar("T")

_SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True)
_SWITCHES |= dict.fromkeys(("0", "false", "off", "no"), False)
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}
_SIZE = re.compile(r"([0-9]{1,24}|[0-9]{0,24}\.[0-9]{1,24}) *(%|[a-z]{0,3})")


@dataclass(frozen=True)
class Amount:
    """A number of bytes, or a share of the card."""

    bytes: int = 0
    share: Fraction = Fraction(0)

    def of(self, total_bytes: int) -> int:
        """Return the amount in bytes, on a card that has `total_bytes`."""
        return self.bytes + int(self.share * total_bytes)


def _normalised(given: object) -> str:
    return str(given).strip().lower()


def _refusal(name: str, expected: str, given: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {given!r:.60}")


def parse_switch(name: str, given: object) -> bool:
    """Return the truth of a word such as "on" or "0". Errors call the setting `name`."""
    if (word := _normalised(given)) not in _SWITCHES:
        raise _refusal(name, "true or false (or 1 or 0, on or off, yes or no)", given)
    return _SWITCHES[word]


def _amount_of(given: object) -> Amount | None:
    if isinstance(given, str):
        if written := _SIZE.fullmatch(_normalised(given)):
            number, unit = Fraction(written[1]), written[2]
            if unit == "%" and number <= 100:
                return Amount(share=number / 100)
            if unit in _UNITS and (_UNITS[unit] > 1 or "." not in written[1]):
                return Amount(int(number * _UNITS[unit]))
    elif isinstance(given, SupportsIndex) and not isinstance(given, bool):
        return Amount(size) if (size := operator.index(given)) >= 0 else None
    return None


def parse_amount(name: str, given: object) -> Amount:
    """Return the amount that an integer, or text such as "2G", "512mb" or "80%", stands for.

    K, M, G and T count in 1024s, as KiB does. Only kB, MB, GB and TB count in thousands.
    """
    if (amount := _amount_of(given)) is None:
        expected = "a whole number of bytes, a size such as '2G' or '512 MiB', or a share of the "
        raise _refusal(name, expected + "card up to '100%'", given)
    return amount


def _is_off(given: object) -> bool:
    return isinstance(given, str) and _SWITCHES.get(_normalised(given)) is False


def _parse_amount_or_off(name: str, given: object) -> Amount:
    return Amount() if _is_off(given) else parse_amount(name, given)


def _parse_limit(name: str, given: object) -> Amount:
    if (amount := parse_amount(name, given)) == Amount():
        raise ValueError(f"{name} must be more than 0")
    return amount


def _parse_disk_size(name: str, given: object) -> int:
    amount = Amount() if _is_off(given) else _amount_of(given)
    if amount is None or "%" in str(given):
        raise _refusal(name, "a size such as '2G' or '512 MiB', or 0", given)
    return amount.bytes


def _parse_device(name: str, given: object) -> Literal["cpu", "cuda"]:
    if (word := _normalised(given)) not in ("cpu", "cuda"):
        raise _refusal(name, "'cpu' or 'cuda'", given)
    return "cpu" if word == "cpu" else "cuda"


def _parse_folder(name: str, given: object) -> Path:
    return Path(os.path.expanduser(str(given)))


class Variable(Generic[T]):
    """An environment variable. `parse(name, text)` gives its value, or raises ValueError."""

    def __init__(self, name: str, parse: Callable[[str, object], T], default: T) -> None:
        self.name, self.parse, self.default = name, parse, default
        self._key = os.environ.encodekey(name)

    def read(self) -> T:
        """Return the value that the variable has now, or the default if it is unset."""
        # os.environ finds a name missing by an exception, which would slow a repeated call.
        if self._key not in getattr(os.environ, "_data", (self._key,)):
            return self.default
        text = os.environ.get(self.name, "")
        return self.parse(self.name, text) if text.strip() else self.default


DEVICE = Variable[Literal["cpu", "cuda"] | None]("DEVKIT_DEVICE", _parse_device, None)
NATIVE = Variable("DEVKIT_NATIVE", parse_switch, True)
AUTOTUNE = Variable("DEVKIT_AUTOTUNE", parse_switch, True)
FORCE_FP32 = Variable("DEVKIT_FORCE_FP32", parse_switch, False)
CHECK_RACES = Variable("DEVKIT_CHECK_RACES", parse_switch, True)
CACHE_DIR = Variable[Path | None]("DEVKIT_CACHE_DIR", _parse_folder, None)
CACHE_SIZE = Variable("DEVKIT_CACHE_SIZE", _parse_disk_size, 2**30)
MEMORY_LIMIT = Variable[Amount | None]("DEVKIT_MEMORY_LIMIT", _parse_limit, None)
MEMORY_CACHE = Variable[Amount | None]("DEVKIT_MEMORY_CACHE", _parse_amount_or_off, None)
MEMORY_INITIAL = Variable[Amount | None]("DEVKIT_MEMORY_INITIAL", _parse_amount_or_off, None)
MEMORY_GUARD = Variable("DEVKIT_MEMORY_GUARD", parse_switch, False)
MEMORY_TRACE = Variable("DEVKIT_MEMORY_TRACE", parse_switch, False)

VARIABLES = {v.name: v for v in list(globals().values()) if isinstance(v, Variable)}


def names_in_use(prefix: str = "DEVKIT_") -> list[str]:
    """Return the names of the variables that are set, with any that devkit does not know."""
    return sorted(name for name, text in os.environ.items() if name.startswith(prefix) and text)
