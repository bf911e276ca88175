"""Real processes."""

import pytest

from tests.processes import launched

JOB = "-m", "tests.devkit.distributed.job"
on_gpu = pytest.mark.gpu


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
