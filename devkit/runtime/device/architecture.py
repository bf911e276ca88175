"""The architecture to compile for, and how many blocks fit on one of its multiprocessors."""

from numba import cuda

from typing_ext.codegen.asm import OLDEST_ARCHITECTURE
from typing_ext.compat.workarounds import ASSUMED_CAPABILITY, has_gpu

from ...memory.sizes import round_up

Architecture = tuple[int, int, str]
# A multiprocessor's warps, blocks and KiB of shared memory.
_LIMITS = {
    (7, 5): (32, 16, 64),
    (8, 0): (64, 32, 164),
    (8, 6): (48, 16, 100),
    (8, 7): (48, 16, 164),
    (8, 8): (48, 16, 100),
    (8, 9): (48, 24, 100),
    (9, 0): (64, 32, 228),
    (11, 0): (48, 24, 228),
    (12, 0): (48, 24, 100),
}
_SCHEDULERS, _REGISTERS_A_SCHEDULER = 4, 16384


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


def _limits(cc: tuple[int, int]) -> tuple[int, int, int]:
    return _LIMITS[max(known for known in _LIMITS if known <= cc)]


def most_shared_bytes(cc: tuple[int, int]) -> int:
    """Return the most shared memory that one block may have."""
    return 1024 * (_limits(cc)[2] - (cc >= (8, 0)))


def occupancy(
    cc: tuple[int, int], threads: int, registers: int, shared: int
) -> tuple[float, int, str]:
    """Return the share of a multiprocessor's warps that can run, their blocks, and the limit."""
    most_warps, most_blocks, kib = _limits(cc)
    warps = -(-threads // 32)
    held = _REGISTERS_A_SCHEDULER // round_up(32 * registers, 256) * _SCHEDULERS
    shared = round_up(shared + 1024, 128) if cc >= (8, 0) else round_up(shared, 256)
    blocks = {
        "warps": most_warps // warps,
        "blocks": most_blocks,
        "registers": held // warps,
        "shared memory": 1024 * kib // max(shared, 1),
    }
    limit = min(blocks, key=blocks.__getitem__)
    return blocks[limit] * warps / most_warps, blocks[limit], limit
