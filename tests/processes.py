"""Programs that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FORBID_THE_DRIVER = """
from numba import cuda
from cuda.bindings import driver
type(cuda.driver.driver).ensure_initialized = driver.cuInit = lambda _: exit("the driver started")
"""


def python(*args, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )


def output_of(program, **environment):
    finished = python("-c", program, **environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
