"""NCCL, through nccl4py."""

from types import ModuleType
from typing import NamedTuple, Protocol

from cuda import pathfinder
from cuda.core import Buffer

from ..runtime.arrays import Array, staging
from .agreement import from_first_rank
from .extras import imported
from .groups import ProcessGroup
from .transports import Engine, Exchange, seen_as_bytes


class _Window(Protocol):
    def close(self) -> None: ...


class _Registered(NamedTuple):
    """Symmetric memory. It has no window where NCCL does not support them."""

    memory: Buffer
    window: _Window | None


class NCCL(Engine[_Registered]):
    @staticmethod
    def load() -> ModuleType:
        library = imported("nccl.core", "nccl")
        pathfinder.load_nvidia_dynamic_lib("nccl")
        return library

    def __init__(self, group: ProcessGroup, device: int | None) -> None:
        super().__init__(group, device)
        self._library, self._device = self.load(), device
        name = from_first_rank(group, "nccl", lambda: bytes(self._library.get_unique_id()))
        identity = self._library.UniqueId.from_bytes(name)
        self.communicator = self._library.Communicator.init(group.nranks, group.rank, identity)

    def exchange(self, operation: Exchange, sent: Array, received: Array) -> None:
        run = getattr(self.communicator, operation.replace("_", ""))
        with staging.on_gpu({"sent": sent, "received": received}, sent.stream) as on_gpu:
            run(*(seen_as_bytes(a.address, a.size) for a in on_gpu.values()), stream=sent.stream)

    def allocate(self, size: int) -> tuple[int, _Registered]:
        memory = self._library.mem_alloc(size, self._device)
        try:
            view = seen_as_bytes(int(memory.handle), size)
            window = self.communicator.register_window(
                view, self._library.WindowFlag.COLL_SYMMETRIC
            )
        except BaseException:
            memory.close()
            raise
        return int(memory.handle), _Registered(memory, window)

    def free(self, allocation: _Registered) -> None:
        memory, window = allocation
        if window is not None:
            window.close()
        memory.close()

    def close(self) -> None:
        self.communicator.destroy()
