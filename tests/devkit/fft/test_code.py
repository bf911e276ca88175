"""What `block_fft` compiles to, and the kernels of its benchmarks. This needs no GPU."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose

import devkit as dk
from tests.benchmarks import fft

from .errors import normal, transforming

pytestmark = pytest.mark.slow
X = np.zeros((2, 2), np.complex64)


@pytest.mark.parametrize("cc", [(7, 5), (9, 0), (12, 0)], ids=str)
def test_it_is_straight_code_in_registers(cc):
    report = dk.summary(transforming(1024, 8, 2), X, X, False, cc=cc)
    assert report.local_bytes == report.float64 == 0 and report.registers <= 96
    assert report.ptx.count("bar.sync") + report.ptx.count("barrier.sync") == 4
    assert report.ptx.count("selp") < 200  # A loop over lanes that stayed rolled has many more.
    assert "__assertfail" in report.ptx and "refuse" not in report.ptx


def test_a_full_block_gets_few_enough_registers_to_launch():
    @cuda.jit(device=True)
    def forward(v):
        return dk.block_fft(v, 4096)

    @cuda.jit
    def kernel(x):
        dk.store(x, cuda.threadIdx.x * 4, forward(dk.load(x, cuda.threadIdx.x * 4, 4)))

    report = dk.summary(kernel, np.zeros(4096, np.complex128), block=1024)
    assert report.registers <= 64 and report.resident_blocks == 1


@pytest.mark.parametrize("variant", [fft.Variant(4, False), fft.Variant(16, True)], ids=str)
def test_the_benchmarks_kernels_convolve(rng, variant):
    x, response = normal(rng, 32, 64), normal(rng, 64)
    fft.call_of(variant, x, out := np.empty_like(x), response)()
    assert_allclose(out, np.fft.ifft(np.fft.fft(x) * response), atol=1e-5)
