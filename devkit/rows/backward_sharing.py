"""Choosing how the threads of a backward pass share a row. The rule follows timings on an H200."""

from typing import Literal, NamedTuple

from typing_ext.codegen.models import WIDEST_ACCESS

from ..memory.sizes import ceil_div, round_up
from ..runtime.arrays import Array
from ..runtime.device.geometry import Team
from ..runtime.device.target import Target
from ..runtime.operations.tiling import WARP, Use
from .runs import MOST_THREADS
from .sharing import has_clusters
from .teams import MOST_CLUSTERED

Kind = Literal["rms_norm", "layer_norm", "softmax"]
# A launch does the "whole" job, or for long rows first their "totals" and then the "rest".
Phase = Literal["whole", "totals", "rest"]
_FEWEST_THREADS, _THREADS_OF_LONG_ROWS = 4, 256
# With up to `_FEW_ROWS` long rows, it is quickest for each block to take a few columns of all rows.
_FEW_ROWS, _THREADS_OF_FEW_ROWS = 8, 128
# A thread has so many registers with a small and with a large share, by the sums that it keeps.
_REGISTERS = {0: (64, 80), 1: (80, 128), 2: (128, 168)}
_REGISTERS_IN_THE_WIDEST_BLOCK = {0: 64, 1: 128, 2: 128}
_REGISTERS_FOR_TOTALS = 80


class Spread(NamedTuple):
    """Each of a row's `blocks` has `width` threads, which take `turns` runs of `lanes`."""

    lanes: int
    turns: int
    width: int
    blocks: int
    team: Team | None
    registers: int
    holds_weight: bool = False  # A thread keeps its runs of the weight in registers, for every row.
    takes_all_rows: bool = False  # Each column's sums are then those of a single block.


def _share_rows(target: Target, x: Array, kind: Kind, sums: int) -> Spread:
    """Choose for rows of whose columns so many `sums` are kept.

    A thread's small share of a row is 32 bytes, and its large one 64.
    """
    lanes = max(2, WIDEST_ACCESS // x.dtype.itemsize)
    is_aligned = Use(x, lanes).is_regular()
    lanes, small = (lanes, 2) if is_aligned else (2 * lanes, 1)  # One long run realigns cheaply.
    runs = ceil_div(x.shape[1], lanes)
    threads, blocks = ceil_div(runs, small), 1
    team: Team | None = None
    has_few_rows = is_aligned and sums > 0 and x.shape[0] <= _FEW_ROWS
    if not is_aligned or not sums:
        is_large = threads > WARP and (sums < 2 or threads <= MOST_THREADS)
    else:
        is_large = WARP < threads <= WARP + WARP // 2 or (sums < 2 and threads > MOST_THREADS // 2)
    width = ceil_div(threads, 2) if is_large else threads
    if width > MOST_THREADS:
        blocks = ceil_div(width, _THREADS_OF_LONG_ROWS)
        gains = kind != "layer_norm" and (is_aligned or not sums) and not has_few_rows
        if gains and has_clusters(target) and blocks <= MOST_CLUSTERED:
            team, width = "cluster", ceil_div(width, blocks)
        else:
            width, blocks = _THREADS_OF_LONG_ROWS, ceil_div(threads, _THREADS_OF_LONG_ROWS)
    if width > WARP:
        width = round_up(width, WARP)
    else:
        width = 1 << (max(width, min(runs, _FEWEST_THREADS)) - 1).bit_length()
    turns = ceil_div(runs, width * blocks)
    registers = _REGISTERS[sums][turns > small or x.dtype.itemsize == 1]
    if turns == 3 and sums == 2:  # More would cost a block, and this share does not need them.
        registers = _REGISTERS[sums][0]
    if width > MOST_THREADS * 3 // 4:
        registers = _REGISTERS_IN_THE_WIDEST_BLOCK[sums]
    holds_weight = sums > 0 and (is_aligned or width <= WARP)
    return Spread(
        lanes, turns, width, blocks, team, registers, holds_weight, has_few_rows and blocks > 1
    )


def share_phases(target: Target, x: Array, kind: Kind, sums: int) -> dict[Phase, Spread]:
    """Return the launches of a backward pass in order, each with its way of sharing a row."""
    spread = _share_rows(target, x, kind, sums)
    if spread.blocks == 1 or spread.team:
        return {"whole": spread}
    totals = spread._replace(
        registers=_REGISTERS_FOR_TOTALS, holds_weight=False, takes_all_rows=False
    )
    if spread.takes_all_rows:
        blocks = ceil_div(x.shape[1], spread.lanes * _THREADS_OF_FEW_ROWS)
        spread = spread._replace(turns=1, width=_THREADS_OF_FEW_ROWS, blocks=blocks)
    return {"totals": totals, "rest": spread}
