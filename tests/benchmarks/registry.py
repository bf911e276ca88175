"""The benchmarks by name."""

from dataclasses import dataclass

BENCHMARKS = {}


@dataclass(frozen=True)
class Measurement:
    """`microseconds` has devkit's time and each peer's. `ratio` is None for a plain time."""

    ratio: float | None
    meaning: str
    microseconds: dict

    @classmethod
    def of_seconds(cls, ratio, meaning, seconds):
        return cls(ratio, meaning, {name: time * 1e6 for name, time in seconds.items()})


def benchmark(function):
    """The function checks its results, then times them, and returns a Measurement."""
    BENCHMARKS[function.__name__] = function
    return function
