import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from tests.lanewise import run_once, wide

from ..codegen.test_instructions import ARCHITECTURES, run_as

DTYPES = [np.int8, np.uint16, np.int32, np.int64, np.float16, bfloat16, np.float32, np.float64]


@cuda.jit
def add_runs(total):
    if cuda.grid(1) % 256 < 1 and cuda.blockIdx.x < 120:
        for start in (0, 9, 22):  # wide, misaligned and ragged
            dk.atomic_add(total, start, dk.int32x8(1, 0, 1, 1, 2, 1, 0, 1))


def expected_total(dtype):
    lanes = np.array([1, 0, 1, 1, 2, 1, 0, 1]) * 60
    return np.concatenate([lanes, [0], lanes, [0] * 5, lanes[:3]]).astype(dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, np.complex64, np.complex128])
def test_runs(dtype):
    total = np.zeros(25, dtype)
    dk.launch(add_runs, 128, 128, total)
    assert_array_equal(total, expected_total(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_the_forms_for_older_cards(dtype):
    assert_array_equal(run_as((7, 5), add_runs, [np.zeros(25, dtype)]), expected_total(dtype))


@pytest.mark.parametrize(
    "element", [dk.half2, dk.bfloat16x2, dk.float32x4, dk.complex32, dk.complex64x2], ids=repr
)
def test_contended_elements_of_shared_and_global_arrays(element):
    @cuda.jit
    def kernel(total, seen):
        shared, t = cuda.shared.array(1, element), cuda.threadIdx.x
        shared[0] = 0
        cuda.syncthreads()
        seen[t] = cuda.atomic.add(shared, 0, element(1)).x.real
        cuda.syncthreads()
        if t == 0:
            dk.atomic_add(total, 1, shared[0])
            dk.atomic_add(total, 2, shared[0])  # outside

    total, seen = np.zeros(2, element.dtype).view(element.real_dtype), np.zeros(64)
    dk.launch(kernel, 3, 64, dk.view(total, element), seen)
    first, second = wide(total).reshape(2, -1)
    assert not first.any() and (second[::2] == 192).all()
    dk.launch(kernel, 1, 64, dk.view(total, element), seen)
    assert sorted(seen) == list(range(64))


def test_numbas_spelling_takes_what_it_refused():
    def kernel(z, h, fp8):
        cuda.atomic.add(z, 0, 1 + 2j)
        cuda.atomic.add(h, (0, 1), 0.5)
        cuda.atomic.add(fp8, 1, 300)

    z, h, fp8 = (
        np.ones(1, np.complex64),
        np.ones((1, 2), np.float16),
        np.full(4, 256, float8_e4m3fn),
    )
    run_once(kernel, z, h, fp8)
    assert (z[0], h.tolist(), wide(fp8).tolist()) == (2 + 2j, [[1, 1.5]], [256, 448, 256, 256])


@pytest.mark.parametrize("cc", ARCHITECTURES)
def test_native_where_the_card_has_it(cc):
    firsts = {
        np.float16: ("noftz.f16x2", 7),
        bfloat16: ("noftz.bf16x2", 9),
        np.float32: ("v4.f32", 9),
    }
    for dtype, (opcode, major) in firsts.items():
        ptx = dk.summary(add_runs, np.zeros(25, dtype), cc=cc).ptx
        assert (f"atom.add.{opcode}" in ptx) == (cc[0] >= major)
