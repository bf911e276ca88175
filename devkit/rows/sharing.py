"""Choosing how many threads and blocks share a row."""

from typing import Literal, NamedTuple

from typing_ext.core.formats import Format

from ..memory.sizes import ceil_div, round_up
from ..runtime.arrays.array import Shape
from ..runtime.device.architecture import most_shared_bytes
from ..runtime.device.geometry import Dim3, Team
from ..runtime.device.target import Target
from ..runtime.operations.tiling import THREADS, WARP, matrices_of
from .runs import MOST_THREADS, SHARED_THREADS, Sharing, turns_in_flight
from .teams import MOST_CLUSTERED

_BYTES_HELD = 256  # by a thread: half the registers that the largest block allows it
_FEWEST_THREADS = 4  # a row: they hold an MX block, or fill two sectors
_LONGEST_IN_REGISTERS = 256  # threads: with more, a multiprocessor would hold only one row
_LONGEST_LIGHT = MOST_THREADS  # for rows with one reduction
_LONGEST_RAGGED = WARP  # threads, for rows whose realignment needs registers too
_SHARED_BYTES = 32 * 1024  # of a block, so that some blocks load while others wait for their team
_STATIC_BYTES = 8 * 1024  # This much shared memory is left for the reductions.
_BUSY_THREADS = 128  # a multiprocessor: with fewer, rows are better shared among more threads
_LEAST_SPREAD = 8192  # One block is done with a shorter row before a team would have met.
Work = Literal["light", "usual", "heavy"]


class Choice(NamedTuple):
    """A kernel's variant, its block, the blocks of one row, and their dynamic shared memory."""

    sharing: Sharing
    block: Dim3
    blocks: int = 1
    shared: int = 0


def has_clusters(target: Target) -> bool:
    """Later consumer cards have them too, but are not known to take more than eight blocks."""
    return not target.is_emulated and target.capability[0] in (9, 10)


def _team(target: Target, wanted: int) -> tuple[Team | None, int]:
    """Return how about so many blocks meet, and how many they can be."""
    is_cluster = has_clusters(target) and wanted <= MOST_CLUSTERED
    blocks = wanted if is_cluster else max(1, min(wanted, target.multiprocessors // 2))
    return None if blocks == 1 else "cluster" if is_cluster else "memory", blocks


def _in_shared_memory(target: Target, runs: int, lanes: int, held: Format) -> Choice | None:
    run_bytes, batch = lanes * held.dtype.itemsize, turns_in_flight(held, lanes)
    wanted = ceil_div(runs * run_bytes, _SHARED_BYTES)
    team, blocks = _team(
        target, wanted if wanted > 2 * MOST_CLUSTERED else min(wanted, MOST_CLUSTERED)
    )
    turns = round_up(ceil_div(runs, blocks * SHARED_THREADS), batch)
    threads = round_up(ceil_div(runs, blocks * turns), WARP)
    shared = threads * turns * run_bytes
    if threads == WARP or shared + _STATIC_BYTES > most_shared_bytes(target.capability):
        return None
    return Choice(Sharing(lanes, 0, "shared", team, held), (threads, 1, 1), blocks, shared)


def share_rows(
    target: Target,
    shape: Shape,
    lanes: int,
    precision: Format,
    held: Format,
    work: Work,
    together: int = 0,
) -> Choice:
    """Choose for rows that are computed in `precision`, and whose values the format `held` has.

    Aligned rows with one reduction are "light": their threads wait too little to need company.
    Those with a mean are "heavy", and run quicker in more threads while a warp still holds them.
    The threads of so many columns `together` share a scale.
    """
    count, height, columns = matrices_of(shape)
    fewest = max(_FEWEST_THREADS, together // lanes)
    rows, runs = (
        max(count * height, 1),
        max(ceil_div(round_up(columns, together or 1), lanes), fewest),
    )
    most_turns = max(1, _BYTES_HELD // (lanes * precision.dtype.itemsize))
    if work == "heavy" and 2 * runs <= WARP * most_turns:
        most_turns = max(1, most_turns // 2)
    turns = min(most_turns, 1 << (runs // fewest).bit_length() - 1)
    spare = target.multiprocessors // rows  # for each row, if there are too few to fill the card
    is_spread = spare > 1 and columns >= _LEAST_SPREAD
    widest = MOST_THREADS * (min(spare, MOST_CLUSTERED) if is_spread else 1)
    while (
        turns > 1
        and rows * runs < turns * _BUSY_THREADS * target.multiprocessors
        and WARP * turns <= runs <= widest * turns // 2
    ):
        turns //= 2
    threads = ceil_div(runs, turns)
    if threads <= WARP:
        width = 1 << (threads - 1).bit_length()
        if 4 * runs <= 3 * turns * width:  # Widths such as 768 are common, and registers scarce.
            turns -= turns // 4
        return Choice(Sharing(lanes, turns, None, None, precision), (width, THREADS // width, 1))

    longest = _LONGEST_RAGGED if columns % lanes else _LONGEST_IN_REGISTERS
    longest = _LONGEST_LIGHT if work == "light" else longest
    is_long = threads > (widest if spare else longest)
    if is_long and (choice := _in_shared_memory(target, runs, lanes, held)):
        return choice
    is_shared = is_spread or threads > MOST_THREADS
    spread = min(ceil_div(threads, MOST_THREADS // 2), MOST_CLUSTERED) if is_shared else 1
    team, blocks = _team(target, max(spread, ceil_div(threads, MOST_THREADS)))
    width = min(round_up(ceil_div(threads, blocks), WARP), MOST_THREADS)
    sharing = Sharing(lanes, turns, "global" if threads > blocks * width else None, team, precision)
    return Choice(sharing, (width, 1, 1), blocks)
