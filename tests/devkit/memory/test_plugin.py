import pytest

from tests.processes import FORBID_THE_DRIVER, output_of, python

PRELUDE = """
import numpy as np, devkit as dk
from numba import cuda
"""


def with_the_plugin(program):
    return output_of(PRELUDE + program, NUMBA_CUDA_MEMORY_MANAGER="devkit.memory")


def test_installing_touches_no_gpu():
    program = """
dk.memory.install()
print(dk.memory.stats(), dk.memory.trim())
"""
    assert (
        output_of(FORBID_THE_DRIVER + PRELUDE + program) == "Stats(live_bytes=0, mapped_bytes=0) 0"
    )


@pytest.mark.gpu
def test_installing_too_late_says_so():
    program = PRELUDE + "cuda.device_array(1); dk.memory.install()"
    assert (
        "call install() earlier"
        in python("-c", program, NUMBA_CUDA_MEMORY_MANAGER="default").stderr
    )


@pytest.mark.gpu
def test_the_main_job_allocates_through_it_and_gives_back():
    program = """
x = cuda.to_device(np.ones((4096, 8192), np.float16))
q = dk.mx.quantize(x, epilog=dk.relu)
print(dk.memory.stats().live_bytes >> 20, (q.dequantize().copy_to_host() == 1).all())
del x, q
print(dk.memory.trim() > 0, dk.memory.stats())
"""
    assert with_the_plugin(program).splitlines() == [
        "97 True",
        "True Stats(live_bytes=0, mapped_bytes=0)",
    ]


@pytest.mark.gpu
def test_a_block_in_use_on_another_stream_is_not_reused():
    program = """
import cupy

@cuda.jit
def write_late(x):
    for _ in range(300):
        cuda.nanosleep(1_000_000)
    x[0] = 1

stream = cupy.cuda.Stream(non_blocking=True)
x = cuda.to_device(np.zeros(1))
dk.launch(write_late, 1, 1, x, stream=stream)
del x
y = cuda.to_device(np.zeros(1))
was_running = not stream.done
cuda.synchronize()
print(was_running, y[0])
"""
    assert with_the_plugin(program) == "True 0.0"


@pytest.mark.gpu
def test_it_survives_out_of_memory_reset_and_close():
    program = """
stale = cuda.to_device(np.arange(3))
try:
    cuda.device_array(cuda.current_context().get_memory_info().total + 1, np.uint8)
except cuda.driver.CudaAPIError as error:
    print("out of memory" in str(error))
cuda.current_context().reset()
stale = cuda.to_device(np.arange(3.0) - 1)
print(dk.apply(stale, dk.relu).copy_to_host().sum(), dk.memory.stats().live_bytes)
cuda.close()
del stale
"""
    assert with_the_plugin(program).split() == ["True", "1.0", "512"]
