"""A pytest plugin that compiles the tests' own kernels with numba-cuda-mlir.

    pytest -p tests.under_mlir tests/typing_ext/vectors

Without a GPU it only compiles them that way, and the emulator runs numba-cuda's code.
"""

import functools
import types

import pytest
from numba import cuda
from numba_cuda_mlir import cuda as mlir_cuda

import devkit as dk
from typing_ext.compat import CUDADispatcher
from typing_ext.core.errors import is_library_file


def swapped(value):
    is_the_tests = isinstance(value, CUDADispatcher) and not is_library_file(
        value.py_func.__code__.co_filename
    )
    return twin(value) if is_the_tests else mlir_cuda if value is cuda else value


@functools.cache
def twin(kernel):
    """The same source, as if its module had imported `cuda` from numba_cuda_mlir."""
    function = kernel.py_func
    used = set(function.__code__.co_names) - {function.__name__}
    names = {k: swapped(v) if k in used else v for k, v in function.__globals__.items()}
    cells = tuple(types.CellType(swapped(c.cell_contents)) for c in function.__closure__ or ())
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    return mlir_cuda.jit(copy, device=bool(kernel.targetoptions.get("device")))


@pytest.fixture(autouse=True)
def _under_mlir(monkeypatch):
    launch = dk.launch

    def launch_the_twin(kernel, grid, block, *args, **options):
        if dk.uses_gpu():
            return launch(swapped(kernel), grid, block, *args, **options)
        dk.summary(swapped(kernel), *args)
        return launch(kernel, grid, block, *args, **options)

    monkeypatch.setattr(dk, "launch", launch_the_twin)
