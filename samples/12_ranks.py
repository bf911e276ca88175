"""An all-reduce with half the bytes on the wire: `mpiexec -n 4 python -m samples.12_ranks`."""

import numpy as np
from mpi4py import MPI
from numba import cuda

import devkit as dk
from devkit import distributed

from .course import ON_GPU, fetched, placed, size

world = MPI.COMM_WORLD
device = world.rank % len(cuda.gpus) if ON_GPU else None
distributed.initialize(device, world)  # With a GPU for each rank, add backends=["nccl"].

gradient = np.random.default_rng(world.rank).standard_normal(size(1 << 24, 1000), np.float32)
(on_device,) = placed(gradient)


def with_devkit():
    return distributed.all_reduce(on_device, dk.stages.scale(1 / world.size))


def with_plain_numba():
    total = np.empty_like(gradient)
    world.Allreduce(fetched(on_device), total)
    return placed(total / world.size)[0]


mean, exact = fetched(with_devkit()), fetched(with_plain_numba())
assert np.linalg.norm(mean - exact) < 0.05 * np.linalg.norm(exact)
assert len(set(world.allgather(mean[:1000].tobytes()))) == 1  # the same bits on every rank
calls = {"devkit": with_devkit, "plain Numba and MPI": with_plain_numba} if ON_GPU else {}
times = {name: dk.benchmark(call, repeats=3, warmup=1).median for name, call in calls.items()}
if world.rank == 0:
    print(f"The result is right on {world.size} ranks.")
    for name, time in times.items():
        print(f"  {name:<28} {time * 1e6:9.1f} us")
