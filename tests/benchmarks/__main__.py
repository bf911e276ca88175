import argparse
import json
import platform
import subprocess
from datetime import date
from importlib import metadata
from pathlib import Path

from cuda.bindings import driver
from numba import cuda

import devkit as dk

from . import arithmetic, bandwidth, latency  # noqa: F401  (they register their benchmarks)
from .registry import BENCHMARKS

PACKAGES = ("numba-cuda", "numba", "numpy", "torch", "triton", "torchao")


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
    card, results = cuda.get_current_device().name, {}
    print(card)
    for name in options.names or BENCHMARKS:
        result = results[name] = BENCHMARKS[name]()
        ratio = "" if result.ratio is None else f"{result.ratio:.3f}"
        print(f"{name:<20} {ratio:>6}  {result.meaning}")
        for contender, time in result.microseconds.items():
            print(f"    {contender:<28} {time:12.1f} us", flush=True)
    if options.json:
        report = {
            "format": 1,
            "card": card,
            "date": date.today().isoformat(),
            "commit": options.commit or checked_out_commit(),
            "versions": versions(),
            "ratios": {n: round(r.ratio, 4) for n, r in results.items() if r.ratio is not None},
            "microseconds": {
                name: {contender: round(time, 2) for contender, time in result.microseconds.items()}
                for name, result in results.items()
            },
        }
        options.json.write_text(json.dumps(report, indent=2) + "\n")


main()
