"""Programs that need a process of their own."""

import functools
import inspect
import os
import shutil
import subprocess
import sys
import sysconfig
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


def own_process(**environment):
    """Runs a test in a new interpreter, which must exit cleanly. Its arguments must have reprs."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            path = ".".join(Path(inspect.getfile(test)).relative_to(ROOT).with_suffix("").parts)
            program = f"import {path} as m; m.{test.__name__}.__wrapped__(**{arguments!r})"
            finished = python("-X", "faulthandler", "-c", program, **environment)
            assert finished.returncode == 0 and "Traceback" not in finished.stderr, finished.stderr

        return run

    return decorate


def launched(launcher, ranks, *args, **environment):
    """The output of a Python program on several ranks, under "mpiexec" or "torchrun"."""
    if launcher == "torchrun":
        starter = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        starter += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    else:
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        starter = [shutil.which("mpiexec", path=path), "-n", str(ranks), sys.executable]
    finished = subprocess.run(
        [*starter, *args],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
