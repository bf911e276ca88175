"""Collectives with MXFP8 on the wire, over MPI, torch.distributed, NCCL and NVSHMEM."""

from .collectives import all_gather, all_reduce, reduce_scatter
from .context import DistributedContext, finalize, get_context, initialize
from .groups import MPIProcessGroup, ProcessGroup, TorchProcessGroup
from .parallel import column_parallel_matmul, row_parallel_matmul
from .symmetric import allocate_symmetric_memory, free_symmetric_memory

__all__ = [
    "DistributedContext",
    "MPIProcessGroup",
    "ProcessGroup",
    "TorchProcessGroup",
    "all_gather",
    "all_reduce",
    "allocate_symmetric_memory",
    "column_parallel_matmul",
    "finalize",
    "free_symmetric_memory",
    "get_context",
    "initialize",
    "reduce_scatter",
    "row_parallel_matmul",
]
