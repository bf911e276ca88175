import math

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from tests.lanewise import run_once


def test_it_counts_as_range_does():
    def kernel(out):
        for i in dk.unroll(9, 0, -2):
            if i == 7:
                continue
            for j in dk.unroll(len(dk.half2(0))):
                out[0] = out[0] * 10 + i - j
            if i == 3:
                break
        for _ in dk.unroll(0):
            out[0] = 0

    out = np.zeros(1, np.int64)
    run_once(kernel, out)
    assert out[0] == 985432


def test_a_heavy_loop_leaves_its_array_in_registers():
    def local_bytes(turns):
        @cuda.jit
        def kernel(x):
            own = cuda.local.array(32, np.float32)
            for i in turns(32):
                own[i] = math.erf(math.tanh(math.lgamma(x[i]))) + math.erfc(x[i]) ** x[0]
            for i in turns(32):
                x[i] = own[31 - i]

        return dk.summary(kernel, np.ones(32, np.float32), cc=(9, 0)).local_bytes

    assert local_bytes(range) >= 128 and local_bytes(dk.unroll) == 0


@pytest.mark.slow
def test_a_loop_with_a_long_body():
    body = "".join(f"  x[i] = math.erfc(x[i]) + math.lgamma(x[{n}])\n" for n in range(16))
    source = f"def kernel(x):\n for i in dk.unroll(8):\n{body}  cuda.syncthreads()"
    exec(source, names := {"dk": dk, "math": math, "cuda": cuda})
    assert dk.summary(cuda.jit(names["kernel"]), np.ones(32, np.float32)).ptx.count("bar.sync") == 8
