"""numba-cuda's own tests, with and without the allocator: `python -m tests.numba_suite`.

It needs a GPU. This module is also the pytest plugin that they need outside their repository.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.processes import ROOT

CUDAPY = "ipc", "cuda_array_interface", "array", "multithreads"
MODULES = ["numba.cuda.tests.cudadrv", *(f"numba.cuda.tests.cudapy.test_{n}" for n in CUDAPY)]
CANNOT_PASS = {"TestIpcMemory.test_ipc_handle"}  # docs/memory.md says why


@pytest.fixture(scope="class")
def initialize_from_pytest_config(request):
    request.cls._dump_failed_filechecks = False
    if hasattr(request.module, "FUTURE_TIMEOUT"):  # 4 s, in which a process must start
        request.module.FUTURE_TIMEOUT = 120


def start(manager, folder):
    options = f"-q -n 4 --dist loadfile -p {__spec__.name} -o consider_namespace_packages=true"
    command = [sys.executable, "-m", "pytest", *options.split(), f"--junitxml={manager}.xml"]
    path = os.pathsep.join([str(ROOT), *sys.path])
    environment = os.environ | {"NUMBA_CUDA_MEMORY_MANAGER": manager, "PYTHONPATH": path}
    command += ["--pyargs", *MODULES]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)


def outcomes(report):
    """By test: "passed", "skipped", or the failure's text."""
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}"
        failures = [child.text or "failed" for child in case if child.tag in ("failure", "error")]
        outcome = "passed" if case.find("skipped") is None else "skipped"
        found[name] = failures[0] if failures else outcome
    return found


def main():
    managers = "default", "devkit.memory"
    with tempfile.TemporaryDirectory() as folder:
        for run in [start(manager, folder) for manager in managers]:
            run.wait()
        theirs, ours = results = [outcomes(Path(folder, f"{name}.xml")) for name in managers]
    for manager, result in zip(managers, results, strict=True):
        passed, skipped = (list(result.values()).count(kind) for kind in ("passed", "skipped"))
        print(f"{manager}: {passed} of {len(result)} passed, {skipped} skipped")
    lost = {n: ours.get(n, "never ran") for n in theirs if theirs[n] == "passed" != ours.get(n)}
    for name, outcome in lost.items():
        print(f"{name}: {outcome[-3000:]}")
    unexpected = {name for name in lost if lost[name] != "skipped"} - CANNOT_PASS
    if unexpected or "passed" not in theirs.values():
        sys.exit(f"failed: {', '.join(unexpected) or 'nothing ran'}")


if __name__ == "__main__":
    main()
