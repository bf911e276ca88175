"""Process groups: who takes part, and their own way of moving bytes."""

import abc
import sys
from typing import Any

import numpy as np

from ..runtime.arrays import derives_from
from .extras import imported


class ProcessGroup(abc.ABC):
    """Its two exchanges take 1-D NumPy arrays of uint8, of one size on every rank, and block."""

    rank: int
    nranks: int

    @abc.abstractmethod
    def all_gather(self, sent: Any, received: Any) -> None:
        """`received` gets every rank's `sent`, in their order."""

    @abc.abstractmethod
    def all_to_all(self, sent: Any, received: Any) -> None:
        """Part j of rank i's `sent` becomes part i of rank j's `received`."""


class MPIProcessGroup(ProcessGroup):
    """Of an mpi4py communicator, or of all the job's processes."""

    def __init__(self, communicator: Any = None) -> None:
        mpi = imported("mpi4py.MPI", "mpi")
        self.communicator = mpi.COMM_WORLD if communicator is None else communicator
        if not isinstance(self.communicator, mpi.Intracomm) or not self.communicator:
            raise TypeError(f"communicator must be an mpi4py Intracomm, not {communicator!r:.60}")
        self.rank, self.nranks = self.communicator.rank, self.communicator.size

    def all_gather(self, sent: Any, received: Any) -> None:
        self.communicator.Allgather(sent, received)

    def all_to_all(self, sent: Any, received: Any) -> None:
        self.communicator.Alltoall(sent, received)


class TorchProcessGroup(ProcessGroup):
    """Of a torch.distributed group, or of the default one. Its exchanges take tensors too."""

    def __init__(self, group: Any = None) -> None:
        self._library = imported("torch.distributed", "torch")
        if not self._library.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group() first")
        self.group = group
        self.rank, self.nranks = self._library.get_rank(group), self._library.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        backends = self._library.get_backend_config(group)
        self.reaches_gpus, self._reaches_host = "nccl" in backends, "cpu" in backends

    def _exchange(self, operation: Any, sent: Any, received: Any) -> None:
        is_host = isinstance(sent, np.ndarray)
        source, target = map(sys.modules["torch"].as_tensor, (sent, received))
        if is_host and not self._reaches_host:
            operation(staged := target.cuda(), source.cuda(), group=self.group)
            target.copy_(staged)
        else:
            operation(target, source, group=self.group)

    def all_gather(self, sent: Any, received: Any) -> None:
        self._exchange(self._library.all_gather_into_tensor, sent, received)

    def all_to_all(self, sent: Any, received: Any) -> None:
        self._exchange(self._library.all_to_all_single, sent, received)


def as_group(given: Any) -> ProcessGroup:
    if isinstance(given, ProcessGroup):
        return given
    if derives_from(type(given), "mpi4py.MPI", "Comm"):
        return MPIProcessGroup(given)
    if derives_from(type(given), "torch.distributed", "ProcessGroup"):
        return TorchProcessGroup(given)
    raise TypeError(
        "process_group must be an mpi4py communicator, a torch.distributed group or a "
        f"ProcessGroup, not {type(given).__name__}"
    )
