"""The cache, linked functions, sparse products and the emulator."""

import os
import tempfile

import numpy as np

import devkit as dk
from samples.timing import median_seconds

from .latency import DEMO, in_a_new_process
from .registry import Measurement, benchmark


@benchmark
def warm_start():
    with tempfile.TemporaryDirectory() as folder:
        cold = in_a_new_process(*DEMO, runs=1, DEVKIT_CACHE_DIR=folder)
        times = {"cold": cold, "warm": in_a_new_process(*DEMO, DEVKIT_CACHE_DIR=folder)}
    return Measurement(times["warm"] / times["cold"], "time over a cold compile's", times)


ITERATE = """
__global__ void iterate(T* x, T c, int turns) {
  T v = x[blockIdx.x * blockDim.x + threadIdx.x];
  for (int turn = 0; turn < turns; ++turn) v = step(v, c);
  x[blockIdx.x * blockDim.x + threadIdx.x] = v;
}
"""
STEPS = {
    dk.float32x4: "using T = float4; __device__ T step(T v, T c) { return {fmaf(v.x, v.x, c.x), "
    "fmaf(v.y, v.y, c.y), fmaf(v.z, v.z, c.z), fmaf(v.w, v.w, c.w)}; }",
    dk.half2: "#include <cuda_fp16.h>\n"
    "using T = __half2; __device__ T step(T v, T c) { return __hfma2(v, v, c); }",
}


def step(v, c):
    return dk.fma(v, v, c)


@benchmark
def linked_function():
    import cupy

    seconds, ratios = {}, []
    for kind, in_cpp in STEPS.items():
        alias = in_cpp.partition(" __device__")[0]
        kernels = {
            "devkit": dk.cpp.kernel(
                alias + ITERATE, "iterate", link=dk.cpp.compile(step, kind, kind, kind)
            ),
            "C++": dk.cpp.kernel(in_cpp + ITERATE, "iterate"),
        }
        start = cupy.random.random(kind.size << 22).astype(kind.real_dtype)
        arrays = {name: start.copy() for name in kernels}
        calls = {
            name: lambda k=k, x=arrays[name], c=kind(-1.4): dk.launch(k, 1 << 14, 256, x, c, 1000)  # noqa: B008
            for name, k in kernels.items()
        }
        times = median_seconds(calls, repeats=5)
        assert (arrays["devkit"] == arrays["C++"]).all() and (arrays["C++"] != start).any()
        seconds |= {f"{name}, {kind.numba_type}": time for name, time in times.items()}
        ratios.append(times["C++"] / times["devkit"])
    return Measurement.of_seconds(min(ratios), "speed over C++'s", seconds)


SIDE = 4096
STENCIL = [-SIDE, -1, 0, 1, SIDE]


def nvmath_product(a, x):
    import cupy
    from nvmath.sparse import Matmul, ust

    y = cupy.zeros_like(x)
    product = Matmul(*map(ust.Tensor.from_package, (a, x, y)), beta=1.0)
    product.plan()
    product.execute()
    assert cupy.allclose(y, a @ x, atol=1e-4)
    return product.execute


@benchmark
def diagonal_product():
    """The five-point stencil of a 4096 x 4096 grid, in float32."""
    import cupy
    import cupyx.scipy.sparse

    size = SIDE * SIDE
    data, x = (cupy.random.standard_normal(shape, np.float32) for shape in ((5, size), size))
    theirs = cupyx.scipy.sparse.dia_matrix((data, STENCIL), shape=(size, size))
    a, rows, target = dk.sparse.matrix(theirs), theirs.tocsr(), data.copy()
    compressed = dk.sparse.matrix(rows)
    for ours in (a, compressed):
        assert cupy.allclose(dk.sparse.matmul(ours, x), rows @ x, atol=1e-4)
    calls = {
        "devkit": lambda: dk.sparse.matmul(a, x),
        "devkit, CSR": lambda: dk.sparse.matmul(compressed, x),
        "CuPy, CSR": lambda: rows @ x,
        "nvmath": nvmath_product(theirs, x),
        "device copy": lambda: target.data.copy_from_device_async(data.data, data.nbytes),
    }
    seconds = median_seconds(calls) | median_seconds({"CuPy": lambda: theirs @ x}, 3, 2)
    ratio = (7 / seconds["devkit"]) / (10 / seconds["device copy"])
    return Measurement.of_seconds(ratio, "bandwidth over a copy's", seconds)


REDUCTION = """
import numpy as np
from numba import cuda

@cuda.jit
def total(x, out):
    tile, t = cuda.shared.array(128, np.float32), cuda.threadIdx.x
    tile[t] = x[cuda.grid(1)]
    for level in range(7):
        cuda.syncthreads()
        if t < 64 >> level:
            tile[t] += tile[t + (64 >> level)]
    if t == 0:
        out[cuda.blockIdx.x] = tile[0]

x, out = np.ones(8 * 128, np.float32), np.zeros(8, np.float32)
"""


@benchmark
def emulator():
    """Each is timed on its second launch."""
    ours, theirs = "dk.launch(total, 8, 128, x, out)", "total[8, 128](x, out)"
    check = "; assert (out == 128).all()"
    with (
        tempfile.TemporaryDirectory() as folder
    ):  # The simulator finds a shared array by its source.
        with open(os.path.join(folder, "reduction.py"), "w") as file:
            file.write(REDUCTION)
        setup = f"import sys; sys.path.append({folder!r}); from reduction import *\n"
        times = {
            "devkit": in_a_new_process(
                f"{setup}import devkit as dk; {ours}; out[:] = 0",
                ours + check,
                1,
                DEVKIT_DEVICE="cpu",
            ),
            "simulator": in_a_new_process(
                f"{setup}{theirs}; out[:] = 0", theirs + check, 1, NUMBA_ENABLE_CUDASIM="1"
            ),
        }
    return Measurement(
        times["simulator"] / times["devkit"], "speed over Numba's simulator's", times
    )
