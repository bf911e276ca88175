"""Timing with device events."""

import statistics

from numba import cuda


def _seconds(call, repeats):
    start, end = cuda.event(), cuda.event()
    call()  # The queue is never empty while the clock runs.
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def median_seconds(calls, rounds=9, repeats=20):
    """Return each call's time by name. They take turns, so that a drifting clock favours none."""
    samples = [
        {name: _seconds(call, repeats) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}
