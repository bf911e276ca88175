"""The event log, allocation sites and the timeline."""

import logging
import sys
import time
from collections import deque
from typing import NamedTuple

logger = logging.getLogger("devkit.memory")

_MOST_SAMPLES = 1_000_000
_LIBRARIES = {"devkit", "typing_ext", "numba", "numba_cuda", "cupy", "torch", "contextlib"}


class Sample(NamedTuple):
    """The figures after one event. `seconds` count from the GPU's first allocation."""

    seconds: float
    live_bytes: int
    mapped_bytes: int


def _callers_line() -> str:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


class Journal:
    """Logs one GPU's events. While tracing, it also keeps their sites and a timeline."""

    def __init__(self, device: int) -> None:
        self._device, self._started = device, time.perf_counter()
        self.is_tracing = False
        self.sites: dict[int, str] = {}
        self.samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)

    def note(self, event: str, address: int, size: int, live: int, mapped: int) -> None:
        if self.is_tracing:
            self.samples.append(Sample(time.perf_counter() - self._started, live, mapped))
            if event == "allocate":
                self.sites[address] = _callers_line()
            elif event == "free":
                self.sites.pop(address, None)
        fields = {"device": self._device, "event": event, "address": address, "size": size}
        fields |= {"live_bytes": live, "mapped_bytes": mapped}
        logger.log(
            logging.DEBUG if address else logging.INFO,
            "GPU %(device)d: %(event)s %(size)d bytes"
            + (" at %(address)#x" if address else "")
            + "; %(live_bytes)d live, %(mapped_bytes)d mapped",
            fields,
            extra=fields,
        )
