import numpy as np
import pytest
from numba import cuda

import devkit as dk

MISTAKES = {
    r"equal lane counts, and got float32x4 and float16x2": lambda x, v: v + dk.half2(1),
    r"float16x2 has no lane \.z": lambda x, v: dk.half2(1).z,
    r"a vector of 4 lanes has no lane 4": lambda x, v: v[4],
    r"has no attribute \.q": lambda x, v: v.q,
    r"takes 4 lanes or one scalar, and got 3": lambda x, v: dk.float32x4(1, 2, 3),
    r"takes 2 lanes or one scalar, and got 4": lambda x, v: dk.half2(v),
    r"1 to 32 lanes, not 0": lambda x, v: dk.load(x, 0, 0),
    r"lane count must be known .*, and `x.size` is not": lambda x, v: dk.load(x, 0, x.size),
    r"needs 1 indices for this array, not 2": lambda x, v: dk.load(x, (0, 0), 4),
    r"integer or a tuple of integers, not float64": lambda x, v: dk.load(x, 0.5, 4),
    r"a lane cannot be datetime64": lambda x, v: v.astype("datetime64"),
    r"no single truth value": lambda x, v: 1 if v > 0 else 2,
    r"needs integer lanes": lambda x, v: v & 1,
    r"not defined on masks": lambda x, v: (v > 0) + (v > 1),
    r"300 does not fit in uint8": lambda x, v: dk.uint8x4(1) + 300,
    r"result of a comparison first": lambda x, v: dk.where(v, v, v),
    r"missing a required argument: 'v'": lambda x, v: dk.store(x, 0),
    r"do not make 1 to 32 lanes": lambda x, v: dk.half2(1).view(np.float64),
    r"< is not defined on complex": lambda x, v: dk.complex32(1, 2) < 1,
    r"erf is not defined on complex": lambda x, v: dk.erf(dk.complex64(1, 2)),
    r"complex64 does not convert to float32": lambda x, v: dk.store(x, 0, dk.complex64(1, 2)),
    r"two real parts or one number, and got 3": lambda x, v: dk.complex64(1, 2, 3),
    r"slice of float32x4 gives 0 lanes": lambda x, v: v[4:],
    r"slice must be known .*, and `x.size` is not": lambda x, v: v[: x.size],
    r"concat\(\) gives 33 lanes": lambda x, v: dk.concat(dk.float32x32(0), 1),
    r"approx.exp takes float32 or narrower": lambda x, v: dk.approx.exp(v.astype(np.float64)),
    r"takes a seed and an index": lambda x, v: dk.convert(v, np.float16, "stochastic"),
    r"rounding must be 'nearest' or": lambda x, v: dk.convert(v, np.float16, "up"),
    r"tuples of them, not array": lambda x, v: dk.shuffle(x, 0),
    r"must return one, not UniTuple": lambda x, v: dk.warp_reduce(v, lambda a, b: (a, b)),
    r"workspace must be a 1-D uint32": lambda x, v: dk.grid_reduce(v, max, x),
    r"bound of unroll\(\) must be known": lambda x, v: dk.unroll(x.size),
    r"at most 1024 turns": lambda x, v: dk.unroll(10**9),
    r"format must be 'e4m3' or 'e5m2'": lambda x, v: dk.mx.quantize_block(v, "e3m4"),
    r"np.spacing takes no vectors; use devkit.map_lanes": lambda x, v: np.spacing(v),
    r"ldexp takes an integer exponent, not float32x4": lambda x, v: np.ldexp(v, v),
    r"np.maximum is not defined on complex": lambda x, v: np.maximum(complex(v, v), 0),
    r"one complex operand, or two real ones": lambda x, v: complex(complex(v), v),
    r"np.sum takes no vectors; use v.sum\(\)": lambda x, v: np.sum(v),
    r"devkit.softmax runs on the host": lambda x, v: dk.softmax(v),
    r"devkit.mx.quantize runs on the host": lambda x, v: dk.mx.quantize(v),
    r"function of two values, such as operator.add": lambda x, v: dk.block_reduce(v, sum),
    r"operation must be a function": lambda x, v: dk.warp_scan(v, "sum"),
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
