"""What the tests of the plugin on a real GPU share."""

import gc

import numpy as np
import pytest
from cuda.bindings import driver as api
from numba import cuda

import devkit as dk
from devkit.memory.driver import checked
from tests.processes import own_process

MIB = 2**20
CudaAPIError = cuda.driver.CudaAPIError


def with_the_plugin(**settings):
    environment = {f"DEVKIT_MEMORY_{name.upper()}": value for name, value in settings.items()}
    in_a_process = own_process(NUMBA_CUDA_MEMORY_MANAGER="devkit.memory", **environment)
    return lambda test: pytest.mark.gpu(in_a_process(test))


def address(array):
    return array.__cuda_array_interface__["data"][0]


def filled(size, byte):
    array = cuda.device_array(size, np.uint8)
    array.gpu_data.memset(byte)
    checked(api.cuStreamSynchronize, 0)
    return array


def holds(array, byte):
    return (array.copy_to_host() == byte).all()


def non_blocking_stream():
    return cuda.external_stream(int(checked(api.cuStreamCreate, 1)))


def is_running(stream):
    return api.cuStreamQuery(int(stream))[0] == api.CUresult.CUDA_ERROR_NOT_READY


@cuda.jit
def _write_late(x, index, milliseconds):
    for _ in range(milliseconds):
        cuda.nanosleep(1_000_000)
    x[index] = 1


def write_one(x, index=0, milliseconds=0, stream=None):
    dk.launch(_write_late, 1, 1, x, index, milliseconds, stream=stream)


def warm_up():
    """Compiling leaves cycles that hold the first launch's arguments."""
    write_one(filled(1, 0))
    gc.collect()
