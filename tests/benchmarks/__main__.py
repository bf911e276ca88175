import argparse
import json
import platform
import subprocess
import traceback
from datetime import date
from importlib import metadata
from pathlib import Path

from cuda.bindings import driver
from numba import cuda

import devkit as dk

from . import (  # noqa: F401
    allocator,
    arithmetic,
    attention,
    bandwidth,
    distributed,
    experts,
    fft,
    latency,
    matmul,
    mlir,
    mx,
    sort_and_scan,
    stencils,
    three_lanes,
    tools,
    training,
)
from .registry import BENCHMARKS

PACKAGES = (
    "numba-cuda",
    "numba-cuda-mlir",
    "numba",
    "numpy",
    "torch",
    "triton",
    "torchao",
    "rmm-cu13",
    "rmm-cu12",
    "nvmath-python",
)


def versions():
    found = {"python": platform.python_version(), "devkit": dk.__version__}
    found["driver_api"] = str(driver.cuDriverGetVersion()[1])
    return found | {p: d.version for p in PACKAGES for d in metadata.distributions(name=p)}


def checked_out_commit():
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def record(report, name, result):
    ratio = "" if result.ratio is None else f"{result.ratio:.3f}"
    print(f"{name:<20} {ratio:>6}  {result.meaning}", flush=True)
    if result.ratio is not None:
        report["ratios"][name] = round(result.ratio, 4)
    for contender, time in result.microseconds.items():
        report["microseconds"].setdefault(name, {})[contender] = round(time, 2)
        print(f"    {contender:<44} {time:12.1f} us")
    for contender, outcome in result.outcomes.items():
        report["outcomes"].setdefault(name, {})[contender] = outcome
        print(f"    {contender:<44} {outcome:>12}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
    if not dk.uses_gpu():
        parser.exit(1, "The benchmarks need a GPU.\n")

    dk.memory.install()
    report = {
        "format": 1,
        "card": cuda.get_current_device().name,
        "date": date.today().isoformat(),
        "commit": options.commit or checked_out_commit(),
        "versions": versions(),
        "ratios": {},
        "microseconds": {},
        "outcomes": {},
    }
    print(report["card"])
    failed = []
    for name in options.names or BENCHMARKS:
        try:
            record(report, name, BENCHMARKS[name]())
        except Exception:  # One missing peer or wrong result must not cost the other figures.
            traceback.print_exc()
            failed.append(name)
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    if failed:
        parser.exit(1, f"failed: {', '.join(failed)}\n")


main()
