"""The benchmarks by name."""

from dataclasses import dataclass, field

BENCHMARKS = {}


@dataclass(frozen=True)
class Measurement:
    """`microseconds` has devkit's time and each peer's, and `outcomes` results that are no times.

    `ratio` is None where there is no target to hold it against.
    """

    ratio: float | None
    meaning: str
    microseconds: dict
    outcomes: dict = field(default_factory=dict)

    @classmethod
    def of_seconds(cls, ratio, meaning, seconds):
        return cls(ratio, meaning, {name: time * 1e6 for name, time in seconds.items()})


def benchmark(function):
    """The function checks its results, then times them, and returns a Measurement."""
    BENCHMARKS[function.__name__] = function
    return function
