"""Joining a job, and leaving it."""

import atexit
import contextlib
import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda.bindings import driver as api
from cuda.core import Device
from numba import cuda

from ..memory.driver import checked
from ..runtime.device import driver
from ..runtime.device.target import uses_gpu
from . import exits
from .agreement import Terms, agree, on_every_rank
from .groups import GroupLike, ProcessGroup, as_group
from .nccl import NCCL
from .nvshmem import NVSHMEM
from .transports import Backend, Engine, GroupTransport, Transport

TRANSPORTS: dict[str, type[Transport]] = {"group": GroupTransport, "nccl": NCCL, "nvshmem": NVSHMEM}


class SymmetricBlock(NamedTuple):
    """An allocation, numbered alike on every rank. `memory` is what its engine frees it by."""

    number: int
    engine: Engine[Any]
    memory: object


@dataclass(frozen=True, eq=False)
class DistributedContext:
    """This rank's part in a job, as `initialize` and `get_context` return it.

    `device_id` is the rank's GPU, or None on the emulator. The first of `backends` is the default.
    """

    device_id: int | None
    process_group: ProcessGroup
    backends: tuple[str, ...]
    _transports: dict[str, Transport] = field(repr=False)
    _allocations: dict[int, SymmetricBlock] = field(default_factory=dict, repr=False)  # By address.
    _numbers: Iterator[int] = field(default_factory=itertools.count, repr=False)

    @property
    def rank(self) -> int:
        return self.process_group.rank

    @property
    def nranks(self) -> int:
        return self.process_group.nranks

    @property
    def nccl_comm(self) -> Any:
        """nccl4py's communicator, or None if the backend "nccl" was not initialised."""
        return getattr(self._transports.get("nccl"), "communicator", None)

    def _backend(self, name: Backend | None) -> str:
        if name is not None and name not in self.backends:
            raise ValueError(f"backend must be one of {self.backends}, not {name!r:.60}")
        return name or self.backends[0]

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return (
            contextlib.nullcontext() if self.device_id is None else driver.on_device(self.device_id)
        )


_lock = threading.Lock()
_contexts: list[DistributedContext] = []  # There is at most one.


def get_context() -> DistributedContext | None:
    """Return this rank's context, or None before `initialize` and after `finalize`.

    rank = distributed.get_context().rank
    """
    return next(iter(_contexts), None)


def require_context() -> DistributedContext:
    if not (context := get_context()):
        raise RuntimeError("call devkit.distributed.initialize() first")
    return context


def _checked_device(device_id: int | None) -> int | None:
    count = len(cuda.gpus) if uses_gpu() else 1
    if device_id is not None and not (hasattr(device_id, "__index__") and 0 <= device_id < count):
        raise ValueError(f"device_id must be None or from 0 to {count - 1}, not {device_id!r:.60}")
    if not uses_gpu():
        return None
    return cuda.get_current_device().id if device_id is None else operator.index(device_id)


def _checked_backends(backends: Backend | Sequence[Backend]) -> tuple[str, ...]:
    names = [backends] if isinstance(backends, str) else list(backends)
    if not names or not all(isinstance(name, str) and name in TRANSPORTS for name in names):
        raise ValueError(
            f"backends must list some of {', '.join(TRANSPORTS)}, not {backends!r:.60}"
        )
    for name in names:
        TRANSPORTS[name].load()
        if issubclass(TRANSPORTS[name], Engine) and not uses_gpu():
            raise ValueError(f'the backend {name} needs a GPU; "group" runs on the emulator too')
    return tuple(dict.fromkeys(names))


def initialize(
    device_id: int | None,
    process_group: GroupLike,
    backends: Backend | Sequence[Backend] = ("group",),
) -> DistributedContext:
    """Connect the ranks, which all call it, and return this rank's context.

    `device_id` is the GPU to make current, or None to keep the current one.
    `process_group` is an mpi4py communicator, a torch.distributed group or a `ProcessGroup`.
    `backends` lists "nccl", "nvshmem" or "group", its own transport; the first is the default.

    Raises TypeError for any other group, and RuntimeError if there is a context already. A bad
    device or backend on any rank raises ValueError on all, and a missing engine ImportError.

        distributed.initialize(local_rank, MPI.COMM_WORLD, ["nccl"])
    """
    group = as_group(process_group)
    with _lock, contextlib.ExitStack() as undo:
        if _contexts:
            raise RuntimeError("devkit.distributed is initialised already; call finalize() first")

        def prepare() -> tuple[tuple[int | None, tuple[str, ...]], Terms]:
            device = _checked_device(device_id)
            if device is not None:
                undo.callback(api.cuCtxSetCurrent, checked(api.cuCtxGetCurrent))
                Device(device).set_current()
            names = _checked_backends(backends)
            return (device, names), {"backends": names}

        (device, names), _ = agree(group, "initialize", prepare)
        transports: dict[str, Transport] = {}

        def connect(name: str) -> None:
            transports[name] = TRANSPORTS[name](group, device)
            undo.callback(transports[name].close)

        for name in names:
            on_every_rank(group, name, lambda: connect(name))  # noqa: B023
        undo.pop_all()
        _contexts.append(DistributedContext(device, group, names, transports))
        return _contexts[0]


def finalize() -> None:
    """Free symmetric memory and disconnect. All ranks call it; a second call does nothing.

    It also runs at exit, unless the process is dying of an exception.

        distributed.finalize()
    """
    with _lock, contextlib.ExitStack() as steps:
        if not _contexts:
            return
        context = _contexts.pop()
        steps.enter_context(context._on_device())
        for transport in context._transports.values():
            steps.callback(transport.close)
        for block in context._allocations.values():
            steps.callback(block.engine.free, block.memory)
        if context.device_id is not None:
            cuda.synchronize()


@atexit.register
def _leave_the_job() -> None:
    """Finalize, unless this rank is dying: it would wait for ranks that are waiting for it."""
    if (error := exits.fatal_exception()) is None:
        finalize()
    else:
        exits.abort_mpi(error)
