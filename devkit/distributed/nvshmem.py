"""NVSHMEM, through nvshmem4py."""

from dataclasses import replace
from types import ModuleType

import numpy as np
from cuda import pathfinder
from cuda.core import Buffer, Device
from numba import cuda

from ..memory.sizes import ALIGNMENT, round_up
from ..runtime.arrays import Array
from ..runtime.device import driver
from .agreement import from_first_rank
from .extras import imported
from .groups import ProcessGroup
from .transports import Engine, Exchange

_COLLECTIVES = {
    "all_gather": "uint64_fcollect_on_stream",
    "all_to_all": "uint64_alltoall_on_stream",
}


class NVSHMEM(Engine[Buffer]):
    """NVSHMEM's collectives need symmetric buffers, so this keeps one that only grows."""

    @staticmethod
    def load() -> ModuleType:
        library = imported("nvshmem.core", "nvshmem")
        pathfinder.load_nvidia_dynamic_lib("nvshmem_host")
        return library

    def __init__(self, group: ProcessGroup, device: int | None) -> None:
        super().__init__(group, device)
        self._library, self._device = self.load(), device
        self._bindings = imported("nvshmem.bindings", "nvshmem")
        self._scratch: Buffer | None = None
        self._last_stream = 0
        identity = self._library.get_unique_id(empty=True)
        name = from_first_rank(
            group, "nvshmem", lambda: self._library.get_unique_id()._data.tobytes()
        )
        identity._data.view(np.uint8)[:] = np.frombuffer(name, np.uint8)
        self._library.init(
            Device(device), identity, group.rank, group.nranks, initializer_method="uid"
        )

    def buffers(self, like: Array, *sizes: int) -> list[Array]:
        starts = np.cumsum([0, *(round_up(size, ALIGNMENT) for size in sizes)]).tolist()
        if self._scratch is None or self._scratch.size < starts[-1]:
            self._drop_scratch()
            self._scratch = self._library.buffer(starts[-1])
        if like.stream != self._last_stream:
            cuda.synchronize()
        self._last_stream = like.stream
        whole = Array(
            None,
            like.kind,
            int(self._scratch.handle),
            (),
            (1,),
            np.dtype(np.uint8),
            self._device,
            like.stream,
        )
        return [
            replace(whole, address=whole.address + start, shape=(size,))
            for start, size in zip(starts, sizes, strict=False)
        ]

    def exchange(self, operation: Exchange, sent: Array, received: Array) -> None:
        words, team = received.size // self.group.nranks // 8, self._library.Teams.TEAM_WORLD
        # Others write into this rank's buffer, which its last kernel may still be reading.
        self._bindings.barrier_all_on_stream(sent.stream)
        getattr(self._bindings, _COLLECTIVES[operation])(
            team, received.address, sent.address, words, sent.stream
        )

    def allocate(self, size: int) -> tuple[int, Buffer]:
        memory = self._library.buffer(size)
        return int(memory.handle), memory

    def free(self, allocation: Buffer) -> None:
        self._library.free(allocation)

    def _drop_scratch(self) -> None:
        if self._scratch is not None:
            driver.synchronize(self._last_stream)
            self.free(self._scratch)
            self._scratch = None

    def close(self) -> None:
        self._drop_scratch()
        self._library.finalize()
