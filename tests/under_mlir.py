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

# These tests use what docs/mlir.md lists as missing, or a feature of numba-cuda itself.
NUMBA_CUDA_ONLY = {
    "the compiler's own vector types": "numbas_own_vectors_convert scatters",
    "the compiler's atomics and shuffles on devkit's types": """
        contended_elements_of_shared_and_global_arrays numbas_spelling_takes_what_it_refused
        atomics shuffles_and_sums_of_every_type
    """,
    "array.view() as a vector type": "code_written_for_nvmath",
    "some functions of its own complex numbers": "a_loaded_number_does_what_numbas_own_does",
    "enumerate()": "pythons_own_spellings lanes_read_every_way",
    "device functions with signatures": "overloads_prefer_widening_and_the_very_same_type",
    "arithmetic on the elements of an FP8 array": "fp8_elements_read_and_write_as_scalars",
    "the warning about a variable that widens": "the_warning_names_the_type_and_the_line",
    "print() of a vector": "printing",
}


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
def _under_mlir(request, monkeypatch):
    for feature, names in NUMBA_CUDA_ONLY.items():
        if request.node.originalname.removeprefix("test_") in names.split():
            pytest.skip(f"numba-cuda-mlir lacks {feature}")
    launch = dk.launch

    def launch_the_twin(kernel, grid, block, *args, **options):
        if dk.uses_gpu():
            return launch(swapped(kernel), grid, block, *args, **options)
        dk.summary(swapped(kernel), *args)
        return launch(kernel, grid, block, *args, **options)

    monkeypatch.setattr(dk, "launch", launch_the_twin)
