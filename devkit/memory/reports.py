"""What is still allocated and where, and memory over time."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .arena import Arena
from .journal import Sample
from .plugin import current_arena

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HOW_TO_TRACE = "call dk.memory.install(trace=True), or set DEVKIT_MEMORY_TRACE=1"
_MIB = 2**20


def describe_live_blocks(arena: Arena | None) -> str:
    sizes_by_site = defaultdict(list)
    for start, (size, _) in arena.live_blocks().items() if arena else ():
        site = arena and arena.journal.sites.get(start)
        sizes_by_site[site or f"unknown: {_HOW_TO_TRACE}"].append(size)
    rows = sorted(((sum(s), len(s), site) for site, s in sizes_by_site.items()), reverse=True)
    lines = [f"{size:>16,} {count:>8,}  {site}" for size, count, site in rows]
    return "\n".join([f"{'bytes':>16} {'arrays':>8}  allocated at", *lines]) if lines else ""


def leak_report() -> str:
    """Return a table of the current GPU's live arrays by the line that made them, or "" for none.

    The lines are known only for arrays that were made with tracing on.

        dk.memory.install(trace=True)
        step()
        print(dk.memory.leak_report())
    """
    return describe_live_blocks(current_arena())


def timeline() -> list[Sample]:
    """Return `(seconds, live_bytes, mapped_bytes)` for each traced event on the current GPU.

    Only the last million are kept. Raises RuntimeError if tracing has never been on.

        peak = max(dk.memory.timeline(), key=lambda sample: sample.live_bytes)
    """
    arena = current_arena()
    if not (arena and (arena.journal.is_tracing or arena.journal.samples)):
        raise RuntimeError(f"no allocation has been traced; first {_HOW_TO_TRACE}")
    return arena.samples()


def draw(samples: Sequence[Sample]) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("a plot needs matplotlib: pip install 'numba-devkit[plot]'") from None
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes, seconds = figure.subplots(), [sample.seconds for sample in samples]
    axes.step(seconds, [s.mapped_bytes / _MIB for s in samples], where="post", label="mapped")
    axes.step(seconds, [s.live_bytes / _MIB for s in samples], where="post", label="live")
    axes.set(xlabel="seconds", ylabel="MiB", ylim=(0, None))
    axes.legend(loc="upper left")
    return figure


def plot_timeline(path: "str | os.PathLike[str] | None" = None) -> "Figure":
    """Return a matplotlib figure of `timeline()`, and save it if there is a `path`.

    Raises RuntimeError if tracing has never been on, and ImportError without matplotlib.

        dk.memory.plot_timeline("memory.png")
    """
    figure = draw(timeline())
    if path is not None:
        figure.savefig(path)
    return figure
