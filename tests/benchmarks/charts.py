"""The charts of the performance page."""

import collections
import statistics

import matplotlib
from matplotlib.figure import Figure

from .labels import SECTIONS, SWEEP

BLUE, LONGEST_BAR = "#4477aa", 1.6
WEIGHTS = {"bfloat16": "bfloat16", "mxfp8": "MXFP8", "mxfp4": "MXFP4"}
# These sections have bars, whose labels start with this text.
CHARTED = {"Matrix products": "Matmul: ", "Memory-bound jobs": ""}


def ticked(axis, ticks):
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_ticks([], minor=True)


def every_case(report):
    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    for place, group in enumerate(SWEEP):
        ratios = list(report["sweep"][group].values())
        axes.scatter(ratios, [place] * len(ratios), color=BLUE, alpha=0.4, linewidths=0)
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.set(xscale="log", xlabel="Speed over the fastest peer's", title=report["card"])
    ticked(axes.xaxis, [0.7, 1, 1.5, 2, 3, 5, 10])
    axes.set_yticks(range(len(SWEEP)), list(SWEEP))
    axes.invert_yaxis()
    return figure


def by_rows(report):
    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    for group, label in WEIGHTS.items():
        layers = collections.defaultdict(list)
        for shape, ratio in report["sweep"][group].items():
            layers[int(shape.split("x")[0])].append(ratio)
        means = [statistics.geometric_mean(ratios) for ratios in layers.values()]
        axes.plot(list(layers), means, marker="o", label=label)
        lowest, highest = ([pick(ratios) for ratios in layers.values()] for pick in (min, max))
        axes.fill_between(list(layers), lowest, highest, alpha=0.15)
    axes.axhline(1, color="gray", linewidth=1, zorder=0)
    axes.set(xscale="log", xlabel="Rows (tokens)", ylabel="Speed over cuBLAS's on bfloat16")
    axes.set_title(f"{report['card']}: the mean and the range of the sweep's layers")
    ticked(axes.xaxis, list(layers))
    axes.legend(title="Weights")
    return figure


def every_job(report):
    bars = {
        f"{start}{job} ({unit.removeprefix('of ')})": report["ratios"][name]
        for section, start in CHARTED.items()
        for name, (job, unit) in SECTIONS[section].items()
        if name in report["ratios"]
    }
    figure = Figure((10, 0.27 * len(bars) + 0.8), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [min(ratio, LONGEST_BAR) for ratio in bars.values()], color=BLUE)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in bars.values()], padding=3)
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.set(xlim=(0, 1.8), ylim=(len(bars) - 0.4, -0.6), title=report["card"])
    axes.set_xlabel(f"Higher is faster. Bars stop at {LONGEST_BAR}.")
    return figure


CHARTS = {"sweep": every_case, "weights": by_rows, "performance": every_job}


def save(figure, file):
    with matplotlib.rc_context({"svg.hashsalt": "devkit", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
