"""What moves packets: the process group itself, NCCL or NVSHMEM."""

import abc
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from typing_ext.core.formats import UINT8

from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation, empty_beside, to_host
from ..runtime.device import driver
from .groups import ProcessGroup, TorchProcessGroup


def seen_as_bytes(address: int, size: int) -> Any:
    """Device memory, for any library to read through the CUDA array interface."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface)


class Transport(abc.ABC):
    """`load` imports what it needs, and the constructor, which all ranks call, connects them."""

    @staticmethod
    def load() -> Any:
        return None

    def __init__(self, group: ProcessGroup, device: int | None) -> None:
        self.group = group

    def buffers(self, like: Array, *sizes: int) -> list[Array]:
        """Of bytes, for one collective."""
        return [empty_beside(like, Allocation((size,), UINT8)) for size in sizes]

    @abc.abstractmethod
    def exchange(self, operation: str, sent: Array, received: Array) -> None:
        """The group's "all_gather" or "all_to_all", in the order of the buffers' stream."""

    def close(self) -> None:  # noqa: B027
        pass


class GroupTransport(Transport):
    """Device buffers pass through the host, unless torch has NCCL for them."""

    def exchange(self, operation: str, sent: Array, received: Array) -> None:
        run = getattr(self.group, operation)
        if sent.device is None:
            run(sent.as_numpy(), received.as_numpy())
        elif isinstance(self.group, TorchProcessGroup) and self.group.reaches_gpus:
            with driver.torch_on_stream(sent.stream, sent.device):
                views = (seen_as_bytes(array.address, array.size) for array in (sent, received))
                run(*map(sys.modules["torch"].as_tensor, views))
        else:
            run(to_host(sent), staged := np.empty(received.size, np.uint8))
            driver.copy(received.address, staged.ctypes.data, staged.size, received.stream)


class Engine(Transport):
    """One that works on GPU memory, and has symmetric memory."""

    @abc.abstractmethod
    def allocate(self, size: int) -> tuple[int, Any]:
        """An address, and what `free` takes. All ranks call both together."""

    @abc.abstractmethod
    def free(self, allocation: Any) -> None: ...
