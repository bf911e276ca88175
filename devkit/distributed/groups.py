"""Process groups: who takes part, and their own way of moving bytes."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from ..runtime.arrays import derives_from
from .extras import imported

if TYPE_CHECKING:
    import torch
    from mpi4py import MPI

Bytes: TypeAlias = NDArray[np.uint8]
BytesOrTensor: TypeAlias = "Bytes | torch.Tensor"
GroupLike: TypeAlias = "ProcessGroup | MPI.Intracomm | torch.distributed.ProcessGroup"


class ProcessGroup(abc.ABC):
    """The ranks of a job. Subclass it to run the collectives over an engine of your own.

    Set `rank` and `nranks`, and define the two exchanges. They take 1-D NumPy arrays of uint8,
    of one size on every rank, and return when `received` is filled.
    """

    rank: int
    nranks: int

    @abc.abstractmethod
    def all_gather(self, sent: Bytes, received: Bytes) -> None:
        """Fill `received` with every rank's `sent`, in the order of the ranks."""

    @abc.abstractmethod
    def all_to_all(self, sent: Bytes, received: Bytes) -> None:
        """Send part j of rank i's `sent` to part i of rank j's `received`."""


class MPIProcessGroup(ProcessGroup):
    """The ranks of an mpi4py `communicator`, which is MPI.COMM_WORLD by default.

    Raises ImportError without mpi4py, and TypeError for a null communicator or an Intercomm.

        distributed.initialize(None, distributed.MPIProcessGroup())
    """

    def __init__(self, communicator: "MPI.Intracomm | None" = None) -> None:
        mpi = imported("mpi4py.MPI", "mpi")
        self.communicator = mpi.COMM_WORLD if communicator is None else communicator
        if not isinstance(self.communicator, mpi.Intracomm) or not self.communicator:
            raise TypeError(f"communicator must be an mpi4py Intracomm, not {communicator!r:.60}")
        self.rank, self.nranks = self.communicator.rank, self.communicator.size

    def all_gather(self, sent: Bytes, received: Bytes) -> None:
        self.communicator.Allgather(sent, received)

    def all_to_all(self, sent: Bytes, received: Bytes) -> None:
        self.communicator.Alltoall(sent, received)


class TorchProcessGroup(ProcessGroup):
    """The ranks of a torch.distributed `group`, or of the default one. It exchanges tensors too.

    Raises RuntimeError before `init_process_group`, and ValueError outside the group.

        torch.distributed.init_process_group("nccl")
        distributed.initialize(local_rank, distributed.TorchProcessGroup())
    """

    def __init__(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        self._library = imported("torch.distributed", "torch")
        if not self._library.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group() first")
        self.group = group
        self.rank, self.nranks = self._library.get_rank(group), self._library.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        backends = self._library.get_backend_config(group)
        self.reaches_gpus, self._reaches_host = "nccl" in backends, "cpu" in backends

    def _exchange(
        self, operation: Callable[..., object], sent: BytesOrTensor, received: BytesOrTensor
    ) -> None:
        import torch

        if not isinstance(sent, np.ndarray):
            operation(received, sent, group=self.group)
            return
        # torch.as_tensor would copy them to torch's default device, and the result be lost.
        source, target = torch.from_numpy(sent), torch.from_numpy(received)
        if self._reaches_host:
            operation(target, source, group=self.group)
        else:
            operation(staged := target.cuda(), source.cuda(), group=self.group)
            target.copy_(staged)

    def all_gather(self, sent: BytesOrTensor, received: BytesOrTensor) -> None:
        # Newer releases of torch warn of the older name.
        gather = getattr(self._library, "all_gather_single", None)
        self._exchange(gather or self._library.all_gather_into_tensor, sent, received)

    def all_to_all(self, sent: BytesOrTensor, received: BytesOrTensor) -> None:
        self._exchange(self._library.all_to_all_single, sent, received)


def as_group(given: GroupLike) -> ProcessGroup:
    if isinstance(given, ProcessGroup):
        return given
    if derives_from(type(given), "mpi4py.MPI", "Comm"):
        return MPIProcessGroup(cast("MPI.Intracomm", given))
    if derives_from(type(given), "torch.distributed", "ProcessGroup"):
        return TorchProcessGroup(given)
    raise TypeError(
        "process_group must be an mpi4py communicator, a torch.distributed group or a "
        f"ProcessGroup, not {type(given).__name__}"
    )
