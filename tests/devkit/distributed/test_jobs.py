"""Real processes."""

import pytest

from tests.processes import launched

JOB = "-m", "tests.devkit.distributed.job"
on_gpu, pytestmark = pytest.mark.gpu, pytest.mark.slow


@pytest.mark.parametrize(
    "kind, backend, ranks, package",
    [
        ("mpi", "group", 1, "mpi4py"),
        ("mpi", "group", 2, "mpi4py"),
        ("mpi", "group", 4, "mpi4py"),
        ("gloo", "group", 3, "torch"),
        pytest.param("nccl", "group", 1, "torch", marks=on_gpu),
        pytest.param("mpi", "nccl", 1, "nccl.core", marks=on_gpu),
        pytest.param("mpi", "nvshmem", 1, "nvshmem.core", marks=on_gpu),
    ],
)
def test_every_rank_gets_the_bits_that_one_process_computes(kind, backend, ranks, package):
    pytest.importorskip(package)
    output = launched("mpiexec" if kind == "mpi" else "torchrun", ranks, *JOB, kind, backend)
    assert output.count("agrees") == ranks


FAILING = """
import numpy as np
from mpi4py import MPI
from devkit.distributed import all_reduce, finalize, initialize
world = MPI.COMM_WORLD
def fail():
    if world.rank == 1:
        raise {}
{}
"""


@pytest.mark.parametrize(
    "error, program",
    [
        ("KeyError", "initialize(None, world); fail(); all_reduce(np.ones(3))"),
        ("OSError", "fail(); initialize(None, world)"),
        ("KeyboardInterrupt", "initialize(None, world); finalize(); fail(); world.Barrier()"),
    ],
)
def test_an_uncaught_exception_on_one_rank_ends_the_job(error, program):
    pytest.importorskip("mpi4py")
    with pytest.raises(AssertionError, match=error):  # A hang would raise TimeoutExpired.
        launched("mpiexec", 2, "-c", FAILING.format(error, program))


def test_an_exception_that_was_only_reported_does_not_abort_the_job():
    pytest.importorskip("mpi4py")
    program = "import code; code.InteractiveInterpreter(globals()).runsource('fail()'); print('on')"
    assert launched("mpiexec", 2, "-c", FAILING.format("KeyError", program)).count("on") == 2
