"""A C++ function as the prolog of a sparse product, and a Python one inside a C++ kernel."""

import numpy as np
from numba import cuda

import devkit as dk

from .course import ON_GPU, fetched, normal, placed, report, size

SOURCE = 'extern "C" __device__ float magnitude(float v) { return fabsf(v); }'
# The emulator runs no C++, so it gets a stand-in.
magnitude = dk.cpp.function(SOURCE, "magnitude", np.float32, np.float32, portable=lambda v: abs(v))


@cuda.jit
def plain_product(data, x, out):
    i, total = cuda.grid(1), np.float32(0)
    for d in range(3):
        if 0 <= i + d - 1 < len(x):
            total += abs(data[d, i]) * x[i + d - 1]
    out[i] = total


n = size(1 << 24, 256)
data, x = normal((3, n)), normal(n)
arrays = placed(data, x, np.empty_like(x))
a = dk.sparse.DIA(arrays[0], [-1, 0, 1], (n, n), index="row")
calls = {
    "devkit": lambda: dk.sparse.matmul(a, arrays[1], matrix_prolog=magnitude, out=arrays[2]),
    "plain Numba": lambda: dk.launch(plain_product, n // 256, 256, *arrays),
}
calls["devkit"]()
expected = sum(abs(data[d]) * np.pad(x, 1)[d : d + n] for d in range(3))
np.testing.assert_allclose(fetched(arrays[2]), expected, atol=1e-5)

rectify = dk.cpp.compile(dk.relu, dk.float32x4, dk.float32x4, name="rectify")
source = "__global__ void run(float4* x) { x[threadIdx.x] = rectify(x[threadIdx.x]); }"
kernel = dk.cpp.kernel(source, "run", link=rectify)
assert "call" not in kernel.ptx  # The linker has inlined it.
if ON_GPU:
    dk.launch(kernel, 1, 64, arrays[1])
    assert np.array_equal(fetched(arrays[1])[:256], np.maximum(x[:256], 0))
report(calls)
