"""What happens when an array that a call writes shares memory with another of its arrays."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ..arrays.array import Array, Buffer


class Role(enum.Enum):
    """How a call uses an array. Threads run in any order, so this decides what may overlap."""

    INPUT = "is read at the place of the result that a thread makes"
    SOURCE = "is read at any place, as a factor of a product is"
    LOOKUP = "is read at places that a stage chooses"
    OUTPUT = "gets a result"
    SIDE_OUTPUT = "is written by a stage at its own place"
    SCATTER = "is written at places that a stage chooses"

    @property
    def is_written(self) -> bool:
        return self in (Role.OUTPUT, Role.SIDE_OUTPUT, Role.SCATTER)


class Declared(NamedTuple):
    name: str
    array: Array
    role: Role


Action = Literal["allow", "copy", "refuse"]


class Hazard(NamedTuple):
    """Two arrays that may overlap. With "copy", kernels read a copy of `other` from before."""

    written: Declared
    other: Declared
    if_same_view: Action
    otherwise: Action
    reason: str


def _rule(writer: Role, other: Role) -> tuple[Action, Action, str]:
    if other is Role.SOURCE:
        return "refuse", "refuse", ", which is still being read"
    if other is Role.LOOKUP:
        return "copy", "copy", ""
    if other.is_written and Role.OUTPUT in (writer, other):
        return "refuse", "refuse", ", and both are written"
    is_scattered_over = writer is Role.SCATTER and other is Role.INPUT
    return (
        "copy" if is_scattered_over else "allow",
        "refuse",
        " without being the same view; copy one",
    )


def hazards_of(declared: Sequence[Declared]) -> Iterator[Hazard]:
    for first, second in itertools.combinations([d for d in declared if d.array.size], 2):
        written, other = (second, first) if second.role.is_written else (first, second)
        if written.role.is_written:
            yield Hazard(written, other, *_rule(written.role, other.role))


def buffers_to_copy(hazards: Iterable[Hazard], bases: Mapping[Buffer, int]) -> list[Buffer]:
    """Refuse the overlaps that would go wrong, and return the buffers that a copy makes safe."""
    copied = set()
    for hazard in hazards:
        specs = hazard.written.array, hazard.other.array
        written, other = (replace(spec, address=bases[spec.owner] + spec.address) for spec in specs)
        if written.overlaps(other):
            action = hazard.if_same_view if written.is_same_view(other) else hazard.otherwise
            if action == "refuse":
                raise ValueError(
                    f"{hazard.written.name} overlaps {hazard.other.name}{hazard.reason}"
                )
            if action == "copy":
                copied.add(other.owner)
    return sorted(copied)
