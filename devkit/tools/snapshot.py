"""Copies of arguments' arrays, to undo what a trial run wrote."""

import numpy as np
from cuda.bindings import driver as api

from ..memory.driver import checked
from ..runtime.arrays import Array
from ..runtime.device import driver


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
        """Put the saved contents back. Copies on a GPU go on the stream, and nothing waits."""
        for array, copy in self._on_host:
            np.copyto(array, copy)
        for start, copy, size in self._on_gpu:
            checked(api.cuMemcpyAsync, start, int(copy.device_pointer), size, self._stream)
