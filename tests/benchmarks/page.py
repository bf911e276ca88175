"""Writes docs/performance.md and its charts from docs/benchmarks.json."""

import json
from pathlib import Path

from . import charts
from .labels import COPY, SECTIONS, SWEEP

DOCS = Path(__file__).parents[2] / "docs"
NOISE = 0.05  # Ratios to a peer's speed move by up to this much between runs and machines.
INTRODUCTION = """# Performance

This page sets devkit beside its fastest peers, losses included. A speed within {noise:.0%} of the
peer's is called equal, and a greater loss is in bold. [Benchmarks](benchmarks.md) has the method,
and [benchmarks.json](benchmarks.json) has every timing and version. `make benchmarks` writes this
page and its charts.

The figures are from an {card}, at commit {commit}.

## The sweep

The sweep runs many shapes of each kind of work. Its figures are devkit's speed over the peer's.
"""
AFTER_THE_SWEEP = """
![Every case of the sweep, by group](sweep.svg)

Quantised weights save time while a product is bound by memory, which is up to about 128 rows.

![Speed against the number of rows, for each format of weights](weights.svg)

## Large, regular shapes

Most of the benchmarks below time a job on the shapes that suit every library best. Read the
peers' figures with three cautions.

- torch.compile is much faster on an H100 than on an H200 at some memory-bound jobs: for bias + GELU
  it reaches 0.95 of a copy there.
- Compiled torchao dequantises at 0.95 to 0.97 of a copy in most runs, which equals devkit. If the
  table shows less, the peer ran slowly that time. It does not mean that devkit is faster.
- The peer for quantising down columns is torchao's general path under torch.compile, which is not
  tuned for that job: torchao 0.18's own kernels for it need sm_100.

![Each job's speed as a share of the peer's, or of a copy's](performance.svg)
"""


def speed(ratio):
    """A speed over a peer's, as the page and the README say it."""
    if abs(ratio - 1) <= NOISE:
        return f"equal ({ratio:.2f})"
    return f"{ratio:.2f}" if ratio > 1 else f"**{ratio:.2f}**"


def result(report, name, unit):
    ratio = report["ratios"].get(name)
    if unit == "seconds":
        return f"{report['microseconds'][name]['devkit'] / 1e6:.2f} s"
    if ratio is None:
        return ", ".join(f"{who} {outcome}" for who, outcome in report["outcomes"][name].items())
    if unit.endswith("'s speed") and unit.startswith("of "):
        peer = unit.removeprefix("of ").removesuffix("'s speed")
        return f"{speed(ratio)} against {peer}"
    return f"{ratio:.2f} {unit}" if ratio < 10 else f"{ratio:.0f} {unit}"


def best_peer(report, name):
    """The share of a copy's bandwidth that the fastest other library reaches."""
    times = report["microseconds"][name]
    peers = {who: time for who, time in times.items() if "torch" in who}
    if not peers or "devkit" not in times:
        return ""
    who = min(peers, key=peers.get)
    return f"{who}: {report['ratios'][name] * times['devkit'] / peers[who]:.2f}"


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def sweep_table(report, groups=SWEEP, names_the_worst=True):
    rows = []
    for group in groups:
        cases, (work, peer) = report["sweep"][group], SWEEP[group]
        worst, mean = min(cases, key=cases.get), report["ratios"][f"sweep_{group}_mean"]
        rows.append([work, peer, speed(mean), speed(cases[worst])])
        rows[-1] += [f"`{group}`: {worst.strip()}"] * names_the_worst
    headings = ["Work", "Fastest peer", "Geometric mean", "Worst case"]
    return table(headings + ["Its group and shape"] * names_the_worst, rows)


def section_table(report, jobs):
    ran = report["microseconds"].keys() | report["outcomes"].keys()
    has_peers, rows = any(unit == COPY for _, unit in jobs.values()), []
    for name in filter(ran.__contains__, jobs):
        job, unit = jobs[name]
        rows.append([job, f"`{name}`", result(report, name, unit)])
        rows[-1] += [best_peer(report, name) if unit == COPY else ""] * has_peers
    return table(
        ["Job", "Benchmark", "devkit's result"] + ["Fastest peer's share"] * has_peers, rows
    )


def text(report):
    parts = [INTRODUCTION.format(**report, noise=NOISE), sweep_table(report)]
    parts.append(AFTER_THE_SWEEP.lstrip())
    parts += [f"## {name}\n\n{section_table(report, jobs)}" for name, jobs in SECTIONS.items()]
    return "\n".join(parts)


def readme(report, before):
    """The README, with the sweep's table in place of the first table under its Speed heading."""
    head, heading, rest = before.partition("## Speed\n")
    start = rest.index("\n| ") + 1
    end = rest.index("|\n\n", start) + 2
    return head + heading + rest[:start] + sweep_table(report, names_the_worst=False) + rest[end:]


if __name__ == "__main__":
    results, front = json.loads((DOCS / "benchmarks.json").read_text()), DOCS.parent / "README.md"
    (DOCS / "performance.md").write_text(text(results))
    front.write_text(readme(results, front.read_text()))
    for name, draw in charts.CHARTS.items():
        charts.save(draw(results), DOCS / f"{name}.svg")
