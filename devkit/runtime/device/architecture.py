"""The architecture to compile for, and how many blocks fit on one of its multiprocessors."""

from typing import Literal, NamedTuple

from numba import cuda

from typing_ext.codegen.asm import OLDEST_ARCHITECTURE
from typing_ext.compat.workarounds import ASSUMED_CAPABILITY, has_gpu

from ...memory.sizes import ceil_div, round_up

Architecture = tuple[int, int, str]
Resource = Literal["warps", "blocks", "registers", "shared memory"]


class Occupancy(NamedTuple):
    """The share of a multiprocessor's warps that can run, their blocks, and what limits them."""

    share: float
    blocks: int
    limited_by: Resource


class _Limits(NamedTuple):
    """What one multiprocessor can hold."""

    warps: int
    blocks: int
    shared_kib: int


# These follow cuda_occupancy.h and CCCL's cuda::arch_traits in CUDA 13.5.
_LIMITS = {
    (7, 5): _Limits(32, 16, 64),
    (8, 0): _Limits(64, 32, 164),
    (8, 6): _Limits(48, 16, 100),
    (8, 7): _Limits(48, 16, 164),
    (8, 8): _Limits(48, 16, 100),
    (8, 9): _Limits(48, 24, 100),
    (9, 0): _Limits(64, 32, 228),
    (10, 0): _Limits(64, 32, 228),
    (10, 1): _Limits(48, 24, 228),  # This is CUDA 12's name for (11, 0).
    (10, 3): _Limits(64, 32, 228),
    (10, 7): _Limits(32, 16, 228),  # It has 328 KiB only in the driver's "oversized" mode.
    (11, 0): _Limits(48, 24, 228),
    (12, 0): _Limits(48, 24, 100),
    (12, 1): _Limits(48, 24, 100),
}
_SCHEDULERS, _REGISTERS_A_SCHEDULER, _MOST_THREADS = 4, 16384, 1024


def architecture_for(cc: tuple[int, int] | None) -> Architecture:
    """Return what to compile for. None means the current GPU.

    Hopper and later get the suffix "a" for their own instructions, as they do in a launch.
    """
    if cc is None:
        cc = cuda.get_current_device().compute_capability if has_gpu() else ASSUMED_CAPABILITY
    is_pair = isinstance(cc, (tuple, list)) and len(cc) >= 2 and all(type(n) is int for n in cc[:2])
    if not is_pair or list(cc[2:]) not in ([], [""], ["a"], ["f"]):
        raise ValueError(f"cc must be a compute capability such as (9, 0), not {cc!r}")
    if 10 * cc[0] + cc[1] < OLDEST_ARCHITECTURE:
        raise ValueError(f"cc must be (7, 5) or later, not {cc!r}")
    return cc[0], cc[1], str([*cc, "a" if cc[0] >= 9 else ""][2])


def _limits(cc: tuple[int, int]) -> _Limits:
    """Return the limits of an architecture, or of the last one before it that the table has."""
    return _LIMITS[max(known for known in _LIMITS if known <= cc)]


def _reserved_shared_bytes(cc: tuple[int, int]) -> int:
    """Return the shared memory that the driver takes for itself from each block."""
    return 1024 if cc >= (8, 0) else 0


def most_shared_bytes(cc: tuple[int, int]) -> int:
    """Return the most shared memory that one block may have."""
    return 1024 * _limits(cc).shared_kib - _reserved_shared_bytes(cc)


def occupancy(cc: tuple[int, int], threads: int, registers: int, shared: int) -> Occupancy:
    """Return how many blocks of `threads` fit on a multiprocessor, as cuda_occupancy.h counts.

    `registers` is for each thread, and `shared` is a block's static and dynamic bytes together.
    """
    limits, warps = _limits(cc), ceil_div(threads, 32)
    registers_a_warp = round_up(32 * max(registers, 1), 256)
    shared = round_up(shared + _reserved_shared_bytes(cc), 128 if cc >= (8, 0) else 256)
    blocks: dict[Resource, int] = {
        "warps": limits.warps // warps if threads <= _MOST_THREADS else 0,
        "blocks": limits.blocks,
        "registers": _REGISTERS_A_SCHEDULER // registers_a_warp * _SCHEDULERS // warps,
        "shared memory": 1024 * limits.shared_kib // max(shared, 1),
    }
    scarcest = min(blocks, key=blocks.__getitem__)
    return Occupancy(blocks[scarcest] * warps / limits.warps, blocks[scarcest], scarcest)
