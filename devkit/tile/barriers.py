"""Hopper's mbarriers: 8 bytes of shared memory that count arrivals and bytes, phase by phase."""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.shared_memory import load_shared, shared_address, store_shared
from typing_ext.tensor_cores.hints import SharedAddress
from typing_ext.vectors.classes import vector

from .refusals import check_arrivals, check_expected_bytes

BARRIER_BYTES = 8
# On the emulator a barrier holds its arrivals left, a phase's arrivals, its parity and its chunks.
_STATE = vector(np.int16, 4)
_LONGEST_WAIT = 20000  # turns of the emulator's scheduler
_trap = ptx("trap;", None)


def _set_up(address: SharedAddress, arrivals: int) -> None:
    check_arrivals(arrivals)
    store_shared(address, _STATE(arrivals, arrivals, 0, 0), True)


@inlined
def count_on_emulator(address: SharedAddress, arrivals: int, awaited_bytes: int) -> None:
    """Count arrivals and awaited bytes, and begin the next phase once none of either is left."""
    cuda.threadfence_block()
    state = load_shared(address, _STATE, True) + _STATE(-arrivals, 0, 0, awaited_bytes // 16)
    if state.x == 0 and state.w == 0:
        state = _STATE(state.y, state.y, state.z ^ 1, 0)
    store_shared(address, state, True)


def _arrive_expecting(address: SharedAddress, size: int) -> None:
    check_expected_bytes(size)
    count_on_emulator(address, 1, size)


def _spin(address: SharedAddress, parity: int) -> None:
    for _ in range(_LONGEST_WAIT):
        if load_shared(address, _STATE, True).z != parity:
            return
        cuda.nanosleep(0)
    _trap()


_PAIR = np.uint32, np.uint32
initialise = ptx("mbarrier.init.shared::cta.b64 [$0], $1;", None, *_PAIR, portable=_set_up)
publish = ptx(
    "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;",
    None,
    portable=lambda: None,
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
    portable=_arrive_expecting,
)
_wait = ptx(
    "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1;"
    " @!over bra again; }",
    None,
    *_PAIR,
    portable=_spin,
)


@inlined
def barrier(offset: int, arrivals: int) -> SharedAddress:
    """Set up an mbarrier in the dynamic shared memory.

    All the block's threads call it. The first one sets it up, so a `cuda.syncthreads()` must
    follow.

    Args:
        offset: Where its 8 bytes lie in the dynamic shared memory, a multiple of 8.
        arrivals: How many arrivals end each phase.

    Returns:
        The barrier's shared address.

    Raises:
        EmulatorError: On the emulator, if `arrivals` is not from 1 to 2^20 - 1.

    Example:
        >>> arrived = tile.barrier(8192, 1)
        >>> cuda.syncthreads()
    """
    address = shared_address(offset)
    if cuda.threadIdx.x | cuda.threadIdx.y | cuda.threadIdx.z == 0:
        initialise(address, arrivals)
        publish()
    return address


@inlined
def barrier_arrive(barrier: SharedAddress) -> None:
    """Count one of the current phase's arrivals, without waiting.

    Args:
        barrier: The address that `barrier` returned.

    Example:
        >>> tile.barrier_arrive(arrived)
    """
    _arrive(barrier)


@inlined
def barrier_expect(barrier: SharedAddress, size: int) -> None:
    """Arrive at a barrier, and make its phase last until `tma_load` has brought `size` bytes.

    Args:
        barrier: The address that `barrier` returned.
        size: The bytes of all the tiles that this phase waits for.

    Raises:
        EmulatorError: On the emulator, if `size` is no multiple of 16 below 2^20.

    Example:
        >>> tile.barrier_expect(arrived, t.nbytes)
        >>> tile.tma_load(t, map, (0, 0), arrived)
    """
    _expect(barrier, size)


@inlined
def barrier_wait(barrier: SharedAddress, phase: int) -> None:
    """Wait until a phase of a barrier is over.

    Args:
        barrier: The address that `barrier` returned.
        phase: The phase, counted from 0. It must be the current one or the one before.

    Raises:
        EmulatorError: On the emulator, if the phase never ends.

    Example:
        >>> tile.barrier_wait(arrived, 0)
    """
    _wait(barrier, phase & 1)
