"""numba-cuda's own `cudapy` tests on the emulator: `python -m tests.cudapy_suite [module ...]`.

Each module runs in a process of its own, which is started again after a test crashes or hangs.
That process, and any Python that its tests start, is inside `emulated()` from its first line. This
module is also the pytest plugin through which such a process reports.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.numba_suite import initialize_from_pytest_config  # noqa: F401 (Their tests need it.)
from tests.processes import ROOT

PACKAGE, PLUGIN = "numba.cuda.tests.cudapy", "tests.cudapy_suite"
LEAST_SHARE = 0.9
OUTCOMES = "passed", "skipped", "failed"  # A test gets the last of those that its parts have.
_JOURNAL = "CUDAPY_SUITE_JOURNAL"
_STARTUP = "from devkit.testing import emulated\nblock = emulated()\nblock.__enter__()\n"


def _record(test, event, why=""):
    with open(os.environ[_JOURNAL], "a") as journal:
        print(json.dumps([test, event, why]), file=journal)


def _events(journal):
    return [json.loads(line) for line in Path(journal).read_text().splitlines()]


def _name(node_id):
    return node_id.partition("::")[2]


def _reason(report):
    if report.skipped:
        return "expected failure" if hasattr(report, "wasxfail") else report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else str(report.longrepr or "").strip().rpartition("\n")[2]


def pytest_collectreport(report):
    if not report.passed:
        _record("", report.outcome, _reason(report))


def pytest_collection_modifyitems(items):
    started = {test for test, event, _ in _events(os.environ[_JOURNAL]) if event == "started"}
    items[:] = [item for item in items if _name(item.nodeid) not in started]
    for item in items:
        _record(_name(item.nodeid), "collected")


def pytest_runtest_logstart(nodeid):
    _record(_name(nodeid), "started")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _record(_name(report.nodeid), report.outcome, _reason(report))


def pytest_runtest_logfinish(nodeid):
    _record(_name(nodeid), "finished")


def _run_pytest(module, folder, journal, timeout):
    """Run the tests that have not started yet. Return what ended the process, in words."""
    path = os.pathsep.join([str(folder), str(ROOT), *filter(None, sys.path)])
    environment = os.environ | {"PYTHONPATH": path, _JOURNAL: str(journal)}
    environment |= {"NUMBA_ENABLE_CUDASIM": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = f"-q --tb=short -p {PLUGIN} -p no:cacheprovider -o consider_namespace_packages=true"
    with open(journal.with_suffix(".log"), "a") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "pytest", *options.split(), "--pyargs", module],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    os.utime(journal)
    try:
        while time.time() - journal.stat().st_mtime < timeout:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return f"the process ended with status {process.wait(0.5)}"
        return f"it was stopped after {timeout:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The group has the test's own children too.
        process.wait()


def _tests_in_source(module, folder):
    """Return the names of a module's tests without importing it."""
    file = Path(folder, f"{module}.py")
    if module.startswith(PACKAGE):
        file = _package_folder() / f"{module.rpartition('.')[2]}.py"
    names = re.findall(r"def (test\w*)", file.read_text())
    return [f"{name} ({number})" for number, name in enumerate(names)] or ["the module"]


def run_module(module, folder, timeout):
    """Return each test's outcome, with the reason for it. Whatever did not finish has failed."""
    journal, endings = Path(folder, f"{module}.jsonl"), {}
    journal.write_text("")
    while True:
        ending, tests = _run_pytest(module, folder, journal, timeout), collections.defaultdict(set)
        for test, event, _ in (events := _events(journal)):
            tests[event].add(test)
        broken = tests["started"] - tests["finished"] - endings.keys()
        endings |= dict.fromkeys(broken, ending)
        if not broken or tests["collected"] <= tests["started"]:
            break
    results = {}
    for test, event, why in events:
        before = results.get(test, ("passed",))[0]
        if event in OUTCOMES and OUTCOMES.index(event) >= OUTCOMES.index(before):
            results[test] = event, why
    for test in tests["collected"] - (tests["finished"] & results.keys()):
        results[test] = "failed", endings.get(test, ending)
    if not tests["collected"]:  # Its tests share the fate of a module that does not import.
        return dict.fromkeys(_tests_in_source(module, folder), results.get("", ("failed", ending)))
    return results


def _package_folder():
    return Path(importlib.util.find_spec("numba_cuda").origin).parent.joinpath(*PACKAGE.split("."))


def prepare(folder):
    """Make every Python that has `folder` on its path start inside `emulated()`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "sitecustomize.py").write_text(_STARTUP)


def summary(counts):
    """Return a line of counts, and whether enough of the tests that ran have passed."""
    ran = counts["passed"] + counts["failed"]
    share = counts["passed"] / max(ran, 1)
    line = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    return f"{line}: {share:.1%} of the {ran} that did not skip", share >= LEAST_SHARE


def main():
    known = sorted(file.stem for file in _package_folder().glob("test_*.py"))
    parser = argparse.ArgumentParser(f"python -m {PLUGIN}", description=__doc__.splitlines()[0])
    parser.add_argument("modules", nargs="*", help="such as test_atomics; by default, all")
    parser.add_argument("--workers", type=int, default=1, help="modules to run at once")
    parser.add_argument("--timeout", type=float, default=300, help="seconds that a test may take")
    parser.add_argument("--logs", help="a folder in which to keep pytest's output")
    options = parser.parse_args()
    names = [f"test_{name.removeprefix('test_')}" for name in options.modules] or known
    if unknown := set(names) - set(known):
        parser.error(f"{PACKAGE} has no {', '.join(sorted(unknown))}")

    counts = collections.Counter()
    with (
        tempfile.TemporaryDirectory() as temporary,
        concurrent.futures.ThreadPoolExecutor(options.workers) as pool,
    ):
        prepare(folder := Path(options.logs or temporary).resolve())
        runs = pool.map(lambda n: run_module(f"{PACKAGE}.{n}", folder, options.timeout), names)
        for name, results in zip(names, runs, strict=True):
            own = collections.Counter(outcome for outcome, _ in results.values())
            counts += own
            print(f"{name}: {', '.join(f'{n} {outcome}' for outcome, n in sorted(own.items()))}")
            for test, (outcome, why) in results.items():
                if outcome == "failed":
                    print(f"    {test}: {' '.join(why.split())[:200]}")
            sys.stdout.flush()
    line, is_enough = summary(counts)
    print(line)
    sys.exit(0 if is_enough else f"fewer than {LEAST_SHARE:.0%} passed")


if __name__ == "__main__":
    main()
