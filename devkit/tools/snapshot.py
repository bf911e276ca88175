"""Copies of arguments' arrays, to undo what a trial run wrote."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from ..memory.driver import checked
from ..runtime import arrays, driver
from ..runtime.arrays import Array


def arrays_in(value: Any) -> Iterator[Array]:
    """In tuples, lists, dictionaries, epilogs and MX arrays too."""
    if hasattr(value, "_values") and hasattr(value, "_stages"):
        value = value._values()
    elif hasattr(value, "scales"):
        value = value.data, value.scales
    elif hasattr(value, "_parts"):
        value = value._parts()
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
    elif array := arrays.describe(value):
        yield array


class Snapshot:
    def __init__(self, saved: list[Array], stream: int) -> None:
        self._stream = stream
        self._on_host = [(a.as_numpy(), a.as_numpy().copy()) for a in saved if a.device is None]
        self._on_gpu = []
        for device, (start, end) in {(a.device, a.span()) for a in saved if a.device is not None}:
            with driver.on_device(device) as context:
                context.synchronize()
                copy = context.memalloc(end - start)
                driver.copy(int(copy.device_pointer), start, end - start, stream)
            self._on_gpu.append((start, copy, end - start))

    def restore(self) -> None:
        """On the stream, without waiting."""
        for array, copy in self._on_host:
            np.copyto(array, copy)
        for start, copy, size in self._on_gpu:
            checked(api.cuMemcpyAsync, start, int(copy.device_pointer), size, self._stream)
