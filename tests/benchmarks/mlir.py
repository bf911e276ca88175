"""The README's kind of kernel, compiled by numba-cuda-mlir."""

import devkit as dk

from ..processes import output_of
from . import bandwidth
from .registry import benchmark

FIRST_COMPILE = """
import time, ml_dtypes, numpy as np, devkit as dk
from {package} import cuda

@cuda.jit
def kernel(x, out, epilog):
    index = cuda.blockIdx.y, cuda.grid(1) * 8
    dk.store(out, index, epilog(dk.load(x, index, 8), index))

x = np.zeros((1, 8), ml_dtypes.bfloat16)
cuda.current_context()
start = time.perf_counter()
dk.launch(kernel, 1, 1, x, x.copy(), dk.bias(x[0].copy()) | dk.gelu_tanh)
print(time.perf_counter() - start)
"""


def first_compile(package):
    """The seconds of a new process's first launch, with the disk caches off."""
    program = FIRST_COMPILE.format(package=package)
    return float(output_of(program, DEVKIT_CACHE_SIZE="off", CUDA_CACHE_DISABLE="1"))


@benchmark
def mlir_bias_gelu():
    from ..under_mlir import twin

    x, b = bandwidth.inputs()
    out, grid = x.new_full(x.shape, float("nan")), (bandwidth.COLUMNS // 1024, bandwidth.ROWS)

    def launcher(kernel):
        return lambda: dk.launch(kernel, grid, 128, x, out, dk.bias(b) | dk.gelu_tanh)

    calls = {"devkit": twin(bandwidth.users_kernel), "under numba-cuda": bandwidth.users_kernel}
    launcher(calls["devkit"])()
    bandwidth.check_bias_gelu(out)
    result = bandwidth.against_a_copy(4, {name: launcher(calls[name]) for name in calls})
    result.microseconds["first compile"] = 1e6 * first_compile("numba_cuda_mlir")
    result.microseconds["first compile under numba-cuda"] = 1e6 * first_compile("numba")
    return result
