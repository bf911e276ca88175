"""Every public function assembles for each architecture that has it. This needs no GPU."""

import inspect
import re

import numpy as np
import pytest
from numba import cuda
from numba.cuda.cudadrv import nvrtc

import devkit as dk
from devkit import tile
from devkit.runtime.device.architecture import architecture_for
from devkit.runtime.launch.signatures import signature_of
from typing_ext.compat import assembly

X = np.zeros((64, 64), np.float16)
MAP = tile.TensorMap(X, 64)
ARCHITECTURES = [cc for cc in nvrtc.get_supported_ccs() if cc >= (7, 5)]


@cuda.jit
def on_any_card(x):
    t, sums = tile.shared(np.float16, 64, 64), tile.accumulator(16, 16)
    tile.copy_async(t, x, (0, 0))
    tile.commit_copies()
    tile.wait_copies()
    tile.multiply(sums, t, t)
    sums[0, 0] = tile.mma(tile.load_a(t, 0, 0), tile.load_b(t, 0, 0)[0], sums[0, 0])
    tile.store_fragments(t, 0, 0, sums[0, 0], sums[0, 1])
    tile.arrive(1, 32)
    tile.sync(2, 32)
    tile.store(x, tile.fragment_place(), sums)
    whole = tile.load(x, (0, 0), 16, 16) + tile.full(16, 16, 1.0) + tile.indices(sums)[0]
    tile.store(x, (0, 0), tile.apply(whole, (0, 0), dk.relu))


@cuda.jit
def with_tma(x, out):
    t, ring, done = (
        tile.shared(np.float16, 64, 64),
        tile.pipeline(8192, 1, 1),
        tile.barrier(8208, 2),
    )
    stage, arrived = tile.acquire(ring, 0, t.nbytes)
    tile.tma_load(t[stage], x, (0, 0), arrived)
    tile.tma_fence()
    tile.tma_store(out, (0, 0), t[tile.receive(ring, 0)])
    tile.tma_wait()
    tile.release(ring, 0)
    tile.drain(ring, 1)
    tile.assist(ring, 1)
    tile.barrier_arrive(done)
    tile.barrier_expect(done, 0)
    tile.barrier_wait(done, 0)


@cuda.jit(launch_bounds=(384, 1))
def in_a_cluster(x):
    t, ring = tile.shared(np.float16, 64, 64), tile.pipeline(8192, 1, 1, 2)
    if cuda.threadIdx.x < 128:
        tile.set_registers(40, 168)
        tile.tma_load(t, x, (64 * tile.cluster(2), 0), tile.acquire(ring, 0, t.nbytes)[1], 2)
    else:
        tile.set_registers(232, 168)
        tile.release(ring, 0)


@cuda.jit
def on_hopper(x):
    t, sums = tile.shared(np.float16, 64, 64), tile.accumulator(16, 64)
    tile.wgmma(sums, t, t)
    tile.wgmma_wait(sums)
    tile.store(x, (0, 0), sums)


# These are each kernel's arguments, the architectures that have it, and what its PTX must hold.
KERNELS = {
    on_any_card: ((X,), lambda cc: True, "mma.sync"),
    with_tma: ((MAP, MAP), lambda cc: cc >= (9, 0), "cp.async.bulk.tensor"),
    in_a_cluster: ((MAP,), lambda cc: cc >= (9, 0), "multicast::cluster"),
    on_hopper: ((X,), lambda cc: cc == (9, 0), "wgmma.mma_async"),
}


def test_the_kernels_here_call_every_public_function():
    source = "".join(inspect.getsource(kernel.py_func) for kernel in KERNELS)
    assert {"TensorMap", *re.findall(r"tile\.(\w+)\(", source)} == set(tile.__all__)


@pytest.mark.parametrize(
    "kernel, cc",
    [
        pytest.param(kernel, cc, id=f"{kernel.__name__}-sm_{cc[0]}{cc[1]}")
        for kernel, (_, has_it, _) in KERNELS.items()
        for cc in filter(has_it, ARCHITECTURES)
    ],
)
def test_it_assembles(kernel, cc):
    args, _, instruction = KERNELS[kernel]
    built = assembly.assemble(kernel, signature_of(kernel, args), architecture_for(cc))
    assert instruction in built.ptx and built.cubin
    assert "refuse" not in built.ptx and "__local_depot" not in built.ptx  # Maps are read in place.
    is_slow = kernel is in_a_cluster and cc[0] == 12  # These cards multicast in software.
    assert bool(re.search("(?i)warning|performance loss", built.report)) == is_slow, built.report


@pytest.mark.parametrize("cc", ARCHITECTURES, ids=str)
@pytest.mark.parametrize(
    "dtype, lanes, sums, oldest",
    [
        (np.float32, 2, np.float32, (8, 0)),
        (np.int8, 8, np.int32, (7, 5)),
        (np.float64, 2, np.float64, (8, 0)),
    ],
)
def test_mma_of_other_types_assembles(dtype, lanes, sums, oldest, cc):
    both = 2 * lanes

    @cuda.jit
    def product(x, c):
        dk.store(c, 0, tile.mma(dk.load(x, 0, both), dk.load(x, 0, lanes), dk.load(c, 0, 4)))

    ptx = dk.summary(product, np.zeros(16, dtype), np.zeros(4, sums), cc=cc).ptx
    assert ("mma.sync" in ptx) == (cc >= oldest)


@pytest.mark.parametrize("cc", [cc for cc in ARCHITECTURES if cc >= (9, 0)])
def test_a_tensor_map_is_an_aligned_parameter(cc):
    ptx = dk.summary(with_tma, MAP, MAP, cc=cc).ptx
    assert len(re.findall(r"\.param \.align 64 \.b8 \w+\[128\]", ptx)) == 2
    assert (".shared::cluster.global" in ptx) == (cc == (9, 0))
