"""Hopper's mbarriers: 8 bytes of shared memory that count arrivals and bytes, phase by phase."""

from typing import Any

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.shared_memory import load_shared, shared_address, store_shared
from typing_ext.vectors.classes import vector

BARRIER_BYTES = 8
_STATE = vector(np.int16, 4)  # on the emulator: arrivals left, a phase's arrivals, parity, chunks
_LONGEST_WAIT = 20000  # turns of the emulator's scheduler
_trap = ptx("trap;", None)


def _set_up(address: int, arrivals: int) -> None:
    store_shared(address, _STATE(arrivals, arrivals, 0, 0), True)


@inlined
def count_on_emulator(address: int, arrivals: int, awaited_bytes: int) -> None:
    cuda.threadfence_block()
    state = load_shared(address, _STATE, True) + _STATE(-arrivals, 0, 0, awaited_bytes // 16)
    if state.x == 0 and state.w == 0:
        state = _STATE(state.y, state.y, state.z ^ 1, 0)
    store_shared(address, state, True)


def _spin(address: int, parity: int) -> None:
    for _ in range(_LONGEST_WAIT):
        if load_shared(address, _STATE, True).z != parity:
            return
        cuda.nanosleep(0)
    _trap()


_PAIR = np.uint32, np.uint32
_init = ptx(
    "mbarrier.init.shared::cta.b64 [$0], $1; fence.mbarrier_init.release.cluster;"
    " fence.proxy.async.shared::cta;",
    None,
    *_PAIR,
    portable=_set_up,
)
_arrive = ptx(
    "mbarrier.arrive.shared::cta.b64 _, [$0];",
    None,
    np.uint32,
    portable=lambda address: count_on_emulator(address, 1, 0),
)
arrive_in_block = ptx(
    "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $0, $1;"
    " mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    None,
    *_PAIR,
)
_expect = ptx(
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    None,
    *_PAIR,
    portable=lambda address, size: count_on_emulator(address, 1, size),
)
_wait = ptx(
    "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1;"
    " @!over bra again; }",
    None,
    *_PAIR,
    portable=_spin,
)


@inlined
def barrier(offset: int, arrivals: int) -> Any:
    """One at `offset` bytes into the dynamic shared memory, whose phases take `arrivals` each.

    The block's first thread sets it up, so a `cuda.syncthreads()` must follow.
    """
    address = shared_address(offset)
    if cuda.threadIdx.x | cuda.threadIdx.y | cuda.threadIdx.z == 0:
        _init(address, arrivals)
    return address


@inlined
def barrier_arrive(barrier: int) -> None:
    """Count one of the phase's arrivals, and do not wait."""
    _arrive(barrier)


@inlined
def barrier_expect(barrier: int, size: int) -> None:
    """Arrive, and make the phase last until `tma_load` has brought `size` bytes."""
    _expect(barrier, size)


@inlined
def barrier_wait(barrier: int, phase: int) -> None:
    """Until that phase, counted from 0, is over. It is the current one or the one before."""
    _wait(barrier, phase & 1)
