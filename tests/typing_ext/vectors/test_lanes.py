import math
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from tests.lanewise import run_once


@pytest.mark.parametrize("dtype", [float8_e5m2, np.int8, bfloat16, np.uint32, np.float64])
@pytest.mark.parametrize("lanes", [2, 4, 32])
def test_lanes_read_every_way(rng, dtype, lanes):
    def kernel(x, out):
        v = dk.load(x, 0, lanes)
        for i in range(len(v)):
            out[0, i], out[1, i] = v[i], v[-1 - i]
        for i, lane in enumerate(v):
            out[2, i] = lane
        out[3, 0], out[3, 1] = v.y, v[-1]
        out[4, 0], out[4, 1] = v.sum(), max(v) - v.min()

    x, out = rng.integers(0, 8, lanes).astype(dtype), np.zeros((5, lanes))
    run_once(kernel, x, out)
    x = x.astype(float)
    assert_array_equal(out[:3], [x, x[::-1], x])
    assert_array_equal(out[3:, :2], [[x[1], x[-1]], [x.sum(), np.ptp(x)]])


def test_constructors():
    def kernel(out):
        low = dk.half2(1, 2.5)
        dk.store(out, (0, 0), dk.float32x4(7))
        dk.store(out, (1, 0), dk.int32x4(dk.float32x4(-1.7, 2.7, True, 4)))
        dk.store(out, (2, 0), dk.half4(low, 3, low.x))
        dk.store(out, (3, 0), dk.vector(bfloat16, 4)(257))
        a, b = low.dtype(*(8, 9))
        dk.store(out, (4, 0), dk.vector(low.real_dtype, len(low))(b, a))

    out = np.zeros((5, 4))
    run_once(kernel, out)
    assert_array_equal(out, [[7] * 4, [-1, 2, 1, 4], [1, 2.5, 3, 1], [256] * 4, [9, 8, 0, 0]])


def test_a_narrow_lane_reads_as_float32():
    def kernel(out):
        v = dk.half2(2048, 1)
        out[0] = v.x + v.y

    out = np.zeros(1)
    run_once(kernel, out)
    assert out[0] == 2049


def test_any_and_all():
    def kernel(out):
        v = dk.int16x8(1, 2, 3, 4, 5, 6, 7, 8)
        out[0], out[1], out[2], out[3] = (v > 7).any(), any(v > 8), all(v > 0), (v > 1).all()

    out = np.zeros(4, bool)
    run_once(kernel, out)
    assert out.tolist() == [True, False, True, False]


def test_vectors_are_elements_of_shared_and_local_arrays():
    @cuda.jit
    def reverse(x, out):
        shared, local = cuda.shared.array(4, dk.half4), cuda.local.array(2, dk.half4_type)
        t = cuda.threadIdx.x
        local[t % 2] = dk.load(x, (t, 0), 4)
        shared[t] = local[t % 2]
        cuda.syncthreads()
        dk.store(out, (t, 0), shared[3 - t])

    x, out = np.arange(16, dtype=np.float16).reshape(4, 4), np.zeros((4, 4))
    dk.launch(reverse, 1, 4, x, out)
    assert_array_equal(out, x[::-1])


def test_vector_classes_on_the_host():
    assert (
        dk.vector("float16", 2) is dk.half2 is dk.float16x2 is pickle.loads(pickle.dumps(dk.half2))
    )
    assert (dk.bfloat16x8.size, dk.bfloat16x8.real_dtype) == (8, bfloat16)
    assert np.dtype(dk.float32x4).names == ("x", "y", "z", "w")
    with pytest.raises(ValueError, match="lanes must be"):
        dk.vector(np.float32, 33)
    with pytest.raises(TypeError, match="datetime64"):
        dk.vector(np.datetime64, 2)
    with pytest.raises(TypeError, match="inside a kernel"):
        dk.load(np.zeros(4), 0, 4)


def test_rearranging():
    def kernel(x, out, i):
        v = dk.load(x, 0, 8)
        dk.store(out, (0, 0), dk.concat(v.wzyx, v.xx, v[6:]))
        dk.store(out, (1, 0), v[::-1].replace(0, 0.5).replace(i, -1))
        dk.store(out, (2, 0), dk.concat(v[1::2], 9, dk.float32x2(v.yx), 0.25))
        out[3, 0], out[3, 1] = dk.dot(v, v), dk.dot(v.astype(np.int8), dk.int8x8(100))

    out = np.zeros((4, 8))
    run_once(kernel, np.arange(8).astype(bfloat16), out, -2)
    expected = [[3, 2, 1, 0, 0, 0, 6, 7], [0.5, 6, 5, 4, 3, 2, -1, 0], [1, 3, 5, 7, 9, 1, 0, 0.25]]
    assert_array_equal(out[:3], expected)
    assert out[3, :2].tolist() == [140, 2800]


def collatz(n, table):
    return table[0] * n + 1 if n % 2 else n // 2


def test_mapping_a_function_over_lanes():
    def kernel(table, out):
        v = dk.int32x4(1, 2, 3, 4)
        dk.store(out, 0, dk.map_lanes(collatz, v, table))
        dk.store(out, 4, dk.map_lanes(lambda a, b: a > b, v, dk.half4(2.5)))
        dk.store(out, 8, dk.map_lanes(math.sqrt, dk.half2(4, 9)))

    out = np.zeros(10)
    run_once(kernel, np.array([3]), out)
    assert out.tolist() == [4, 1, 10, 2, 0, 0, 1, 1, 2, 3]


def test_an_undecorated_function_still_cannot_be_called():
    with pytest.raises(Exception, match="Untyped global name 'collatz'"):
        run_once(lambda table: collatz(1, table), np.array([3]))


def test_numbas_own_vectors_convert():
    def kernel(out):
        theirs, slots = cuda.float32x4(1, 2, 3, 4), cuda.local.array(1, dk.float32x4)
        slots[0] = theirs
        dk.store(out, 0, dk.half4(theirs) + slots[0] * theirs)
        dk.store(out, 4, cuda.int16x2(5, 6))

    out = np.zeros(6)
    run_once(kernel, out)
    assert out.tolist() == [2, 6, 12, 20, 5, 6]


@pytest.mark.emulator
def test_printing(capsys):
    run_once(lambda: print(dk.half2(1, 2.5), dk.int8x2(-1, 2) > 0, dk.complex32(1, -2)))
    expected = "float16x2(1.000000, 2.500000) boolx2(False, True) (1.000000-2.000000j)\n"
    assert capsys.readouterr().out == expected
