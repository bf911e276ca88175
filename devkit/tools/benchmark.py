"""`benchmark`, which measures how long a call keeps the GPU busy."""

import contextlib
import operator
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cuda.bindings import driver as api
from numba import cuda

from ..memory.driver import checked
from ..memory.sizes import ceil_div
from ..runtime.arrays import reading
from ..runtime.device import driver
from ..runtime.device.target import uses_gpu

_MOST_REPEATS = 100_000
_HOST_SECONDS_HIDDEN = 200e-6  # by the work that goes in front of each call
_FILLED_BYTES_A_SECOND = 2e12


@dataclass(frozen=True)
class Timing:
    """The `median`, `fastest` and `slowest` of the `samples` that `benchmark` timed, in seconds."""

    median: float
    fastest: float
    slowest: float
    samples: tuple[float, ...] = field(repr=False)

    def __str__(self) -> str:
        median, fastest, slowest = (1e6 * t for t in (self.median, self.fastest, self.slowest))
        return f"{median:.1f} us ({fastest:.1f} to {slowest:.1f}, {len(self.samples)} calls)"


def _on_host(call: Callable[[], object], setup: Callable[[], object]) -> float:
    setup()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _on_gpu(
    call: Callable[[], object],
    setup: Callable[[], object],
    repeats: int,
    flush_l2: bool,
    stream: driver.StreamLike | None,
) -> list[float]:
    context = cuda.current_context()
    handle = (
        reading.current_stream(context.device.id)
        if stream is None
        else driver.stream_handle(stream)
    )
    size = 2 * context.device.L2_CACHE_SIZE
    fills = ceil_div(int(_HOST_SECONDS_HIDDEN * _FILLED_BYTES_A_SECOND), size) if flush_l2 else 0
    scratch = context.memalloc(size) if flush_l2 else None
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(api.cuStreamSynchronize, handle)

        def recorded() -> api.CUevent:
            event = checked(api.cuEventCreate, 0)
            cleanup.callback(api.cuEventDestroy, event)
            checked(api.cuEventRecord, event, handle)
            return event

        pairs = []
        for _ in range(repeats):
            setup()
            for _ in range(fills):
                checked(api.cuMemsetD8Async, int(scratch.device_pointer), 0, size, handle)  # type: ignore[union-attr]
            start = recorded()
            call()
            pairs.append((start, recorded()))
        driver.synchronize(handle)
        return [checked(api.cuEventElapsedTime, *pair) / 1e3 for pair in pairs]


def benchmark(
    call: Callable[[], object],
    *,
    repeats: int = 25,
    warmup: int = 3,
    flush_l2: bool = True,
    setup: Callable[[], object] | None = None,
    stream: driver.StreamLike | None = None,
) -> Timing:
    """Time a call between device events. The emulator is timed on the host's clock.

    Args:
        call: A function of no arguments that starts work on the GPU.
        repeats: How many calls to time.
        warmup: How many untimed calls come first, which also compile the kernels.
        flush_l2: Whether to flush the L2 cache before each call.
        setup: A function that runs, untimed, before each call.
        stream: The stream that the call works on. It defaults to torch's or CuPy's current one.

    Returns:
        A `Timing`, in seconds.

    Raises:
        TypeError: `call` is not callable.
        ValueError: `repeats` or `warmup` is out of range.

    Example:
        print(dk.benchmark(lambda: dk.apply(x, dk.gelu)).median)
    """
    if not callable(call):
        raise TypeError(f"call must be a function of no arguments, not {type(call).__name__}")
    for name, count, least in (("repeats", repeats, 1), ("warmup", warmup, 0)):
        if not least <= operator.index(count) <= _MOST_REPEATS:
            raise ValueError(f"{name} must be {least} to {_MOST_REPEATS}, not {count}")
    setup = setup or (lambda: None)
    for _ in range(warmup):
        _on_host(call, setup)
    if uses_gpu():
        samples = _on_gpu(call, setup, repeats, flush_l2, stream)
    else:
        samples = [_on_host(call, setup) for _ in range(repeats)]
    return Timing(statistics.median(samples), min(samples), max(samples), tuple(samples))
