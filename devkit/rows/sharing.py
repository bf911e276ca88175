"""Choosing how many threads and blocks share a row."""

from typing_ext.core.formats import Format

from ..memory.sizes import ceil_div, round_up
from ..runtime.arrays.array import Shape
from ..runtime.device.geometry import Dim3, Team
from ..runtime.device.target import Target
from ..runtime.operations.tiling import THREADS, WARP, matrices_of
from .runs import MOST_THREADS, Sharing
from .teams import MOST_CLUSTERED

_BYTES_HELD = 256  # by a thread: half the registers that the largest block allows it
_FEWEST_THREADS = 4  # a row: they hold an MX block, or fill two sectors
_TEAM_THREADS = 256  # With two such blocks on a multiprocessor, one loads while the other computes.
_LONGEST_ALONE = 512
_BUSY_THREADS = 256  # a multiprocessor: with fewer, rows are better shared among more threads
_LEAST_SPREAD = 8192  # One block is done with a shorter row before a team would have met.


def _has_clusters(target: Target) -> bool:
    """Later consumer cards have them too, but are not known to take more than eight blocks."""
    return not target.is_emulated and target.capability[0] in (9, 10)


def share_rows(
    target: Target, shape: Shape, lanes: int, precision: Format
) -> tuple[Sharing, Dim3, int]:
    """Return how threads share a row, the shape of their block, and the blocks of one row."""
    count, height, columns = matrices_of(shape)
    rows, runs = max(count * height, 1), max(ceil_div(columns, lanes), _FEWEST_THREADS)
    most_turns = max(1, _BYTES_HELD // (lanes * precision.dtype.itemsize))
    turns = min(most_turns, 1 << (runs // _FEWEST_THREADS).bit_length() - 1)
    spare = target.multiprocessors // rows  # for each row, if there are too few to fill the card
    is_spread = spare > 1 and columns >= _LEAST_SPREAD
    widest = MOST_THREADS * (min(spare, MOST_CLUSTERED) if is_spread else 1)
    while (
        turns > 1
        and rows * runs < turns * _BUSY_THREADS * target.multiprocessors
        and WARP * turns <= runs <= widest * turns // 2
    ):
        turns //= 2
    threads, blocks = ceil_div(runs, turns), 1
    if threads <= WARP:
        width = 1 << (threads - 1).bit_length()
        return Sharing(lanes, turns, False, None), (width, THREADS // width, 1), blocks

    if threads > _LONGEST_ALONE or is_spread:
        blocks = ceil_div(threads, _TEAM_THREADS)
        if blocks > MOST_CLUSTERED:
            blocks = max(MOST_CLUSTERED, ceil_div(threads, MOST_THREADS))
    team: Team | None = (
        "cluster" if _has_clusters(target) and blocks <= MOST_CLUSTERED else "memory"
    )
    if team == "memory":
        blocks = max(1, min(blocks, target.multiprocessors // 2))
    width = min(round_up(ceil_div(threads, blocks), WARP), MOST_THREADS)
    sharing = Sharing(lanes, turns, threads > blocks * width, team if blocks > 1 else None)
    return sharing, (width, 1, 1), blocks
