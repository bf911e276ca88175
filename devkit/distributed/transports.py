"""What moves packets: the process group itself, NCCL or NVSHMEM."""

import abc
import sys
from types import SimpleNamespace
from typing import Generic, Literal, TypeVar

import numpy as np

from typing_ext.core.formats import UINT8

from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation, empty_beside, to_host
from ..runtime.device import driver
from .groups import ProcessGroup, TorchProcessGroup

Memory = TypeVar("Memory")
Backend = Literal["group", "nccl", "nvshmem"]
Exchange = Literal["all_gather", "all_to_all"]


def seen_as_bytes(address: int, size: int) -> SimpleNamespace:
    """Return device memory in a form that any library reads, the CUDA array interface."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface)


class Transport(abc.ABC):
    """Moves packets between the ranks. All of them call the constructor, which connects them."""

    @staticmethod
    def load() -> object:
        """Import and return the library that this transport needs, if it needs one."""
        return None

    def __init__(self, group: ProcessGroup, device: int | None) -> None:
        self.group = group

    def buffers(self, like: Array, *sizes: int) -> list[Array]:
        """Return byte buffers of those sizes, for one collective on the array `like`."""
        return [empty_beside(like, Allocation((size,), UINT8)) for size in sizes]

    @abc.abstractmethod
    def exchange(self, operation: Exchange, sent: Array, received: Array) -> None:
        """Do what the group's method of that name does, in order on the buffers' stream."""

    def close(self) -> None:  # noqa: B027
        """Disconnect from the other ranks, which all make this call."""


class GroupTransport(Transport):
    """Uses the group itself. Device buffers go through the host, unless torch has NCCL for them."""

    def exchange(self, operation: Exchange, sent: Array, received: Array) -> None:
        run = getattr(self.group, operation)
        if sent.device is None:
            run(sent.as_numpy(), received.as_numpy())
        elif isinstance(self.group, TorchProcessGroup) and self.group.reaches_gpus:
            with driver.torch_on_stream(sent.stream, sent.device):
                views = (seen_as_bytes(array.address, array.size) for array in (sent, received))
                # With no device named, torch would copy them to its default one.
                as_tensor = sys.modules["torch"].as_tensor
                run(*(as_tensor(view, device=f"cuda:{sent.device}") for view in views))
        else:
            run(to_host(sent), staged := np.empty(received.size, np.uint8))
            driver.copy(received.address, staged.ctypes.data, staged.size, received.stream)


class Engine(Transport, Generic[Memory]):
    """A transport that works on GPU memory, and has symmetric memory."""

    @abc.abstractmethod
    def allocate(self, size: int) -> tuple[int, Memory]:
        """Return the address of new symmetric memory, and what `free` takes. All ranks call it."""

    @abc.abstractmethod
    def free(self, allocation: Memory) -> None:
        """Free what `allocate` returned. All ranks call it."""
