"""What is still allocated and where, and memory over time."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .arena import Arena
from .journal import Sample
from .plugin import current_arena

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
    """A table of the current GPU's live arrays by the line that made them. Empty if none live."""
    return describe_live_blocks(current_arena())


def timeline() -> list[Sample]:
    """`(seconds, live_bytes, mapped_bytes)` at each traced event on the current GPU."""
    arena = current_arena()
    if not (arena and (arena.journal.is_tracing or arena.journal.samples)):
        raise RuntimeError(f"no allocation has been traced; first {_HOW_TO_TRACE}")
    return arena.samples()


def draw(samples: Sequence[Sample]) -> Any:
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


def plot_timeline(path: "str | os.PathLike[str] | None" = None) -> Any:
    """A matplotlib figure of `timeline()`, also saved if there is a `path`."""
    figure = draw(timeline())
    if path is not None:
        figure.savefig(path)
    return figure
