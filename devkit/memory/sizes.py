"""Numbers of bytes: rounded, and as people write them."""

import operator
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

ALIGNMENT = 512

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
_WRITTEN = re.compile(r"([0-9]{1,24}(?:\.[0-9]{1,24})?) ?(%|[a-z]{0,3})")


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


@dataclass(frozen=True)
class Amount:
    """A number of bytes, or a share of the card."""

    bytes: int = 0
    share: Fraction = Fraction(0)

    def of(self, total_bytes: int) -> int:
        return self.bytes + int(self.share * total_bytes)


def parse_amount(name: str, given: Any) -> Amount:
    if isinstance(given, str):
        if written := _WRITTEN.fullmatch(given.strip().lower()):
            number, unit = Fraction(written[1]), written[2]
            if unit == "%" and number <= 100:
                return Amount(share=number / 100)
            if unit in _UNITS and (_UNITS[unit] > 1 or "." not in written[1]):
                return Amount(int(number * _UNITS[unit]))
    elif hasattr(given, "__index__") and not isinstance(given, bool) and given >= 0:
        return Amount(operator.index(given))
    raise ValueError(
        f"{name} must be a whole number of bytes, a size such as '2 GiB' or '512mb', "
        f"or a share of the card up to '100%', not {given!r:.60}"
    )
