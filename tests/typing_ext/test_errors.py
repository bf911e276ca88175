import numpy as np
import pytest
from numba import cuda

import devkit as dk

MISTAKES = {
    r"equal lane counts, and got float32x4 and float16x2": lambda x, v: v + dk.half2(1),
    r"float16x2 has no lane \.z": lambda x, v: dk.half2(1).z,
    r"float32x4 has no lane 4": lambda x, v: v[4],
    r"has no attribute \.q": lambda x, v: v.q,
    r"takes 4 lanes or one scalar, and got 3": lambda x, v: dk.float32x4(1, 2, 3),
    r"takes 2 lanes or one scalar, and got 4": lambda x, v: dk.half2(v),
    r"2, 4, 8, 16 or 32 lanes, not 3": lambda x, v: dk.load(x, 0, 3),
    r"lane count must be an integer literal": lambda x, v: dk.load(x, 0, x.size),
    r"needs 1 indices for this array, not 2": lambda x, v: dk.load(x, (0, 0), 4),
    r"integer or a tuple of integers, not float64": lambda x, v: dk.load(x, 0.5, 4),
    r"a lane cannot be complex64": lambda x, v: v.astype(np.complex64),
    r"real numbers, not complex128": lambda x, v: v * 1j,
    r"no single truth value": lambda x, v: 1 if v > 0 else 2,
    r"needs integer lanes": lambda x, v: v & 1,
    r"not defined on masks": lambda x, v: (v > 0) + (v > 1),
    r"300 does not fit in uint8": lambda x, v: dk.uint8x4(1) + 300,
    r"result of a comparison first": lambda x, v: dk.where(v, v, v),
    r"missing a required argument: 'v'": lambda x, v: dk.store(x, 0),
    r"do not make 1 to 32 lanes": lambda x, v: dk.half2(1).view(np.float64),
    r"format must be 'e4m3' or 'e5m2'": lambda x, v: dk.mx.quantize_block(v, "e3m4"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_line_that_names_its_place(message):
    mistake = cuda.jit(device=True)(MISTAKES[message])

    @cuda.jit
    def kernel(x):
        x[0] = 1
        mistake(x, dk.load(x, 0, 4))

    x = np.zeros(4, np.float32)
    with pytest.raises(dk.KernelTypeError, match=message) as raised:
        dk.launch(kernel, 1, 1, x)
    line = MISTAKES[message].__code__.co_firstlineno
    assert str(raised.value).endswith(f"test_errors.py, line {line})")
    assert "\n" not in str(raised.value) and not x.any()


def test_assigning_a_vector_to_an_element_points_to_store():
    @cuda.jit
    def kernel(x):
        x[0] = dk.half2(1)

    with pytest.raises(dk.KernelTypeError, match=r"use store\(\)"):
        dk.launch(kernel, 1, 1, np.zeros(2))


def test_arrays_that_load_and_store_refuse():
    @cuda.jit
    def kernel(x):
        dk.store(x, 0, dk.load(x, 0, 2))

    with pytest.raises(dk.KernelTypeError, match="read-only"):
        dk.launch(kernel, 1, 1, np.broadcast_to(1.0, 2))
    with pytest.raises(dk.KernelTypeError, match="array of datetime64"):
        dk.launch(kernel, 1, 1, np.zeros(2, "M8[s]"))
